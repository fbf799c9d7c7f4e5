// The views that list groups, clusters or classes.

function createNewView() {
  const groupCount = formatCount(unreviewedRanks.length, "group");
  return [
    createHeading(
      "What is new",
      `${groupCount} of similar clusters. The clearest, commonest and least familiar come first.`,
    ),
    createCardList(unreviewedRanks, createGroupCard),
  ];
}

function createGroupView(groupNumber) {
  const group = groups[Number(groupNumber) - 1];
  if (!group) return null;
  return [
    createHeading(
      `Group ${groupNumber}`,
      `${formatCount(group.clusterIds.length, "cluster")} in ${formatCount(group.imageCount, "image")}`,
    ),
    createCardList(group.clusterIds.filter((id) => resolveMergedId(id) === id)),
  ];
}

function createClassCard({ id, name, clusterIds }) {
  const isCoveredByTarget = (sourceId) => clusterIds.includes(reviewState.merged[sourceId]);
  const origin = name === clusters[id].knownClassName ? "Known class" : "Named class";
  return createCard({
    href: `#cluster/${id}`,
    ids: clusterIds.filter((clusterId) => !isCoveredByTarget(clusterId)),
    title: name,
    sizeText: formatSize(clusterIds),
    notes: [
      `${origin}, ${clusterIds.length > 1 ? `${clusterIds.length} clusters` : `cluster ${id}`}`,
      formatGroundTruthLabel(id),
    ],
  });
}

function createClassesView() {
  const classes = getNamedClasses().sort(
    (first, second) => countRegions(second.clusterIds) - countRegions(first.clusterIds),
  );
  const unnamedCount = getPendingClasses().length - classes.length;
  const classText = formatCount(classes.length, "named class", "named classes");
  return [
    createHeading(
      "Classes",
      `The detector will report ${classText} and ${formatCount(unnamedCount, "unnamed cluster")}. `,
      edits.length > 0 && "This includes your pending names, merges and rejections. ",
      unnamedCount > 0 && createLink("#pass", "Name the rest in a fast pass."),
    ),
    createCardList(classes, createClassCard),
  ];
}
