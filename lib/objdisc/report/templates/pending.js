// The clusters as they will be once the pending edits are applied. It mirrors `ReviewState.apply_review`.

// Wraps `compute` so that it runs once per value of `edits`.
function memoizeByEdits(compute) {
  const results = new WeakMap();
  return () => results.get(edits) ?? results.set(edits, compute()).get(edits);
}

const getEditIndex = memoizeByEdits(() => ({
  byCluster: Map.groupBy(
    edits.flatMap((edit) => edit.ids.map((id) => ({ id, edit }))),
    ({ id }) => id,
  ),
  byRegion: new Map(edits.filter((edit) => edit.box).map((edit) => [getRegionKey(edit), edit])),
}));
const getClusterEdits = (id) =>
  getEditIndex()
    .byCluster.get(id)
    ?.map(({ edit }) => edit) ?? [];
const findClusterEdit = (id, kind) => getClusterEdits(id).find((edit) => edit.kind === kind);

// Returns the pending edit that removes `region` from its cluster, if there is one.
function findRegionEdit(region) {
  const edit = getEditIndex().byRegion.get(getRegionKey(region));
  if (edit) return edit;
  const cutoffEdit = findClusterEdit(region.clusterId, "min_score");
  return region.score >= 0 && region.score < cutoffEdit?.minScore ? cutoffEdit : undefined;
}

// Returns whether the edits leave a cluster no region and drop at least one, so that `objdisc review` rejects it.
function isEmptiedByDrops(id) {
  if (!findClusterEdit(id, "drop") && !findClusterEdit(id, "min_score")) return false;
  const regionEdits = getRegions(id).map(findRegionEdit).filter(Boolean);
  return regionEdits.length === clusters[id].regionCount && regionEdits.some((edit) => edit.kind !== "move");
}

// The classes that the detector will report, each as { id, name, clusterIds }. The name is null for an unnamed one.
const getPendingClasses = memoizeByEdits(() => {
  const isRestored = (id) => findClusterEdit(id, "restore") !== undefined;
  const parentIds = allIds.map((id) => (isRestored(id) ? id : resolveMergedId(id)));
  const names = allIds.map((id) => {
    const losesName =
      isRestored(id) && reviewState.names[id]?.toLowerCase() === getName(id)?.toLowerCase() && id in reviewState.merged;
    return (findClusterEdit(id, "names")?.name ?? (!losesName && reviewState.names[id])) || clusters[id].knownClassName;
  });
  const findRootId = (id) => (parentIds[id] === id ? id : findRootId(parentIds[id]));
  function mergeClusters(ids) {
    const rootIds = ids.map(findRootId);
    const targetId = rootIds.find((id) => names[id]) ?? rootIds[0];
    for (const id of rootIds) parentIds[id] = targetId;
  }
  const isKept = (id) =>
    !findClusterEdit(id, "reject") && (!rejectedIds.has(id) || isRestored(id) || findClusterEdit(id, "merge"));
  const isClassKept = (id) => isKept(id) && isKept(findRootId(id));

  for (const { kind, ids, name } of edits) {
    if (kind === "names" && name) parentIds[ids[0]] = ids[0]; // its name decides what it is merged with
  }
  for (const { kind, ids } of edits) {
    if (kind === "merge") mergeClusters(ids);
  }
  const namedIds = allIds.filter((id) => names[id] && parentIds[id] === id && isKept(id));
  for (const ids of Map.groupBy(namedIds, (id) => names[id].toLowerCase()).values()) mergeClusters(ids);

  const idsByRoot = Map.groupBy(
    allIds.filter((id) => isClassKept(id) && !isEmptiedByDrops(id)),
    findRootId,
  );
  return [...idsByRoot].map(([id, clusterIds]) => ({ id, name: names[id], clusterIds }));
});

const getPendingClassIndex = memoizeByEdits(
  () => new Map(getPendingClasses().flatMap((pendingClass) => pendingClass.clusterIds.map((id) => [id, pendingClass]))),
);
const getPendingClass = (id) => getPendingClassIndex().get(id); // undefined if the cluster will be rejected
const getNamedClasses = () => getPendingClasses().filter(({ name }) => name);
const formatPendingTitle = (id) => getPendingClass(id)?.name ?? `Cluster ${id}`;

// Returns a summary of the pending edits of the clusters `ids`, and of those merged into them.
function formatPendingEdits(ids) {
  const sourceIds = ids.flatMap(getSourceIds);
  const {
    drop = [],
    move = [],
    ...otherEdits
  } = Object.groupBy(sourceIds.flatMap(getClusterEdits), (edit) => edit.kind);
  if (sourceIds.every(isEmptiedByDrops)) return "Reject: every region is dropped";
  const texts = new Set(Object.values(otherEdits).flat().map(formatEdit));
  if (drop.length) texts.add(`Drop ${formatCount(drop.length, "region")}`);
  if (move.length) texts.add(`Move ${formatCount(move.length, "region")}`);
  return [...texts].join(" · ");
}

const createPendingEditsBadge = (ids) =>
  bindToState(createElement("mark", {}), (badge) => (badge.textContent = formatPendingEdits(ids)));
