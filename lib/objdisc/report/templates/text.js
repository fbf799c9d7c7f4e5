// Labels. A function returns a falsy value if it has nothing to show.
const MIN_KNOWN_CLASS_PROBABILITY = 0.1;

const formatNumber = new Intl.NumberFormat("en").format;
const formatCount = (count, noun, plural = `${noun}s`) => `${formatNumber(count)} ${count === 1 ? noun : plural}`;
const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
const formatTitle = (id) => getName(id) ?? `Cluster ${id}`;
const formatSize = (ids) => `${formatCount(countRegions(ids), "region")} in ${formatCount(countImages(ids), "image")}`;

function formatNearestKnownClass(id) {
  const { nearestKnownClass, knownClassProbability } = clusters[id];
  if (nearestKnownClass === null) return null;
  const probability =
    knownClassProbability < MIN_KNOWN_CLASS_PROBABILITY ? "barely" : formatPercent(knownClassProbability);
  return `Nearest known: ${nearestKnownClass} (${probability})`;
}

function formatSuggestion(id) {
  const { name, confidence, sure: isConfident } = suggestions[id] ?? {};
  if (!name || getName(id) !== null) return null;
  return `${isConfident ? "Suggested:" : "Unsure; perhaps"} ${name} (${formatPercent(confidence)})`;
}

function formatGroundTruthLabel(id) {
  if (!truthLabels || !isReported(id)) return null;
  if (!truthLabels[id]) return "Truth: too few objects";
  const [className, purity] = truthLabels[id];
  return `Truth: ${className} (${formatPercent(purity)})`;
}

function formatStatus(id) {
  const targetId = resolveMergedId(id);
  if (isRejected(id)) return "Rejected";
  if (targetId !== id) return `Merged into cluster ${targetId}`;
  return getName(id) !== null && `${clusters[id].knownClassName === null ? "Named" : "Known"} class, cluster ${id}`;
}

function formatGroupSize(rank) {
  const ids = getUnnamedIds(rank);
  const clusterText = ids.length === 1 ? `cluster ${ids[0]}` : formatCount(ids.length, "cluster");
  const isPartlyReviewed = ids.length < groups[rank].clusterIds.length;
  return `${clusterText} · ${isPartlyReviewed ? "the rest reviewed" : formatCount(groups[rank].imageCount, "image")}`;
}
