// One unnamed cluster at a time, decided by keyboard. Similar clusters are consecutive.
const FAST_PASS_CROP_COUNT = 16;
const DECISION_KINDS = ["names", "merge", "reject"];

const fastPassIds = unreviewedRanks.flatMap(getUnnamedIds);
const isDecided = (id) => DECISION_KINDS.some((kind) => findClusterEdit(id, kind));

function createFastPassView() {
  viewState.isFastPass = true;
  viewState.passIndex ??= [...fastPassIds, null].findIndex((id) => !isDecided(id));
  const index = viewState.passIndex;
  const id = fastPassIds[index];
  const goTo = (newIndex) => {
    viewState.passIndex = newIndex;
    renderCurrentView();
  };
  const backCommand = index > 0 && { keys: ["ArrowLeft"], keyLabel: "←", label: "Back", run: () => goTo(index - 1) };
  if (id === undefined) {
    const decidedText = formatNumber(fastPassIds.filter(isDecided).length);
    const text = `You have decided ${decidedText} of ${formatCount(fastPassIds.length, "unnamed cluster")}. `;
    return [
      createHeading("Fast pass", text, createLink("#classes", "See the classes"), ", then save the review."),
      createCommandBar([backCommand]),
    ];
  }

  // A decision replaces the cluster's previous one. A merge belongs to its last cluster.
  const clearDecision = () =>
    setEdits(edits.filter((edit) => !(DECISION_KINDS.includes(edit.kind) && edit.ids.at(-1) === id)));
  const decide = (addDecision) => {
    const previousEdits = edits;
    clearDecision();
    if (addDecision() === false) setEdits(previousEdits);
    else goTo(index + 1);
  };
  const suggestedName = suggestions[id]?.name;
  const previousId = fastPassIds.slice(0, index).findLast(getPendingClass);
  const input = createElement("input", {
    "aria-label": "New name",
    placeholder: "Type a name, then Enter",
    list: "class-names",
    maxlength: nameInput.maxLength,
    autocomplete: "off",
  });
  function submitName(event) {
    event.preventDefault();
    decide(() => addNameEdits([id], input.value, input));
  }
  const commands = [
    suggestedName && {
      keys: ["a", "Enter"],
      label: `Accept “${suggestedName}”`,
      run: () => decide(() => addNameEdits([id], suggestedName, input)),
    },
    { keys: ["n"], label: "Name", run: () => input.focus() },
    previousId !== undefined && {
      keys: ["m"],
      label: `Merge with ${formatPendingTitle(previousId)}`,
      run: () => decide(() => addEdits("merge", [previousId, id])),
    },
    { keys: ["x"], label: "Reject", run: () => decide(() => addEdits("reject", [id])) },
    isDecided(id) && { keys: ["u"], label: "Undo", run: clearDecision },
    backCommand,
    { keys: ["ArrowRight"], keyLabel: "→", label: "Skip", run: () => goTo(index + 1) },
  ];
  const facts = [createLink(`#cluster/${id}`, formatTitle(id)), formatSize(getSourceIds(id)), ...getClusterNotes(id)];
  return [
    createHeading(
      `Fast pass: ${formatNumber(index + 1)} of ${formatNumber(fastPassIds.length)}`,
      interleave(facts, " · "),
      createPendingEditsBadge([id]),
    ),
    createCommandBar(commands, createElement("form", { onsubmit: submitName }, input)),
    createElement("div", { class: "gallery" }, sampleRegions(getSourceIds(id)).map(createRegionCrop)),
    previousId !== undefined &&
      createSection(
        `The one before: ${formatPendingTitle(previousId)}`,
        createElement("div", { class: "gallery small" }, createTypicalCrops(getSourceIds(previousId), CROPS_PER_CARD)),
      ),
  ];
}

// Returns regions at even intervals, from the most typical to the least.
function sampleRegions(ids) {
  const regions = getViewableRegions(ids).sort(REGION_ORDERS["Most typical first"]);
  const count = Math.min(FAST_PASS_CROP_COUNT, regions.length);
  return Array.from({ length: count }, (_, index) => regions[Math.floor((index * regions.length) / count)]);
}

// Shows a button for each truthy command, and makes its keys the view's shortcuts.
function createCommandBar(commands, ...children) {
  const availableCommands = commands.filter(Boolean);
  viewState.shortcuts = Object.fromEntries(availableCommands.flatMap(({ keys, run }) => keys.map((key) => [key, run])));
  const buttons = availableCommands.map(({ keys, keyLabel = keys[0].toUpperCase(), label, run }) =>
    createButton([createElement("kbd", {}, keyLabel), label], run),
  );
  return createElement("div", { class: "controls" }, buttons, children);
}
