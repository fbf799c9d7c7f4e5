// Navigation. The URL's fragment is #VIEW or #VIEW/ARGUMENT.
const searchInput = document.querySelector("#search-input");
const scoresTemplate = document.querySelector("#scores-template");

// Each returns the children of <main>, or a falsy value if its argument is invalid.
const VIEW_FACTORIES = new Map(
  Object.entries({
    new: createNewView,
    group: createGroupView,
    cluster: createClusterView,
    pass: createFastPassView,
    classes: createClassesView,
    map: createMapView,
    search: createSearchView,
    review: createReviewView,
    scores: () => scoresTemplate && [scoresTemplate.content.cloneNode(true)],
  }),
);

const viewStatesByEntry = new Map();
let viewState = {}; // what Back restores, for the current history entry; each view adds its own keys

const listFocusableElements = () => [...mainElement.querySelectorAll("h2, a, button, input, select")];

// Focuses the element of <main> that last had the focus, or else the heading.
function focusMain() {
  const element = listFocusableElements()[viewState.focusIndex];
  const target = element?.checkVisibility() ? element : mainElement.querySelector("h2");
  // Before any input, a browser would draw the focus ring for mouse users too.
  target.focus({ preventScroll: true, focusVisible: navigator.userActivation.hasBeenActive && undefined });
}

function renderCurrentView() {
  const [view, encodedArgument = ""] = (location.hash.slice(1) || (groups.length ? "new" : "classes")).split("/");
  // Unlike decodeURIComponent, this never throws.
  const argument = new URLSearchParams(`text=${encodedArgument}`).get("text");
  const isSearching = document.activeElement === searchInput && searchInput.value === argument;
  imageDialog.close();
  mainElement.replaceChildren();
  populateElement(mainElement, {}, VIEW_FACTORIES.get(view)?.(argument) || createNewView());
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  searchInput.value = view === "search" ? argument : "";
  updateBoundElements();
  if (viewState.isFastPass) viewState.focusIndex = 0; // on a button, Enter would repeat that button's command
  if (!isSearching) focusMain();
}

// Shows the current history entry as it was left, or from the top if it is new.
function showHistoryEntry() {
  viewState.scrollY = scrollY;
  if (!history.state) history.replaceState({ entryId: Math.random() }, "");
  viewState = viewStatesByEntry.get(history.state.entryId) ?? {};
  viewStatesByEntry.set(history.state.entryId, viewState);
  renderCurrentView();
  scrollTo(0, viewState.scrollY ?? 0);
}

function handleSearchInput() {
  const hash = searchInput.value ? `#search/${encodeURIComponent(searchInput.value.toWellFormed())}` : "#new";
  history[location.hash.startsWith("#search") ? "replaceState" : "pushState"](null, "", hash);
  showHistoryEntry();
}

function initializeRouter() {
  history.scrollRestoration = "manual";
  onhashchange = showHistoryEntry;
  searchInput.oninput = handleSearchInput;
  mainElement.addEventListener(
    "focusin",
    ({ target }) => (viewState.focusIndex = listFocusableElements().indexOf(target)),
  );
  document.querySelector("nav").onclick = ({ target }) => target.ariaCurrent && scrollTo(0, 0);
  imageDialog.onclick = ({ target }) => target.closest("a") && imageDialog.close();
  showHistoryEntry();
}
