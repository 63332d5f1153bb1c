// Chooses the view for the address, and keeps it fresh. A view has `load` and `draw`.

import { notify } from "./api.js";
import { connectorView, statusTab } from "./connector.js";
import { contractsTab } from "./contracts.js";
import { callout, h, show } from "./dom.js";
import { prose } from "./format.js";
import { lettersTab } from "./letters.js";
import { overview } from "./overview.js";
import { sandboxes } from "./sandboxes.js";
import { tailTab } from "./tail.js";

const REFRESH_MS = 1000;
const TABS = [statusTab, tailTab, lettersTab, contractsTab];
const [main, trouble, nav, dialog] = ["view", "trouble", "main-nav", "dialog"].map((id) => document.getElementById(id));

let view;
let timer;
let turn = 0;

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

async function refresh(isNew) {
  const mine = ++turn;
  clearTimeout(timer);
  const outcome = await view.load().then(
    (reply) => ({ reply }),
    (error) => ({ error }),
  );
  if (mine !== turn) return;
  timer = setTimeout(() => document.hidden || refresh(), view.refreshMs ?? REFRESH_MS);
  const hadFocus = main.contains(document.activeElement);
  show(trouble, outcome.error && callout("bad", h("p", {}, prose(outcome.error.message))));
  main.classList.toggle("stale", Boolean(outcome.error));
  if (!outcome.error) show(main, view.draw(outcome.reply));
  else if (isNew) show(main);
  if (hadFocus && !main.contains(document.activeElement)) main.focus({ preventScroll: true });
}

window.addEventListener("hashchange", open);
window.addEventListener("stale", () => refresh());
document.addEventListener("visibilitychange", () => document.hidden || refresh());
open();
