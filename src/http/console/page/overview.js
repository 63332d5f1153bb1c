// Every connector, those in trouble first.

import { get } from "./api.js";
import { charts } from "./chart.js";
import { badge, callout, h, quiet } from "./dom.js";
import { counted, prose, text } from "./format.js";
import { addressOf, concerns, verdict } from "./health.js";

function gravity(connector) {
  const [tone] = verdict(connector);
  if (tone === "bad") return 2;
  return Number(concerns(connector).some((it) => it.matches(".bad, .warn")));
}

function summary(connector) {
  const name = connector.report.connector;
  const title = h("h2", {}, h("a", { href: addressOf({ connector: name }) }, text(name)), badge(...verdict(connector)));
  return h("section", { class: "card", "data-key": name }, title, concerns(connector), charts(connector, "small"));
}

function headline(connectors, problem) {
  const troubled = connectors.filter(gravity).length;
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
      connectors.toSorted((a, b) => gravity(b) - gravity(a)).map(summary),
    ];
  },
};
