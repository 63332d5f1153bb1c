// Elements are built from nodes and text alone, so nothing that a server sends can become markup.

const SVG = new Set(["svg", "path", "line"]);
const HANDLERS = ["onclick", "onsubmit"];

/** Children may be nested in arrays. Null and false are left out, as attributes and as children. */
export function h(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

/** Changes only what differs, so that focus, selection and typed text outlive a refresh. */
export function show(parent, ...children) {
  patchChildren(parent, h("div", {}, children));
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName || old.dataset?.key !== node.dataset?.key) old.replaceWith(node);
    else if (old.nodeType !== Node.TEXT_NODE) patch(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
}

function patch(old, node) {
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

/** On a narrow screen each row becomes a block, and each cell shows its heading. */
export function table(headings, rows) {
  const line = (cells) =>
    h(
      "tr",
      {},
      cells.map((cell, at) => h("td", { "data-label": headings[at] }, h("div", {}, cell))),
    );
  const head = h(
    "tr",
    {},
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  return h("table", {}, h("thead", {}, head), h("tbody", {}, rows.map(line)));
}

/** Resolves to whether the person chose `verb`. Cancel has the focus. */
export function ask(title, body, verb, tone) {
  const dialog = document.getElementById("dialog");
  const choices = [
    button("Cancel", () => dialog.close(), { autofocus: true }),
    button(verb, () => dialog.close("yes"), { class: tone }),
  ];
  const whole = h(
    "div",
    {},
    h("h2", { id: "dialog-title" }, h("span", {}, title)),
    body,
    h("div", { class: "actions" }, choices),
  );
  dialog.replaceChildren(whole);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
  });
}
