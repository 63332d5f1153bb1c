// Builds and updates DOM elements. Strings only ever become text nodes or attribute values, so nothing that a server
// sends can become markup.

const SVG = new Set(["svg", "path", "line"]);
const HANDLERS = ["onclick", "onsubmit"];

/** Creates an element. Children may be nested in arrays. Attributes and children that are null or false are skipped. */
export function h(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  return node;
}

/** Sets the children of `parent`. Only what differs is changed, so focus, selection and typed text survive. */
export function show(parent, ...children) {
  patchChildren(parent, h("div", {}, children));
}

/** Reuses an existing child if it has the same tag and `data-key` as the child of `model` at that index. */
function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName || old.dataset?.key !== node.dataset?.key) old.replaceWith(node);
    else if (old.nodeType !== Node.TEXT_NODE) patch(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
}

function patch(old, node) {
  // A field that the user has typed in ignores its attribute, so a new value from the address must be set directly.
  if (old.nodeName === "INPUT" && old.defaultValue !== node.defaultValue) old.value = node.defaultValue;
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of HANDLERS) old[name] = node[name];
  patchChildren(old, node);
}

export const button = (label, onclick, more = {}) => h("button", { type: "button", onclick, ...more }, label);
export const badge = (tone, label) => h("span", { class: `badge ${tone}` }, label);
export const quiet = (...words) => h("p", { class: "quiet" }, words);
export const card = (title, ...body) => h("section", { class: "card" }, h("h2", {}, title), body);
export const callout = (tone, ...body) => h("div", { class: `callout ${tone}` }, body);

/** Creates a table. On a narrow screen the stylesheet stacks the cells, and shows each cell's `data-label`. */
export function table(headings, rows) {
  const line = (cells) =>
    h(
      "tr",
      {},
      cells.map((cell, index) => h("td", { "data-label": headings[index] }, h("div", {}, cell))),
    );
  const head = h(
    "tr",
    {},
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  return h("table", {}, h("thead", {}, head), h("tbody", {}, rows.map(line)));
}

/** Opens a dialog with the buttons Cancel and `verb`, and resolves to true if the user chooses `verb`. */
export function ask(title, body, verb, tone) {
  const dialog = document.getElementById("dialog");
  const choices = [
    button("Cancel", () => dialog.close(), { autofocus: true }),
    button(verb, () => dialog.close("yes"), { class: tone }),
  ];
  const content = h(
    "div",
    {},
    h("h2", { id: "dialog-title" }, h("span", {}, title)),
    body,
    h("div", { class: "actions" }, choices),
  );
  dialog.replaceChildren(content);
  dialog.returnValue = "";
  dialog.showModal();
  dialog.querySelector(".bad.callout")?.scrollIntoView({ block: "nearest" });
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
  });
}
