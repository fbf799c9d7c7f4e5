// Cards of clusters and groups, and lists of them.
const INITIAL_CARD_COUNT = 30;
const CROPS_PER_CARD = 8;
const MAX_CLUSTERS_PER_CARD = 4;

function createCard({ href, ids, title, sizeText, notes }) {
  const crops = createTypicalCrops(
    [...new Set(ids.flatMap(getSourceIds))].slice(0, MAX_CLUSTERS_PER_CARD),
    CROPS_PER_CARD,
  );
  const link = createLink(
    href,
    createElement("div", { class: "card-crops" }, crops),
    createElement("p", {}, createElement("b", {}, title), createElement("span", {}, sizeText)),
    notes.map((text) => text && createElement("small", {}, text)),
  );
  return createElement("div", { class: "card" }, link, createClusterCheckbox(ids, title), createPendingEditsBadge(ids));
}

const getClusterNotes = (id) => [
  formatStatus(id) || formatNearestKnownClass(id),
  formatSuggestion(id),
  formatGroundTruthLabel(id),
];

function createClusterCard(id, firstNote = null) {
  const sizeText = formatCount(countImages(getSourceIds(id)), "image");
  return createCard({
    href: `#cluster/${id}`,
    ids: [id],
    title: formatTitle(id),
    sizeText,
    notes: [firstNote, ...getClusterNotes(id)],
  });
}

function createGroupCard(rank) {
  const ids = getUnnamedIds(rank);
  const href = ids.length === 1 ? `#cluster/${ids[0]}` : `#group/${rank + 1}`;
  return createCard({
    href,
    ids,
    title: `No. ${rank + 1}`,
    sizeText: formatGroupSize(rank),
    notes: getClusterNotes(ids[0]),
  });
}

// `listName` distinguishes the lists of one view. Back restores the length of each.
function createCardList(items, createItemCard = createClusterCard, listName = "") {
  const list = createElement("div", { class: "card-list" });
  const moreButton = createButton("", () => {
    const firstNewIndex = list.children.length;
    showCards(firstNewIndex + 2 * INITIAL_CARD_COUNT);
    list.children[firstNewIndex].querySelector("a").focus();
  });
  const container = createElement("div", {}, list, moreButton);
  const cardCounts = (viewState.cardCounts ??= {});
  function showCards(cardCount) {
    cardCounts[listName] = cardCount;
    list.append(...items.slice(list.children.length, cardCount).map((item) => createItemCard(item)));
    moreButton.textContent = `Show more (${formatNumber(items.length - cardCount)} left)`;
    if (cardCount >= items.length) moreButton.remove();
  }
  showCards(cardCounts[listName] ?? INITIAL_CARD_COUNT);
  return container;
}

const createClusterSection = (title, ids) =>
  ids.length > 0 && createSection(title, createCardList(ids, createClusterCard, title));
