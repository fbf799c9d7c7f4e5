// The kinds of edit, by their section of the review file. Each has:
//   comment, example  for the review file
//   serialize         returns the edit's line in that file
//   format            returns its label
//   isApplied         returns whether the run has it
//   replaces          the kinds whose pending edits of the same cluster it replaces
const appliedDropKeys = new Set(reviewState.dropped.map(getRegionKey));
const appliedMoveTargets = new Map(reviewState.moved?.map((move) => [getRegionKey(move), move.to]));

const EDIT_KINDS = {
  names: {
    comment: `Clusters with one name are merged. "" removes a name.`,
    example: `31: "zebra"`,
    serialize: ({ ids: [id], name }) => `${id}: ${quoteYamlString(name)}`,
    format: ({ name }) => (name ? `Name “${name}”` : "Remove the name"),
    isApplied: ({ ids: [id], name }) => (reviewState.names[id] ?? "") === name,
    replaces: ["names", "reject"],
  },
  merge: {
    comment: "Each list becomes one cluster.",
    example: "- [31, 45]",
    serialize: ({ ids }) => `- [${ids.join(", ")}]`,
    format: ({ ids }) => `Merge ${ids.join(", ")}`,
    isApplied: ({ ids }) => new Set(ids.filter((id) => !isRejected(id)).map(resolveMergedId)).size < 2,
    replaces: ["reject"],
  },
  split: {
    comment: "A cluster, and its number of parts in all.",
    example: "12: 2",
    serialize: ({ ids: [id], partCount }) => `${id}: ${partCount}`,
    format: () => "Split in two",
    isApplied: ({ ids: [id], partCount }) => isRejected(id) || reviewState.parts[id] >= partCount,
    replaces: ["split", "reject"],
  },
  reject: {
    comment: "They leave the results.",
    example: "- 7",
    serialize: ({ ids: [id] }) => `- ${id}`,
    format: () => "Reject",
    isApplied: ({ ids: [id] }) => isRejected(id),
    replaces: ["reject", "restore", "names", "split", "merge"],
  },
  restore: {
    comment: "Reverts an earlier merge or rejection.",
    example: "- 45",
    serialize: ({ ids: [id] }) => `- ${id}`,
    format: () => "Restore",
    isApplied: ({ ids: [id], mergedId }) => !rejectedIds.has(id) && reviewState.merged[id] !== mergedId,
    replaces: ["reject", "restore"],
  },
  drop: {
    comment: "Wrong regions. Without a box, all of the cluster's in that image.",
    example: `- {cluster: 31, image: "a.jpg"}`,
    serialize: (edit) => `- {${serializeRegion(edit)}}`,
    format: ({ image }) => `Drop a region of ${image}`,
    isApplied: (edit) => isRejected(edit.ids[0]) || appliedDropKeys.has(getRegionKey(edit)),
  },
  move: {
    comment: "Regions that belong to another cluster.",
    example: `- {cluster: 31, image: "a.jpg", box: [75, 167, 413, 559], to: 45}`,
    serialize: (edit) => `- {${serializeRegion(edit)}, to: ${edit.to}}`,
    format: ({ image, to }) => `Move a region of ${image} to ${formatPendingTitle(to)}`,
    isApplied: (edit) =>
      appliedMoveTargets.get(getRegionKey(edit)) === edit.to ||
      resolveMergedId(edit.ids[0]) === resolveMergedId(edit.to),
  },
  min_score: {
    comment: "Drops a cluster's regions that score less.",
    example: "31: 0.3",
    serialize: ({ ids: [id], minScore }) => `${id}: ${minScore}`,
    format: ({ minScore }) => `Drop scores under ${minScore.toFixed(2)}`,
    isApplied: ({ ids: [id], minScore }) => isRejected(id) || reviewState.min_scores?.[id] >= minScore,
    replaces: ["min_score"],
  },
};

const formatEdit = (edit) => EDIT_KINDS[edit.kind].format(edit);
