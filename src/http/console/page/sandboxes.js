// The view that lists the route map's sandboxes, and the routing keys that each has claimed.

import { get } from "./api.js";
import { badge, h, table } from "./dom.js";
import { data, prose, text, time } from "./format.js";

const each = (names) => names.map((name) => h("div", {}, data(name)));

function row({ name, service, state, keys, topics, group, until }) {
  const end = until === null ? "While Signadot has it" : time(1000 * until);
  return [
    text(name),
    text(service),
    badge(state === "open" ? "ok" : "info", state),
    each(keys),
    each(topics),
    data(group),
    end,
  ];
}

function content(all) {
  if (all === null) return h("p", {}, prose("This worker knows of no route map. Start it with `--routes-url`."));
  if (!all.length)
    return h(
      "p",
      {},
      prose("No key is claimed, so the baselines take every record. `outfall sandbox create` claims one."),
    );
  return table(["Sandbox", "Service", "State", "Claimed keys", "On topics", "Group", "Until"], all.map(row));
}

export const sandboxes = {
  title: "Sandboxes",
  refreshMs: 3000,
  load: () => get("sandboxes"),
  draw: (all) => [h("h1", {}, "Sandboxes"), h("section", { class: "card" }, content(all))],
};
