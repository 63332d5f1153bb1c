// Every connector, those in trouble first.

import { get } from "./api.js";
import { charts } from "./chart.js";
import { badge, h, quiet } from "./dom.js";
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

export const overview = {
  title: "Connectors",
  load: () => get("overview"),
  draw({ worker, version, connectors }) {
    const troubled = connectors.filter(gravity).length;
    const headline = troubled
      ? `${counted(troubled, "connector")} ${troubled === 1 ? "needs" : "need"} attention`
      : "All is well";
    return [
      h("h1", {}, connectors.length ? headline : "No connectors yet"),
      quiet(`Worker ${worker}, version ${version}`),
      !connectors.length &&
        h("p", {}, prose("Name a file with `outfall run`, or send a config to `POST /connectors`.")),
      connectors.toSorted((a, b) => gravity(b) - gravity(a)).map(summary),
    ];
  },
};
