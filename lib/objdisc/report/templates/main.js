// Page-wide input handling, and start-up.
const PAGE_SHORTCUTS = {
  "/": () => searchInput.focus(),
  n: () => nameInput.focus(),
  d: () => getRegionSelection().size && applyAction("drop"),
  s: () => saveButton.click(),
  Escape: clearSelection,
};

function handleKeyDown(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (key === "Escape" && event.target.matches("input[list]")) {
    viewState.focusIndex = viewState.isFastPass ? 0 : viewState.focusIndex;
    focusMain();
    return;
  }
  const runShortcut = viewState.shortcuts?.[key] ?? PAGE_SHORTCUTS[key];
  const activatesElement = key === "Enter" && event.target.matches("a, button");
  if (!runShortcut || activatesElement || isKeyReserved(event)) return;
  event.preventDefault();
  runShortcut();
}

// The first click of a double-click can replace the view. The second must not act on what is then under the mouse.
let firstClickTarget = null;
function ignoreMisdirectedClick(event) {
  if (event.detail === 1) firstClickTarget = event.target;
  if (event.detail > 1 && event.target !== firstClickTarget) {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("keydown", handleKeyDown);
addEventListener("click", ignoreMisdirectedClick, { capture: true });
loadEdits();
initializeToolbar();
initializeRouter();
