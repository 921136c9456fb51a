// Sends dropped or chosen files to the node, a few at a time, and lists the outcome of each.

import { morph } from "./morph.js";

const AT_ONCE = 3;
const REDRAW_MS = 100;
const SIGNED_OUT = "You were signed out. Sign in, and upload these again.";

const drop = document.getElementById("drop");
const progress = document.getElementById("progress");
const waiting = [];
const uploads = new Map(); // lists, by a file's name, size and time
let senders = 0;
let redraw = null;

const counted = (count) => `${count.toLocaleString("en")} ${count === 1 ? "file" : "files"}`;
const isZip = (file) => /\.zip$/i.test(file.name);
const endsWith = (path, end) => `/${path}`.endsWith(`/${end}`);

/** A file that is added again replaces its earlier attempt in the lists. */
function add(file, path, outcomes = null) {
  const key = [file.name, file.size, file.lastModified].join();
  const others = (uploads.get(key) ?? []).filter((one) => !endsWith(one.path, path) && !endsWith(path, one.path));
  const upload = { file, path, outcomes, sentBytes: 0, sendImages: document.getElementById("send-images")?.checked };
  uploads.set(key, [...others, upload]);
  if (!outcomes) waiting.push(upload);
  if (senders < AT_ONCE) sendAll();
  showSoon();
}

async function sendAll() {
  senders += 1;
  for (let upload; (upload = waiting.shift()); showSoon()) {
    const refusal = reasonToSkip(upload.file);
    upload.outcomes = refusal ? [{ refusal }] : await send(upload);
  }
  senders -= 1;
}

function reasonToSkip(file) {
  if (isZip(file)) return file.size > drop.dataset.largestArchive && "The archive is too large. Unpack it, and drop its folder.";
  if (file.size > drop.dataset.largestFile) return "The file is larger than limits.object_mb.";
  if (/^DICOMDIR$/i.test(file.name)) return "A DICOMDIR is only the index of a disc, and is not needed.";
  return /\.(7z|rar|tar|tgz)$/i.test(file.name) && "The archive is not a ZIP. Unpack it, and drop its folder.";
}

function send(upload) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest(); // fetch does not report upload progress
    request.open("POST", upload.sendImages ? "/upload?send_images=true" : "/upload");
    request.setRequestHeader("Accept", "application/json, text/html");
    request.setRequestHeader("Content-Type", isZip(upload.file) ? "application/zip" : "application/dicom");
    request.responseType = "json";
    request.upload.onprogress = (event) => {
      upload.sentBytes = event.loaded;
      showSoon();
    };
    request.onloadend = () => resolve(Array.isArray(request.response) ? request.response : [{ refusal: whyUnanswered(request) }]);
    request.send(upload.file);
  });
}

function whyUnanswered(request) {
  if (request.responseURL.includes("/sign-in")) return SIGNED_OUT;
  if (request.status) return `The node or its proxy answered with HTTP ${request.status}.`;
  return "The node did not answer, or the file could not be read. Upload these again.";
}

function showSoon() {
  redraw ??= setTimeout(show, REDRAW_MS);
}

function show() {
  redraw = null;
  const all = [...uploads.values()].flat();
  const finished = all.filter((upload) => upload.outcomes);
  const outcomes = finished.flatMap(({ path, outcomes }) => outcomes.map((outcome) => ({ ...outcome, path })));
  const stored = showList("stored", outcomes, "url");
  const refused = showList("refused", outcomes, "refusal");
  const bytes = (of) => all.reduce((sum, upload) => sum + of(upload), 0);
  const status = progress.querySelector("p");
  progress.hidden = false;
  progress.querySelector("progress").max = bytes(({ file }) => file.size) || 1;
  progress.querySelector("progress").value = bytes((one) => (one.outcomes ? one.file.size : one.sentBytes));
  status.ariaBusy = String(finished.length < all.length);
  status.textContent =
    finished.length < all.length
      ? `Uploading: ${finished.length} of ${counted(all.length)}`
      : `Finished: ${counted(stored)} stored${refused ? `, ${refused} not stored` : ""}.`;
}

/** Show a row for each study or each reason, and return the number of files. */
function showList(kind, outcomes, key) {
  const groups = new Map();
  const listed = outcomes.filter((outcome) => outcome[key]);
  for (const outcome of listed) groups.get(outcome[key])?.push(outcome) ?? groups.set(outcome[key], [outcome]);
  const list = document.createElement("ul");
  for (const group of groups.values()) list.append(newRow(kind, group));
  morph(document.querySelector(`#${kind} ul`), list);
  document.getElementById(kind).hidden = !listed.length;
  return listed.length;
}

function newRow(kind, group) {
  const row = document.getElementById(`${kind}-row`).content.firstElementChild.cloneNode(true);
  const { refusal, url, patient, about } = group.at(-1);
  row.querySelector(".count").textContent = counted(group.length);
  if (refusal) {
    row.querySelector("strong").textContent = refusal;
    for (const { path, member } of group) {
      row.querySelector(".files").appendChild(document.createElement("li")).append(member ? `${path}/${member}` : path);
    }
  } else {
    Object.assign(row.querySelector("a"), { href: url, textContent: patient });
    row.querySelector(".quiet").textContent = about;
  }
  return row;
}

async function addEntry(entry) {
  const path = entry.fullPath.slice(1);
  try {
    if (entry.isFile) return add(await new Promise(entry.file.bind(entry)), path);
    const reader = entry.createReader();
    // A folder is listed a hundred entries at a time.
    for (let batch; (batch = await new Promise(reader.readEntries.bind(reader))).length; ) {
      for (const inner of batch) await addEntry(inner);
    }
  } catch {
    add({ name: entry.name, size: 0 }, path, [{ refusal: "The browser could not read the file." }]);
  }
}

document.addEventListener("dragover", (event) => {
  event.preventDefault();
  drop.classList.add("over");
});
document.addEventListener("dragleave", () => drop.classList.remove("over"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  drop.classList.remove("over");
  const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry());
  entries.filter(Boolean).forEach(addEntry);
});
drop.addEventListener("change", ({ target }) => {
  for (const file of target.files) add(file, file.webkitRelativePath || file.name);
  target.value = "";
});
addEventListener("beforeunload", (event) => senders && event.preventDefault());
drop.hidden = false;
