// Clusters by number, name or file name.

// Returns the matchers in the order of their results. Each returns why a cluster matches, or a falsy value.
function createMatchers(query) {
  const isNumber = /^\d+$/.test(query);
  // A number matches only a whole number, so "7" finds 007.jpg and not 170.jpg.
  const numberPattern = isNumber && new RegExp(`(?<!\\d)0*${BigInt(query)}(?!\\d)`);
  const matches = (text) => Boolean(text) && (isNumber ? numberPattern.test(text) : text.toLowerCase().includes(query));
  const explain = (label, text) => matches(text) && `${label} “${text}”`;
  const fileMatches = details.fileNames.map(matches);
  function explainName(id, isMatch) {
    const pendingName = findClusterEdit(id, "names")?.name;
    const name = pendingName ?? (resolveMergedId(id) === id && getName(id));
    return name && isMatch(name) && `${pendingName ? "pending name" : "name"} “${name}”`;
  }
  return [
    (id) => query.replace(/^cluster[ -]?/, "") === String(id) && "cluster number",
    (id) => explainName(id, (name) => name.toLowerCase() === query),
    (id) => explainName(id, matches),
    (id) => resolveMergedId(id) === id && explain("suggested name", getSuggestedName(id)),
    (id) => explain("true class", truthLabels?.[id]?.[0]),
    (id) =>
      clusters[id].knownClassProbability >= MIN_KNOWN_CLASS_PROBABILITY &&
      explain("nearest known class", clusters[id].nearestKnownClass),
    (id) => explain("file", details.fileNames[details.imageIndices[id]?.find((imageIndex) => fileMatches[imageIndex])]),
  ];
}

function createSearchView(query) {
  const reasons = new Map();
  for (const matcher of createMatchers(query.trim().toLowerCase())) {
    for (const id of allIds) {
      const reason = !reasons.has(id) && matcher(id);
      if (reason) reasons.set(id, reason);
    }
  }
  return [
    createHeading(`“${query}”`, `${formatCount(reasons.size, "cluster")}, by number, then name, then file name.`),
    createCardList([...reasons.keys()], (id) => createClusterCard(id, `Matches the ${reasons.get(id)}`)),
  ];
}
