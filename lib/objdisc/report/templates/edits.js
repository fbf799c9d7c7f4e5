// Pending edits. They stay in localStorage until a report shows that `objdisc review` has applied them.
//
// Browsers keep edits across releases, so STORAGE_KEY and these keys of an edit are a storage format:
//   kind        a key of EDIT_KINDS
//   ids         cluster ids; more than one only for "merge"
//   isSaved     whether a downloaded review file has it
//   name        for "names"
//   partCount   for "split": the cluster's parts in all
//   mergedId    for "restore": the cluster that it was reported as
//   image, box  for "drop" and "move": the file name and the region's box
//   to          for "move": a cluster id
//   minScore    for "min_score"
const STORAGE_KEY = `objdisc edits-2 ${REPORT.firstClusteringDigest}`;
const FORMAT_1_STORAGE_KEY = `objdisc ${REPORT.version}`; // its edits lack isSaved, partCount and mergedId

let edits = [];

// The fields that depend on the state in which an edit was made.
function getContextFields({ kind, ids: [id] }) {
  if (kind === "split") return { partCount: (reviewState.parts[id] ?? 1) + 1 };
  return kind === "restore" ? { mergedId: resolveMergedId(id) } : {};
}

// `objdisc undo` can remove the cluster of an edit.
const isEditValid = ({ ids, to = 0 }) => [...ids, to].every((id) => id < clusters.length);
const isEditPending = (edit) => isEditValid(edit) && !(edit.isSaved && EDIT_KINDS[edit.kind].isApplied(edit));

function loadEdits() {
  const readEdits = (key) => JSON.parse(localStorage.getItem(key)) ?? [];
  try {
    const migratedEdits = readEdits(FORMAT_1_STORAGE_KEY).map((edit) => ({ ...edit, ...getContextFields(edit) }));
    edits = [...readEdits(STORAGE_KEY), ...migratedEdits].filter(isEditPending);
    localStorage.setItem(STORAGE_KEY, JSON.stringify(edits));
    localStorage.removeItem(FORMAT_1_STORAGE_KEY);
  } catch (error) {
    if (!(error instanceof DOMException)) throw error; // otherwise localStorage is disabled or full
  }
}

function setEdits(newEdits) {
  edits = newEdits;
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(edits));
  } catch {
    onbeforeunload = (event) => edits.some((edit) => !edit.isSaved) && event.preventDefault();
  }
  updateBoundElements();
}

// Returns the edits without those of `kinds` for the clusters `ids`. A merge keeps its other clusters.
function omitEdits(kinds, ids) {
  return edits.flatMap((edit) => {
    if (!kinds.includes(edit.kind) || !edit.ids.some((id) => ids.includes(id))) return [edit];
    const otherIds = edit.ids.filter((id) => !ids.includes(id));
    return otherIds.length > 1 ? [{ ...edit, ids: otherIds, isSaved: false }] : [];
  });
}

function addEdits(kind, ids, fields = {}) {
  const newEdits = (kind === "merge" ? [ids] : ids.map((id) => [id])).map((editIds) => ({
    kind,
    ids: editIds,
    ...fields,
  }));
  setEdits([
    ...omitEdits(EDIT_KINDS[kind].replaces, ids),
    ...newEdits.map((edit) => ({ ...edit, ...getContextFields(edit) })),
  ]);
}

// Replaces any drop or move of `regions` by an edit with `fields`, or by none if that is null.
function setRegionEdits(regions, fields) {
  const keys = new Set(regions.map(getRegionKey));
  const newEdits = fields
    ? regions.map(({ clusterId, image, box }) => ({ ids: [clusterId], image, box, ...fields }))
    : [];
  setEdits([...edits.filter((edit) => !keys.has(getRegionKey(edit))), ...newEdits]);
}

// Another tab has changed the edits.
onstorage = ({ key, newValue }) => {
  if (key !== STORAGE_KEY) return;
  edits = (JSON.parse(newValue) ?? []).filter(isEditValid);
  updateBoundElements();
};
