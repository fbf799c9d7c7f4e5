// Element construction. User-supplied names reach the DOM only as text nodes and attribute values.
const mainElement = document.querySelector("main");

// Sets `attributes` and appends `children`, skipping falsy children. A function is an event handler, such as `onclick`.
function populateElement(element, attributes, children = []) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

const createElement = (tag, attributes, ...children) =>
  populateElement(document.createElement(tag), attributes, children);
const createSvgElement = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const createButton = (label, onclick) => createElement("button", { type: "button", onclick }, label);
const createLink = (href, ...children) => createElement("a", { href }, children);
const createDescription = (...children) => createElement("p", { class: "description" }, children);
const createHeading = (title, ...description) => [
  createElement("h2", { tabindex: -1 }, title),
  createDescription(description),
];
const createSection = (title, ...children) => [createElement("h3", {}, title), children];

// Returns the truthy `items` with `separator` between them.
const interleave = (items, separator) =>
  items.filter(Boolean).flatMap((item, index) => (index ? [separator, item] : [item]));

// Calls `update(element)` now, and whenever the selection or the edits change.
function bindToState(element, update) {
  element.updateFromState = () => update(element);
  element.dataset.stateBound = "";
  element.updateFromState();
  return element;
}

function updateBoundElements() {
  for (const element of document.querySelectorAll("[data-state-bound]")) element.updateFromState();
}

// Returns whether a key press is meant for a text field, a dialog or the browser, rather than for a shortcut.
function isKeyReserved(event) {
  const isModified = event.ctrlKey || event.metaKey || event.altKey;
  return isModified || event.target.closest("input:not([type=checkbox]), select, dialog") !== null;
}
