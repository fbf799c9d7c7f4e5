// What the toolbar acts on.
const listSelection = new Set(); // of cluster ids; all lists share it, so that clusters from several can be merged

// A cluster's view has its own selection, so that an action there never changes a cluster that it does not show.
const getClusterSelection = () =>
  viewState.openClusterId === undefined ? listSelection : (viewState.selectedIds ??= new Set());
const getRegionSelection = () => (viewState.selectedRegions ??= new Set());

// Returns the open cluster and the ticked ones.
const getActiveIds = () => [...new Set([viewState.openClusterId ?? [], ...getClusterSelection()].flat())];

function setSelected(selection, items, isSelected) {
  for (const item of items) selection[isSelected ? "add" : "delete"](item);
  updateBoundElements();
}

function clearSelection() {
  (getRegionSelection().size ? getRegionSelection() : getClusterSelection()).clear();
  updateBoundElements();
}

function createClusterCheckbox(ids, label) {
  const onchange = ({ target }) => setSelected(getClusterSelection(), ids, target.checked);
  const checkbox = createElement("input", { type: "checkbox", "aria-label": `Select ${label}`, onchange });
  return bindToState(checkbox, () => (checkbox.checked = ids.every((id) => getClusterSelection().has(id))));
}

// Selects the regions in the rectangle between the tile where a drag starts and the one under the mouse.
function enableDragSelection(grid) {
  let drag = null;
  grid.onpointerdown = (event) => {
    const startTile = event.target.closest(".tile");
    if (!startTile || event.pointerType !== "mouse" || event.button) return;
    drag = { startTile, previousRegions: [...getRegionSelection()] };
    addEventListener("pointerup", () => (drag = null), { once: true });
  };
  grid.onpointerover = (event) => {
    const endTile = event.target.closest(".tile");
    if (!drag || !endTile || (endTile === drag.startTile && !drag.hasLeftStart)) return;
    drag.hasLeftStart = true;
    const isBetween = (tile, offset) => (tile[offset] - drag.startTile[offset]) * (tile[offset] - endTile[offset]) <= 0;
    const tiles = [...grid.children].filter((tile) => isBetween(tile, "offsetLeft") && isBetween(tile, "offsetTop"));
    getRegionSelection().clear();
    setSelected(getRegionSelection(), [...drag.previousRegions, ...tiles.map((tile) => tile.region)], true);
  };
}
