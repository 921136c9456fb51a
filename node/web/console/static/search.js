// The worklist's search as you type, and its keyboard shortcuts.

import { load } from "./live.js";
import "./rows.js";

const TYPING_MS = 200;

const form = document.getElementById("search");
const text = document.getElementById("text");
const menu = document.getElementById("export");
let timer;

function search() {
  clearTimeout(timer);
  return load(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
}

form.addEventListener("submit", (event) => {
  menu.open = false;
  if (menu.contains(event.submitter)) return menu.querySelector("summary").focus();
  event.preventDefault();
  search();
});
form.addEventListener("input", () => {
  clearTimeout(timer);
  timer = setTimeout(search, TYPING_MS);
});
// The earlier list must not pass for the answer to a search that failed.
for (const name of ["unanswered", "updated"]) {
  document.addEventListener(name, () => {
    document.getElementById("studies").hidden = name === "unanswered";
    document.getElementById("unanswered").hidden = name === "updated";
  });
}
form.querySelector("kbd").hidden = false;
form.querySelector("button").hidden = true;

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/" && event.target !== text) {
    event.preventDefault();
    text.focus();
    text.select();
  }
  const stops = [text, ...document.querySelectorAll("#list tbody th a, #older")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step && stops.includes(event.target)) {
    event.preventDefault();
    stops[stops.indexOf(event.target) + step]?.focus();
  }
});
