// Keeps a live update from moving the row under the pointer, or removing the row that has the focus.

import { refresh } from "./live.js";

const rowsOf = (page) => [...page.querySelectorAll("#list tbody tr")];
let pointed = null; // the row under the mouse
let restore = () => {};

document.addEventListener("pointerover", ({ target, pointerType }) => {
  const wasPointing = pointed;
  pointed = pointerType === "mouse" ? target.closest("#list tbody tr") : null;
  if (wasPointing && !pointed) refresh();
});
document.documentElement.addEventListener("pointerleave", () => (pointed = null));

document.addEventListener("beforeupdate", ({ detail: { fresh, isSearch } }) => {
  const old = isSearch ? [] : rowsOf(document);
  const focused = old.find((row) => row.contains(document.activeElement));
  restore = () => {};
  if (old.includes(pointed)) {
    const [row, top] = [pointed, pointed.getBoundingClientRect().top];
    const heights = old.map((each) => each.getBoundingClientRect().height);
    const kept = old.map((each) => fresh.getElementById(each.id) ?? departed(each));
    const hasNew = rowsOf(fresh).some((each) => !kept.includes(each));
    listIn(fresh).replaceChildren(...kept);
    restore = () => {
      document.getElementById("list").classList.toggle("has-new", hasNew);
      old.forEach((each, index) => (each.style.height = `${heights[index]}px`)); // a minimum
      extendAndScroll(row.getBoundingClientRect().top - top);
    };
  } else if (focused && !fresh.getElementById(focused.id)) {
    const next = old.slice(old.indexOf(focused)).map((row) => fresh.getElementById(row.id)).find(Boolean);
    listIn(fresh).insertBefore(departed(focused), next ?? null);
  }
});
document.addEventListener("updated", () => restore());

/** Copy a row without its state and figures, which may no longer be true. */
function departed(row) {
  const copy = document.createElement("tr");
  Object.assign(copy, { id: row.id, className: "departed" });
  copy.append(...[...row.childNodes].map((cell) => cell.cloneNode(true)));
  copy.querySelector(".how").replaceChildren();
  copy.querySelector(".outcome").replaceChildren("No longer on this page");
  return copy;
}

function listIn(fresh) {
  if (!fresh.getElementById("list")) {
    const list = document.getElementById("list");
    fresh.getElementById("nothing").replaceWith(list.cloneNode());
    fresh.getElementById("list").append(list.tHead.cloneNode(true), fresh.createElement("tbody"));
  }
  return fresh.querySelector("#list tbody");
}

/** Scroll, and lengthen the page first, since it may be too short to scroll that far. */
function extendAndScroll(pixels) {
  if (Math.abs(pixels) < 1) return;
  document.body.style.minHeight = `${scrollY + innerHeight + pixels}px`;
  scrollBy(0, pixels);
}
