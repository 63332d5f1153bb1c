// Line charts of a connector's history.

import { h } from "./dom.js";
import { duration, rate, size } from "./format.js";

const WIDTH = 300;
const HEIGHT = 100;
const MIN_SECONDS = 60;

/** Draws the charts of rate, lag and retained WAL, each with its current value. `kind` is "small" or "large". */
export function charts({ report, history }, kind) {
  return h("div", { class: `charts ${kind}` }, [
    chart("Events a second", history.at(-1)?.rate ?? 0, rate, history, "rate", 1),
    chart("Lag", report.lag_seconds, duration, history, "lag", 1),
    chart("Retained WAL", report.retained_bytes, size, history, "wal", 2 ** 20),
  ]);
}

/** Draws one field of the samples. The axis runs from zero to at least `minPeak`, so that small values look small. */
function chart(title, now, format, history, field, minPeak) {
  const peak = Math.max(0, ...history.map((sample) => sample[field]));
  const end = history.at(-1)?.at ?? 0;
  const span = Math.max(MIN_SECONDS, end - (history[0]?.at ?? 0));
  const x = (at) => WIDTH * (1 - (end - at) / span);
  const y = (value) => HEIGHT * (0.98 - (0.94 * value) / Math.max(peak, minPeak));
  // A sample without a value leaves a gap, so the line is a list of unbroken runs of points.
  const runs = [[]];
  for (const { at, [field]: value } of history) {
    if (value === null) runs.push([]);
    else runs.at(-1).push([x(at), y(value)]);
  }
  const drawn = runs.filter((run) => run.length > 0);
  const line = (run) => `M${run.map((point) => point.map((coordinate) => coordinate.toFixed(1))).join("L")}`;
  const area = (run) => `${line(run)}V${HEIGHT}H${run[0][0].toFixed(1)}Z`;
  const summary = `Last ${duration(span)}, peak ${format(peak)}`;
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": summary };
  return h("figure", {}, [
    h("figcaption", {}, h("span", { class: "quiet" }, title), h("b", {}, now === null ? "–" : format(now))),
    h(
      "svg",
      frame,
      h("path", { class: "area", d: drawn.map(area).join("") }),
      h("path", { class: "line", d: drawn.map(line).join("") }),
    ),
    h("small", { class: "quiet", "aria-hidden": "true" }, summary),
  ]);
}
