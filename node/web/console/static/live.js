// Keeps the parts of a page that are marked data-live up to date.

import { morph } from "./morph.js";

const REFRESH_MS = 3000;
const TIMEOUT_MS = 20000;

const status = document.getElementById("live-status");
const toggle = document.getElementById("live-switch");
let loading = null;
let unanswered = null; // the arguments of a search that has yet to be shown
let updatedAt = new Date();

/** Fetch a page and update the live parts from it. A later call cancels this one. */
export async function load(url, options) {
  unanswered = options ? [url, options] : null;
  loading?.abort();
  const mine = (loading = new AbortController());
  const signal = AbortSignal.any([mine.signal, AbortSignal.timeout(TIMEOUT_MS)]);
  try {
    const response = await fetch(url, { ...options, signal, headers: { Accept: "text/html" } });
    if (response.status >= 500) throw new Error(response.statusText);
    show(new DOMParser().parseFromString(await response.text(), "text/html"), response.url);
  } catch {
    if (mine.signal.aborted) return;
    status.textContent = `No answer since ${updatedAt.toLocaleTimeString()}`;
    if (unanswered) document.dispatchEvent(new Event("unanswered"));
  } finally {
    if (loading === mine) loading = null;
  }
}

function show(fresh, url) {
  // The user was signed out, or the study was deleted. Reload, to clear the patient's details from the screen.
  if (!fresh.querySelector("main [data-live]")) return location.reload();
  document.dispatchEvent(new CustomEvent("beforeupdate", { detail: { fresh, isSearch: Boolean(unanswered) } }));
  for (const region of document.querySelectorAll("[data-live]")) {
    const hadFocus = region.contains(document.activeElement);
    morph(region, fresh.getElementById(region.id));
    if (hadFocus && !region.contains(document.activeElement)) region.focus({ preventScroll: true });
  }
  history.replaceState(null, "", url + location.hash);
  [updatedAt, status.textContent, unanswered] = [new Date(), "", null];
  document.dispatchEvent(new Event("updated"));
}

export function refresh() {
  if (loading || document.hidden) return;
  if (unanswered) load(...unanswered);
  else if (toggle.ariaPressed === "true") load(location.pathname + location.search);
  else fetch("/signed-in").then(({ status }) => status === 401 && location.reload(), () => {});
}

toggle.parentElement.hidden = false;
toggle.addEventListener("click", () => {
  toggle.ariaPressed = String(toggle.ariaPressed !== "true");
  refresh();
});
document.addEventListener("visibilitychange", refresh);
setInterval(refresh, REFRESH_MS);
