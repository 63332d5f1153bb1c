// The start view, which lists every connector. Those that need attention come first.

import { get } from "./api.js";
import { charts } from "./chart.js";
import { badge, callout, h, quiet } from "./dom.js";
import { counted, prose, text } from "./format.js";
import { addressOf, concerns, verdict } from "./health.js";

/** Returns 2 for a failed connector, 1 for a connector with a warning, and 0 for a healthy one. */
function severity(connector) {
  const [tone] = verdict(connector);
  if (tone === "bad") return 2;
  return Number(concerns(connector).some((concern) => concern.matches(".bad, .warn")));
}

function summary(connector) {
  const name = connector.report.connector;
  const title = h("h2", {}, h("a", { href: addressOf({ connector: name }) }, text(name)), badge(...verdict(connector)));
  return h("section", { class: "card", "data-key": name }, title, concerns(connector), charts(connector, "small"));
}

function headline(connectors, problem) {
  const troubled = connectors.filter(severity).length;
  const waiting = connectors.filter(({ report }) => report.state === "standby").length;
  if (troubled) return `${counted(troubled, "connector")} ${troubled === 1 ? "needs" : "need"} attention`;
  if (problem) return "Some connectors may be missing";
  if (waiting) return `Standing by for ${counted(waiting, "connector")}`;
  return connectors.length ? "All is well" : "No connectors yet";
}

export const overview = {
  title: "Connectors",
  load: () => get("overview"),
  draw({ worker, version, connectors, problem }) {
    return [
      h("h1", {}, headline(connectors, problem)),
      quiet(`Worker ${worker}, version ${version}`),
      problem && callout("warn", h("p", {}, prose(problem))),
      !connectors.length &&
        !problem &&
        h("p", {}, prose("Name a file with `outfall run`, or send a config to `POST /connectors`.")),
      connectors.toSorted((a, b) => severity(b) - severity(a)).map(summary),
    ];
  },
};
