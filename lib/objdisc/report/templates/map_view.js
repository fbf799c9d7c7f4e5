// The clusters by t-SNE. One SVG unit is one CSS pixel, so labels have the same size on every screen.
const MAP_MARGIN = 24;
const MAP_LABEL_HEIGHT = 14;
const MAP_CHARACTER_WIDTH = 7.5;

function createMapView() {
  const { paddingLeft, paddingRight } = getComputedStyle(mainElement);
  const width = mainElement.clientWidth - parseFloat(paddingLeft) - parseFloat(paddingRight);
  const height = Math.min(680, Math.round(1.4 * width));
  const radius = Math.min(9, Math.max(2.5, Math.sqrt((width * height) / clusters.length) / 7.5));
  const container = createElement("div", { class: "map" });
  const getCenter = (id) =>
    clusters[id].mapPosition.map((fraction, axis) => MAP_MARGIN + fraction * ([width, height][axis] - 2 * MAP_MARGIN));

  function createMarker(id) {
    const [cx, cy] = getCenter(id);
    function showCard() {
      const horizontalStyle = cx < width / 2 ? `left: ${cx + 16}px` : `right: ${width - cx + 16}px`;
      const verticalStyle = cy < height / 2 ? `top: ${cy}px` : `bottom: ${height - cy}px`;
      container.append(
        populateElement(createClusterCard(id), { style: `${horizontalStyle}; ${verticalStyle}`, inert: "" }),
      );
    }
    const attributes = {
      href: `#cluster/${id}`,
      class: getName(id) !== null ? "named" : groupRankById.get(id) < INITIAL_CARD_COUNT ? "top-ranked" : "",
      "aria-label": formatTitle(id),
      onmouseenter: showCard,
      onmouseleave: () => container.querySelector(".card")?.remove(),
    };
    return createSvgElement("a", attributes, createSvgElement("circle", { cx, cy, r: radius }));
  }

  const labelBounds = [];
  // Returns null if the label would overlap an earlier one.
  function createLabel(id, text) {
    const [cx, cy] = getCenter(id);
    const halfWidth = (text.length * MAP_CHARACTER_WIDTH) / 2;
    const x = Math.max(halfWidth, Math.min(width - halfWidth, cx));
    const y = cy - radius - 3;
    const overlaps = (other) =>
      Math.abs(other.x - x) < other.halfWidth + halfWidth && Math.abs(other.y - y) < MAP_LABEL_HEIGHT;
    if (labelBounds.some(overlaps)) return null;
    labelBounds.push({ x, y, halfWidth });
    return createSvgElement("text", { x, y, "text-anchor": "middle" }, text);
  }

  const markers = allIds
    .filter((id) => !isRejected(id))
    .reverse()
    .map(createMarker);
  const labels = [
    reportedIds.filter((id) => getName(id) !== null).map((id) => createLabel(id, formatTitle(id))),
    unreviewedRanks
      .filter((rank) => rank < INITIAL_CARD_COUNT)
      .map((rank) => createLabel(getUnnamedIds(rank)[0], `${rank + 1}`)),
  ];
  container.append(createSvgElement("svg", { viewBox: `0 0 ${width} ${height}` }, markers, labels));
  const description =
    "Clusters that look alike lie close. Orange ones have a name, and blue ones are in the leading groups, by rank.";
  return [createHeading("Map", description), container];
}
