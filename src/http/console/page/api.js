// Sends requests to the worker, and shows their outcome. Paths are relative, so that the console also works behind a
// proxy that adds a path prefix.

import { button, callout, h, show } from "./dom.js";
import { prose } from "./format.js";

const TIMEOUT_MS = 35000;

export async function call(method, path, body) {
  const headers = body ? { "content-type": "application/json" } : {};
  const options = { method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) };
  // The base URL is rebuilt without any user and password in the page's URL, because `fetch` refuses those.
  const response = await fetch(new URL(path, location.origin + location.pathname), options).catch(() => {
    throw new Error("The worker does not answer. Check that it is running, and look at its log.");
  });
  const reply = await response.json().catch(() => null);
  if (!response.ok) throw new Error(reply?.message ?? `The worker answered with status ${response.status}.`);
  return reply;
}

export const get = (name, query = {}) => call("GET", `console/api/${name}?${new URLSearchParams(query)}`);
export const post = (name, body) => call("POST", `console/api/${name}`, body);

/** Shows a message in the notice box. Without a message, it clears the box. */
export function notify(tone, message) {
  const notice = document.getElementById("notice");
  show(
    notice,
    message &&
      callout(
        tone,
        h("p", {}, prose(message)),
        button("Close", () => notify()),
      ),
  );
}

let isActing = false;

/** Returns a click handler that runs `work`, shows its message or its error, and then refreshes the view. */
export const action = (work) => async () => {
  try {
    notify("info", await work());
  } catch (error) {
    notify("bad", error.message);
  }
  window.dispatchEvent(new Event("stale"));
};

/** Like `action`, but refuses to start while another exclusive action is running. */
export const exclusiveAction = (work) => async () => {
  if (isActing) return notify("warn", "The last action is still under way. Try again when it has ended.");
  isActing = true;
  await action(work)();
  isActing = false;
};
