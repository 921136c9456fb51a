// Sends dropped or chosen files to the node, a few at a time, and lists the outcome of each.

const AT_ONCE = 3;
const SIGNED_OUT = "You were signed out. Sign in, and upload these again.";

const drop = document.getElementById("drop");
const progress = document.getElementById("progress");
const waiting = [];
const listEntries = new Map();
const tally = { files: 0, stored: 0, refused: 0, bytes: 0, sentBytes: 0 };
let senders = 0;

const counted = (count) => `${count.toLocaleString("en")} ${count === 1 ? "file" : "files"}`;

function add(file, path) {
  waiting.push({ file, path });
  tally.files += 1;
  tally.bytes += file.size;
  if (senders < AT_ONCE) sendAll();
  showProgress();
}

async function sendAll() {
  senders += 1;
  while (waiting.length) {
    const { file, path } = waiting.shift();
    let countedBytes = 0;
    const advance = (bytes) => {
      tally.sentBytes += bytes - countedBytes;
      countedBytes = bytes;
      showProgress();
    };
    const refusal = reasonToSkip(file);
    listFile(path, refusal ? { refusal } : await send(file, advance));
    advance(file.size);
  }
  senders -= 1;
}

function reasonToSkip(file) {
  if (file.size > drop.dataset.largestBytes) return "The file is larger than limits.object_mb.";
  if (/^DICOMDIR$/i.test(file.name)) return "A DICOMDIR is only the index of a disc, and is not needed.";
  if (/\.(zip|7z|rar|tar|tgz)$/i.test(file.name)) return "The file is an archive. Unpack it, and drop its folder.";
  return null;
}

function send(file, advance) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest(); // fetch does not report upload progress
    request.open("POST", "/upload");
    request.setRequestHeader("Accept", "application/json, text/html");
    request.responseType = "json";
    request.upload.onprogress = (event) => advance(event.loaded);
    request.onloadend = () => resolve(request.response ?? { refusal: whyUnanswered(request) });
    request.send(file);
  });
}

function whyUnanswered(request) {
  if (request.responseURL.includes("/sign-in")) return SIGNED_OUT;
  if (request.status) return `The node or its proxy answered with HTTP ${request.status}.`;
  return "The node did not answer, or the file could not be read. Upload these again.";
}

function listFile(path, answer) {
  const kind = answer.refusal ? "refused" : "stored";
  const key = answer.refusal ?? answer.url;
  if (!listEntries.has(key)) listEntries.set(key, { row: newRow(kind, answer), count: 0 });
  const entry = listEntries.get(key);
  entry.row.querySelector(".count").textContent = counted((entry.count += 1));
  entry.row.querySelector(".files")?.append(Object.assign(document.createElement("li"), { textContent: path }));
  tally[kind] += 1;
}

function newRow(kind, answer) {
  const row = document.getElementById(`${kind}-row`).content.firstElementChild.cloneNode(true);
  if (answer.refusal) {
    row.querySelector("strong").textContent = answer.refusal;
  } else {
    Object.assign(row.querySelector("a"), { href: answer.url, textContent: answer.patient });
    row.querySelector(".quiet").textContent = answer.about;
  }
  const section = document.getElementById(kind);
  section.hidden = false;
  return section.querySelector("ul").appendChild(row);
}

function showProgress() {
  const done = tally.stored + tally.refused;
  const status = progress.querySelector("p");
  progress.hidden = false;
  Object.assign(progress.querySelector("progress"), { max: tally.bytes || 1, value: tally.sentBytes });
  status.ariaBusy = String(done < tally.files);
  status.textContent =
    done < tally.files
      ? `Uploading: ${done} of ${counted(tally.files)}`
      : `Finished: ${counted(tally.stored)} stored${tally.refused ? `, ${tally.refused} not stored` : ""}.`;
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
    tally.files += 1;
    listFile(path, { refusal: "The browser could not read the file." });
    showProgress();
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
