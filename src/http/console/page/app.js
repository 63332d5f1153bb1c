// Chooses the view that the URL's fragment names, and refreshes it regularly.
//
// A view has a `title`, a `load` function that fetches its data, and a `draw` function that turns the data into
// elements. Any module can ask for an immediate refresh by dispatching the event "stale" on the window.

import { notify } from "./api.js";
import { connectorView, statusTab } from "./connector.js";
import { contractsTab } from "./contracts.js";
import { callout, h, show } from "./dom.js";
import { prose } from "./format.js";
import { lettersTab } from "./letters.js";
import { overview } from "./overview.js";
import { sandboxes } from "./sandboxes.js";
import { tablesTab } from "./tables.js";
import { tailTab } from "./tail.js";
import { traceTab } from "./trace.js";

const REFRESH_MS = 1000;
const TABS = [statusTab, traceTab, tailTab, lettersTab, tablesTab, contractsTab];
const main = document.getElementById("view");
const errorBox = document.getElementById("trouble");
const nav = document.getElementById("main-nav");
const dialog = document.getElementById("dialog");

let view;
let timer;
let latestRefresh = 0;

function open() {
  const query = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (query.view === "sandboxes") view = sandboxes;
  else view = query.connector ? connectorView(query, TABS) : overview;
  const link = (href, label, isHere) => h("a", { href, "aria-current": isHere && "page" }, label);
  show(nav, link("#", "Connectors", view !== sandboxes), link("#view=sandboxes", "Sandboxes", view === sandboxes));
  document.title = `${view.title} · Outfall`;
  notify();
  dialog.close();
  refresh(true);
}

/** If loading fails, the previous content stays on screen, marked as stale, unless it belongs to another view. */
async function refresh(isNewView) {
  const thisRefresh = ++latestRefresh;
  clearTimeout(timer);
  const outcome = await view.load().then(
    (reply) => ({ reply }),
    (error) => ({ error }),
  );
  // A later refresh has started in the meantime, possibly for another view, so this outcome is out of date.
  if (thisRefresh !== latestRefresh) return;
  timer = setTimeout(() => document.hidden || refresh(), view.refreshMs ?? REFRESH_MS);
  const hadFocus = main.contains(document.activeElement);
  show(errorBox, outcome.error && callout("bad", h("p", {}, prose(outcome.error.message))));
  main.classList.toggle("stale", Boolean(outcome.error));
  if (!outcome.error) show(main, view.draw(outcome.reply));
  else if (isNewView) show(main);
  if (hadFocus && !main.contains(document.activeElement)) main.focus({ preventScroll: true });
}

window.addEventListener("hashchange", open);
window.addEventListener("stale", () => refresh());
document.addEventListener("visibilitychange", () => document.hidden || refresh());
open();
