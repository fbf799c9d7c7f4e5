// The file for `objdisc review`.

// A JSON string is valid YAML once the characters that YAML forbids or treats as line breaks are escaped.
function quoteYamlString(text) {
  const escapeCharacter = (character) => `\\u${character.charCodeAt().toString(16).padStart(4, "0")}`;
  return JSON.stringify(text).replace(/[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]/g, escapeCharacter);
}

const serializeRegion = ({ ids: [id], image, box }) =>
  `cluster: ${id}, image: ${quoteYamlString(image)}, box: [${box.join(", ")}]`;

function serializeReview() {
  const sectionLines = Object.entries(EDIT_KINDS).flatMap(([kind, { comment, example, serialize }]) => {
    const lines = edits.filter((edit) => edit.kind === kind).map(serialize);
    return ["", `${kind}:  # ${comment}`, ...(lines.length ? lines : [`# ${example}`]).map((line) => `  ${line}`)];
  });
  const headerLines = [
    "# objdisc review RUN review.yaml",
    `format: ${REPORT.reviewFormat}`,
    `run: "${REPORT.summary.clustering}"`,
  ];
  return [...headerLines, ...sectionLines, ""].join("\n");
}

function downloadReview() {
  const href = URL.createObjectURL(new Blob([serializeReview()], { type: "application/yaml" }));
  createElement("a", { href, download: "review.yaml" }).click();
  setEdits(edits.map((edit) => ({ ...edit, isSaved: true })));
}
