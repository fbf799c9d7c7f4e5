// The pending edits, and the results of applied reviews.

function createEditItem(edit, index) {
  const [id] = edit.ids;
  const region =
    edit.box && getViewableRegions([id]).find((candidate) => getRegionKey(candidate) === getRegionKey(edit));
  function undoEdit({ target }) {
    const list = target.closest("ol");
    setEdits(edits.filter((otherEdit) => otherEdit !== edit));
    (
      list.children[Math.min(index, edits.length - 1)]?.querySelector("button") ?? mainElement.querySelector("h2")
    ).focus();
  }
  return createElement(
    "li",
    {},
    region ? createRegionCrop(region) : createSpriteCrop(id, 0),
    createElement("span", {}, createLink(`#cluster/${id}`, formatTitle(id)), " ", formatEdit(edit)),
    edit.isSaved ? createElement("small", {}, "Saved") : createElement("mark", {}, "Unsaved"),
    createButton("Undo", undoEdit),
  );
}

function createReviewView() {
  let shownEdits = null;
  const editList = bindToState(createElement("ol", { class: "edit-list" }), (list) => {
    if (shownEdits !== edits) list.replaceChildren(...edits.map(createEditItem));
    shownEdits = edits;
  });
  return [
    createHeading(
      "Review",
      "Your edits stay here until they are applied. Save the review, apply it with ",
      createElement("code", {}, "objdisc review RUN review.yaml"),
      ", and reload this page.",
    ),
    editList,
    createClusterSection(
      "Named or merged",
      reportedIds.filter((id) => id in reviewState.names || isMerged(id)),
    ),
    createClusterSection("Rejected", reviewState.rejected),
  ];
}
