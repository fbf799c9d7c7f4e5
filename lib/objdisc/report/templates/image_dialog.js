// A whole image, with the boxes and names of its regions.
const imageDialog = document.querySelector("dialog");

const isRegionReported = (region) =>
  getPendingClass(region.clusterId) && (findRegionEdit(region)?.kind ?? "move") === "move";
const getPendingClusterId = (region) => findRegionEdit(region)?.to ?? region.clusterId;

function formatBoxLabel(id) {
  const { name, id: classId = id } = getPendingClass(id) ?? {};
  return name ?? (getSuggestedName(classId) ? `${classId}: ${getSuggestedName(classId)}?` : `Cluster ${classId}`);
}

// Shows an image's preview with the boxes of `regions`. `getLabel` returns a region's label, if it has one.
function createBoxedImage(imageIndex, regions, { highlightedRegions, getLabel = () => null }) {
  const [width, height] = imageSizes[imageIndex];
  function createBox(region) {
    const [x1, y1, x2, y2] = region.box;
    const bounds = { left: x1 / width, top: y1 / height, width: (x2 - x1) / width, height: (y2 - y1) / height };
    const style = Object.entries(bounds)
      .map(([name, fraction]) => `${name}: ${100 * fraction}%`)
      .join("; ");
    const label = getLabel(region);
    const className = highlightedRegions.includes(region) ? "box highlighted" : "box";
    return createElement("div", { class: className, style }, label && createElement("span", {}, label));
  }
  const image = createElement("img", {
    src: getPreviewUrl(imageIndex),
    alt: details.fileNames[imageIndex],
    loading: "lazy",
  });
  return createElement(
    "div",
    { class: "boxed-image", style: `--aspect-ratio: ${width / height}` },
    image,
    regions.map(createBox),
  );
}

function createImageContent(imageIndex, highlightedRegions) {
  const regions = getImageRegions(imageIndex).filter(
    (region) => isRegionReported(region) || highlightedRegions.includes(region),
  );
  const getLabel = (region) => formatBoxLabel(getPendingClusterId(region));
  const links = [...Map.groupBy(regions, getLabel)].map(([label, labelRegions]) =>
    createLink(
      `#cluster/${resolveMergedId(getPendingClusterId(labelRegions[0]))}`,
      `${label} (${labelRegions.length})`,
    ),
  );
  return [
    createBoxedImage(imageIndex, regions, { highlightedRegions, getLabel }),
    createElement("p", {}, interleave(links, " · ")),
  ];
}

function openImageDialog(imageIndex, highlightedRegions) {
  const title = createElement("h3", { id: "dialog-title" }, details.fileNames[imageIndex]);
  const content = hasPreview(imageIndex)
    ? createImageContent(imageIndex, highlightedRegions)
    : [createElement("p", {}, "The report has no copy of this image.")];
  imageDialog.replaceChildren(
    createElement(
      "div",
      { class: "controls" },
      title,
      createButton("Close", () => imageDialog.close()),
    ),
    ...content,
  );
  imageDialog.showModal();
}
