// One cluster, with those that are merged into it.
const MAX_WHOLE_IMAGE_COUNT = 6;

function createClusterView(argument) {
  const id = Number(argument);
  if (!allIds.includes(id)) return null;
  viewState.openClusterId = id;
  const sourceIds = getSourceIds(id);
  const groupNumber = groupRankById.get(id) + 1;
  const facts = [
    formatSize(sourceIds) + (sourceIds.length > 1 ? `, of clusters ${sourceIds.join(", ")}` : ""),
    formatNearestKnownClass(id),
    formatSuggestion(id),
    formatGroundTruthLabel(id),
    formatStatus(id) || (groupNumber && createLink(`#group/${groupNumber}`, `In group ${groupNumber}`)),
  ];
  const partLinks = getOtherPartIds(id).map((partId) => createLink(`#cluster/${partId}`, formatTitle(partId)));
  const similarIds = new Set(clusters[id].similarIds.map(resolveMergedId)).difference(new Set([resolveMergedId(id)]));
  const wholeImages = createWholeImages(sourceIds);
  return [
    createHeading(formatTitle(id), interleave(facts, " · "), createPendingEditsBadge([id])),
    partLinks.length > 0 &&
      createElement("p", { class: "parts" }, "Other parts of its split: ", interleave(partLinks, ", ")),
    getViewableRegions(sourceIds).length > 0 && createSection("Regions", createGallery(sourceIds)),
    wholeImages.length > 0 &&
      createSection("In their images", createElement("div", { class: "whole-images" }, wholeImages)),
    createClusterSection("Similar clusters", [...similarIds]),
  ];
}

// Returns the images of the most typical regions of the clusters `ids`.
function createWholeImages(ids) {
  const regions = ids
    .flatMap(getRegions)
    .filter((region) => hasPreview(region.imageIndex))
    .sort(REGION_ORDERS["Most typical first"]);
  return [...Map.groupBy(regions, (region) => region.imageIndex)]
    .slice(0, MAX_WHOLE_IMAGE_COUNT)
    .map(([imageIndex, imageRegions]) =>
      createElement(
        "button",
        { onclick: () => openImageDialog(imageIndex, imageRegions) },
        createBoxedImage(imageIndex, imageRegions, { highlightedRegions: imageRegions }),
      ),
    );
}
