// The toolbar acts on the selected regions, or on the active clusters if there is none.
const toolbarForm = document.querySelector("#toolbar");
const nameInput = document.querySelector("#name-input");
const saveButton = document.querySelector("#save-button");

// These are by the `value` of their button. An `apply` returns false if the name field is invalid.
const CLUSTER_ACTIONS = {
  names: {
    isAvailable: (ids) => ids.length > 0,
    apply: (ids) => addNameEdits(ids, nameInput.value || getSuggestedName(ids[0])),
  },
  "remove-name": { isAvailable: (ids) => ids.some(hasRemovableName), apply: removeNames },
  merge: { isAvailable: (ids) => ids.length > 1, apply: (ids) => addEdits("merge", ids) },
  split: {
    isAvailable: (ids) => ids.length === 1 && !isMerged(ids[0]) && clusters[ids[0]].regionCount > 1,
    apply: (ids) => addEdits("split", ids),
  },
  reject: { isAvailable: (ids) => ids.some((id) => !rejectedIds.has(id)), apply: (ids) => addEdits("reject", ids) },
  restore: {
    isAvailable: (ids) => ids.some((id) => rejectedIds.has(id) || isMerged(id)),
    apply: (ids) => addEdits("restore", [...new Set(ids.flatMap(getSourceIds))]),
  },
  clear: { isAvailable: (ids) => ids.length > 0 && getClusterSelection().size > 0, apply: () => {} },
};
const REGION_ACTIONS = {
  move: { isAvailable: () => true, apply: moveRegions },
  drop: { isAvailable: () => true, apply: (regions) => setRegionEdits(regions, { kind: "drop" }) },
  keep: {
    isAvailable: (regions) => regions.some((region) => findRegionEdit(region)?.box),
    apply: (regions) => setRegionEdits(regions, null),
  },
  clear: { isAvailable: () => true, apply: () => {} },
};

const normalizeName = (text) =>
  (text ?? "")
    .replace(/[\s\x00-\x1f\x7f-\x9f]+/g, " ")
    .trim()
    .toWellFormed();
const hasRemovableName = (id) => Boolean(findClusterEdit(id, "names")?.name ?? reviewState.names[id]);

function showInputError(input, message) {
  input.setCustomValidity(message);
  input.reportValidity();
  input.oninput = () => input.setCustomValidity("");
  return false;
}

function addNameEdits(ids, text, input = nameInput) {
  const name = normalizeName(text);
  if (!name) return showInputError(input, "Type a name.");
  if (/^cluster-\d+$/.test(name)) return showInputError(input, "This name is reserved for an unnamed cluster.");
  addEdits("names", ids, { name });
  return true;
}

function removeNames(ids) {
  setEdits(omitEdits(["names"], ids));
  addEdits(
    "names",
    ids.filter((id) => id in reviewState.names),
    { name: "" },
  );
}

function moveRegions(regions) {
  const text = normalizeName(nameInput.value).toLowerCase();
  const namedClass = getNamedClasses().find(({ name }) => name.toLowerCase() === text);
  const to = namedClass?.id ?? Number(text.match(/^(?:cluster[ -]?)?(\d+)$/)?.[1]);
  if (!namedClass && !getPendingClass(to)) {
    return showInputError(nameInput, "Type the name of a class, or the number of a cluster that is not rejected.");
  }
  setRegionEdits(regions, null);
  setRegionEdits(
    regions.filter((region) => region.clusterId !== to),
    { kind: "move", to },
  );
  return true;
}

function getToolbarMode() {
  const regions = [...getRegionSelection()];
  if (regions.length) {
    const label = formatCount(regions.length, "region");
    return {
      actions: REGION_ACTIONS,
      items: regions,
      label,
      enterAction: "move",
      placeholder: "Class or cluster number",
    };
  }
  const ids = viewState.isFastPass ? [] : getActiveIds();
  const placeholder = (ids.length && getSuggestedName(ids[0])) || "Name"; // Enter accepts the suggestion
  return { actions: CLUSTER_ACTIONS, items: ids, label: formatActiveClusters(ids), enterAction: "names", placeholder };
}

function formatActiveClusters(ids) {
  if (ids.length <= 1) return ids.length ? formatTitle(ids[0]) : "";
  return viewState.openClusterId === undefined
    ? formatCount(ids.length, "cluster")
    : `${formatTitle(ids[0])} and ${ids.length - 1} ticked`;
}

function applyAction(actionName) {
  const { actions, items } = getToolbarMode();
  if (actions[actionName].apply(items) === false) return;
  nameInput.value = "";
  clearSelection();
  focusMain();
}

function updateToolbar() {
  const { actions, items, label, placeholder } = getToolbarMode();
  for (const button of toolbarForm.querySelectorAll("button[value]"))
    button.hidden = !actions[button.value]?.isAvailable(items);
  nameInput.hidden = !items.length;
  nameInput.placeholder = placeholder;
  document.querySelector("#selection-label").textContent = label;
  document.querySelector("#toolbar-hint").hidden = items.length > 0 || viewState.isFastPass;
  const unsavedCount = edits.filter((edit) => !edit.isSaved).length;
  const savedText = edits.length ? `, ${unsavedCount ? `${formatNumber(unsavedCount)} unsaved` : "saved"}` : "";
  document.querySelector("#edit-count").textContent = formatCount(edits.length, "edit") + savedText;
  saveButton.disabled = !edits.length;
}

function updateClassOptions(datalist) {
  datalist.replaceChildren(...getNamedClasses().map(({ name }) => createElement("option", { value: name })));
}

function initializeToolbar() {
  bindToState(toolbarForm, updateToolbar);
  bindToState(document.querySelector("#class-names"), updateClassOptions);
  for (const button of toolbarForm.querySelectorAll("button[value]")) button.onclick = () => applyAction(button.value);
  saveButton.onclick = downloadReview;
  toolbarForm.onsubmit = (event) => {
    event.preventDefault();
    applyAction(getToolbarMode().enterAction);
  };
}
