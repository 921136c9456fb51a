// Brings an element up to date by changing only what differs, so that focus, scroll and selection stay.

export function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue; // keep what the user opened or closed
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  const spare = [...old.childNodes];
  const wanted = [...fresh.childNodes].map((child) => reused(spare, child));
  spare.forEach((child) => child.remove());
  arrange(old, wanted);
}

function reused(spare, fresh) {
  const index = spare.findIndex((old) => old.nodeName === fresh.nodeName && old.id === fresh.id);
  if (index < 0) return fresh;
  const [old] = spare.splice(index, 1);
  morph(old, fresh);
  return old;
}

function arrange(parent, wanted) {
  let next = parent.firstChild;
  for (const child of wanted) {
    // Moving a node would blur it, so the others move around the one with the focus.
    while (child !== next && child.contains(document.activeElement)) {
      next = next.nextSibling;
      next.previousSibling.remove();
    }
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}
