// A cluster's regions, in pages.
const REGIONS_PER_PAGE = 60;
const REGION_ORDERS = {
  "Most typical first": (first, second) => second.typicality - first.typicality,
  "Least typical first": (first, second) => first.typicality - second.typicality,
  "Highest score first": (first, second) => second.score - first.score,
  "Lowest score first": (first, second) => first.score - second.score,
};

// `state` has the order's name, the page index, the previewed score cut-off, and the anchor of a Shift selection.
function createGallery(ids) {
  const state = (viewState.gallery ??= {
    orderName: "Most typical first",
    pageIndex: 0,
    minScore: 0,
    anchorRegion: null,
  });
  const regions = getViewableRegions(ids);
  const pageCount = Math.ceil(regions.length / REGIONS_PER_PAGE);
  const getPageRegions = () =>
    regions.slice(state.pageIndex * REGIONS_PER_PAGE, (state.pageIndex + 1) * REGIONS_PER_PAGE);
  const grid = createElement("div", { class: "gallery" });
  const orderSelect = createElement(
    "select",
    { "aria-label": "Order", onchange: () => showPage(0, orderSelect.value) },
    Object.keys(REGION_ORDERS).map((name) => createElement("option", {}, name)),
  );

  function showPage(pageIndex, orderName = state.orderName) {
    Object.assign(state, { pageIndex, orderName });
    orderSelect.value = orderName;
    regions.sort(REGION_ORDERS[orderName]);
    const pageRegions = getPageRegions();
    if (pageRegions.some((region, index) => grid.children[index]?.region !== region)) {
      grid.replaceChildren(...pageRegions.map((region) => createTile(region, state, selectRegion)));
    }
    updateBoundElements();
  }

  function selectRegion(region, isRange) {
    const anchorIndex = regions.indexOf(state.anchorRegion);
    const [start, end] = [anchorIndex, regions.indexOf(region)].sort((first, second) => first - second);
    state.anchorRegion = region;
    if (isRange && anchorIndex >= 0) setSelected(getRegionSelection(), regions.slice(start, end + 1), true);
    else setSelected(getRegionSelection(), [region], !getRegionSelection().has(region));
  }

  // Shows the page on which the cut-off falls.
  function previewCutoff(minScore) {
    state.minScore = minScore;
    const lowScoreCount = regions.filter((region) => region.score < minScore).length;
    showPage(Math.floor(Math.max(0, lowScoreCount - 1) / REGIONS_PER_PAGE), "Lowest score first");
  }

  function createPager() {
    function turnPage(offset) {
      showPage((state.pageIndex + offset + pageCount) % pageCount);
      if (grid.getBoundingClientRect().top < 0) orderSelect.scrollIntoView();
    }
    const label = bindToState(
      createElement("span", {}),
      (element) => (element.textContent = `Page ${state.pageIndex + 1} of ${pageCount}`),
    );
    return (
      pageCount > 1 &&
      createElement(
        "div",
        { class: "pager" },
        createButton("Previous", () => turnPage(-1)),
        label,
        createButton("Next", () => turnPage(1)),
      )
    );
  }

  enableDragSelection(grid);
  showPage(state.pageIndex);
  const selectPageButton = createButton("Select page", () => setSelected(getRegionSelection(), getPageRegions(), true));
  const sampleText =
    regions.length < countRegions(ids) &&
    `This is a sample: ${formatNumber(regions.length)} of ${formatCount(countRegions(ids), "region")}. ` +
      "A score cut-off also covers the rest. ";
  return [
    createDescription(
      sampleText && createElement("strong", {}, sampleText),
      "Click a crop to see its image. To drop or move regions, tick them, Shift-click a range, or drag across them.",
    ),
    createElement(
      "div",
      { class: "controls" },
      orderSelect,
      selectPageButton,
      createCutoffControls(ids, regions, state, previewCutoff),
      createPager(),
    ),
    grid,
    createPager(),
  ];
}

function createTile(region, galleryState, selectRegion) {
  const checkbox = createElement("input", {
    type: "checkbox",
    "aria-label": `Select a region of ${region.image}`,
    onclick: (event) => selectRegion(region, event.shiftKey),
  });
  function handleCropClick(event) {
    if (event.shiftKey || event.ctrlKey || event.metaKey) selectRegion(region, event.shiftKey);
    else openImageDialog(region.imageIndex, [region]);
  }
  const badge = createElement("mark", {});
  const tile = createElement(
    "figure",
    { class: "tile", title: `${region.image}\nScore ${region.score}, typicality ${region.typicality}` },
    checkbox,
    createElement(
      "button",
      { "aria-label": `Open ${region.image}`, onclick: handleCropClick },
      createRegionCrop(region),
    ),
    badge,
    createElement(
      "figcaption",
      {},
      createElement("b", {}, region.score.toFixed(3).slice(0, -1)),
      createElement("span", {}, region.image),
    ),
  );
  tile.region = region;
  return bindToState(tile, () => {
    const edit = findRegionEdit(region);
    checkbox.checked = getRegionSelection().has(region);
    badge.textContent = edit ? (edit.kind === "move" ? `To ${formatPendingTitle(edit.to)}` : "Dropped") : "";
    tile.classList.toggle("removed", edit !== undefined || region.score < galleryState.minScore);
  });
}

// `regions` may be a sample of those of the clusters `ids`.
function createCutoffControls(ids, regions, galleryState, previewCutoff) {
  const slider = createElement("input", {
    type: "range",
    min: 0,
    max: 1,
    step: 0.01,
    oninput: () => previewCutoff(slider.valueAsNumber),
  });
  const output = createElement("output", {});
  const applyButton = createButton("Drop them", () => {
    const { minScore } = galleryState;
    galleryState.minScore = 0;
    addEdits("min_score", ids, { minScore });
    slider.focus();
  });
  const container = createElement(
    "div",
    { class: "cutoff" },
    createElement("label", {}, "Score cut-off", slider),
    output,
    applyButton,
  );
  return bindToState(container, () => {
    const { minScore } = galleryState;
    const fraction = regions.filter((region) => region.score < minScore).length / regions.length;
    const countText = formatCount(Math.round(fraction * countRegions(ids)), "region");
    slider.value = minScore;
    output.textContent = minScore
      ? `${regions.length < countRegions(ids) ? "About " : ""}${countText} under ${minScore.toFixed(2)}`
      : "";
    applyButton.hidden = !minScore;
  });
}
