// The clusters, with the reviews that have been applied. The stored keys are the aliases in summary.py.
const clusters = REPORT.summary.clusters.map((stored) => ({
  knownClassName: stored.known,
  regionCount: stored.regions,
  imageCount: stored.images,
  cropImageIndices: stored.crops,
  typicalCount: stored.typical,
  nearestKnownClass: stored.nearest,
  knownClassProbability: stored.familiarity,
  similarIds: stored.similar,
  mapPosition: stored.place,
}));
const groups = REPORT.summary.groups.map((stored) => ({ clusterIds: stored.clusters, imageCount: stored.images }));
const details = { fileNames: SCRIPT_DATA.files, imageIndices: SCRIPT_DATA.images, cropBoxes: SCRIPT_DATA.boxes };
const { reviewState, suggestions, truthLabels, splitOrigins } = REPORT;

const allIds = [...clusters.keys()];
const rejectedIds = new Set(reviewState.rejected);
const resolveMergedId = (id) => reviewState.merged[id] ?? id;
const sourceIdsByTarget = Map.groupBy(allIds, resolveMergedId);
const getSourceIds = (id) => sourceIdsByTarget.get(id) ?? [id]; // includes `id`
const isMerged = (id) => getSourceIds(resolveMergedId(id)).length > 1;
const isRejected = (id) => rejectedIds.has(resolveMergedId(id));
const isReported = (id) => resolveMergedId(id) === id && !rejectedIds.has(id);
const reportedIds = allIds.filter(isReported);
const getName = (id) => reviewState.names[resolveMergedId(id)] ?? clusters[resolveMergedId(id)].knownClassName;
const getSuggestedName = (id) => (suggestions[id]?.sure && getName(id) === null ? suggestions[id].name : null);

const groupRankById = new Map(groups.flatMap((group, rank) => group.clusterIds.map((id) => [id, rank])));
const getUnnamedIds = (rank) => groups[rank].clusterIds.filter((id) => isReported(id) && getName(id) === null);
const unreviewedRanks = [...groups.keys()].filter((rank) => getUnnamedIds(rank).length);

const countRegions = (ids) => ids.reduce((sum, id) => sum + clusters[id].regionCount, 0);
const countImages = (ids) =>
  ids.length === 1 ? clusters[ids[0]].imageCount : new Set(ids.flatMap((id) => details.imageIndices[id] ?? [])).size;

// Returns the other clusters that splits have made from the same cluster as `id`.
function getOtherPartIds(id) {
  const getRootId = (partId) => (partId in splitOrigins ? getRootId(splitOrigins[partId]) : partId);
  return allIds.filter((otherId) => otherId !== id && getRootId(otherId) === getRootId(id));
}
