// The slice viewer. The node sends a slice of a scan and of a label map, and this draws one over the other.

// By the axis that a plane cuts: the axes of its rows and columns, and the patient's side at each edge.
const PLANES = [
  { name: "Axial", rows: 1, columns: 2, top: "A", bottom: "P", left: "R", right: "L" },
  { name: "Coronal", rows: 0, columns: 2, top: "S", bottom: "I", left: "R", right: "L" },
  { name: "Sagittal", rows: 0, columns: 1, top: "S", bottom: "I", left: "A", right: "P" },
];
const WHEEL_PX_PER_SLICE = 40;
const TOUCH_PX_PER_SLICE = 4;
const CLICK_PX = 5; // a pointer that moves further is dragging
const TIMEOUT_MS = 20000;

const byId = (id) => document.getElementById(id);
const { shape_zyx: shape, spacing_zyx_mm: spacing, layers } = JSON.parse(byId("slices").dataset.index);
const [picture, controls] = [byId("picture"), byId("controls").elements];
const canvas = picture.querySelector("canvas");
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

const point = shape.map((count) => Math.floor(count / 2)); // the voxel that all three planes go through
const centre = shape.map((count) => count / 2); // of the view, in voxels
let isPointMarked = false;
let shown = null; // the slice on screen, with its images
let isLoading = false;

// Loading

function wanted() {
  const axis = Number(controls.axis.value);
  return { axis, position: point[axis], scan: controls.scan.value, overlay: controls.overlay.value };
}

/** Load one slice at a time, and skip those that the user has scrolled past meanwhile. */
async function update() {
  const slice = wanted();
  Object.assign(controls.position, { max: shape[slice.axis] - 1, value: slice.position });
  controls.position.ariaValueText = `${slice.position + 1} of ${shape[slice.axis]}`;
  const key = JSON.stringify(slice);
  if (isLoading || key === shown?.key) return draw();
  isLoading = true;
  try {
    const [grey, labels] = await Promise.all([slice.scan, slice.overlay].map((layer) => layer && load(layer, slice)));
    shown = { ...slice, key, grey, colours: labels && coloured(labels, layers[slice.overlay].legend) };
    describe(shown);
  } catch (error) {
    shown = null; // or the last slice would pass for the one that the controls name
    byId("caption").textContent = `The slice could not be loaded. ${error.message}`;
  }
  isLoading = false;
  key === JSON.stringify(wanted()) ? draw() : update();
}

async function load(layer, { axis, position }) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(`${location.pathname}/${layer}/${axis}/${position}`, { signal });
  if (response.status === 401) location.reload(); // signed out
  if (!response.ok) throw new Error(await response.text());
  return createImageBitmap(await response.blob(), { colorSpaceConversion: "none" });
}

function coloured(labels, legend) {
  const rgba = new Uint8Array(4 * 256);
  for (const { values, colour } of legend) {
    const channels = colour.match(/\w\w/g).map((hex) => parseInt(hex, 16));
    for (const value of values) rgba.set([...channels, 255], 4 * value);
  }
  const pen = new OffscreenCanvas(labels.width, labels.height).getContext("2d", { willReadFrequently: true });
  pen.drawImage(labels, 0, 0);
  const image = pen.getImageData(0, 0, labels.width, labels.height);
  const [palette, pixels] = [new Uint32Array(rgba.buffer), new Uint32Array(image.data.buffer)];
  for (let at = 0; at < pixels.length; at++) pixels[at] = palette[image.data[4 * at]];
  pen.putImageData(image, 0, 0);
  return pen.canvas;
}

// Drawing

/** The words change together with the image, so that they never describe another slice. */
function describe({ axis, position, scan, overlay }) {
  for (const side of ["top", "bottom", "left", "right"]) byId(`marker-${side}`).textContent = PLANES[axis][side];
  byId("caption").textContent = `${PLANES[axis].name} ${position + 1} of ${shape[axis]}\n${layers[scan].title}`;
  const entries = (layers[overlay]?.legend ?? []).map(({ label, colour }) => {
    const entry = Object.assign(document.createElement("li"), { textContent: label });
    entry.style.setProperty("--colour", colour);
    return entry;
  });
  byId("legend").replaceChildren(...entries);
}

/** Return a voxel's size and the image's corner, in CSS pixels. A millimetre is as long down as across. */
function placement() {
  const { rows, columns } = PLANES[shown.axis];
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  const fit = Math.min(width / (shape[columns] * spacing[columns]), height / (shape[rows] * spacing[rows]));
  const along = (axis, length) => {
    const size = fit * controls.zoom.valueAsNumber * spacing[axis];
    const margin = Math.min(length / size, shape[axis]) / 2; // keeps the image in view
    centre[axis] = clamp(centre[axis], margin, shape[axis] - margin);
    return { axis, size, start: length / 2 - centre[axis] * size };
  };
  return [along(columns, width), along(rows, height)];
}

function draw() {
  [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
  if (!shown || !canvas.width) return;
  const [x, y] = placement();
  const box = [x.start, y.start, x.size * shape[x.axis], y.size * shape[y.axis]];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.drawImage(shown.grey, ...box);
  // Labels are never interpolated, since that would invent classes.
  Object.assign(pen, { imageSmoothingEnabled: false, globalAlpha: controls.opacity.valueAsNumber / 100 });
  if (shown.colours) pen.drawImage(shown.colours, ...box);
  if (!isPointMarked) return;
  Object.assign(pen, { globalAlpha: 1, strokeStyle: "#00e0ff", lineWidth: 1.5 });
  pen.arc(...[x, y].map(({ axis, size, start }) => start + (point[axis] + 0.5) * size), 9, 0, 2 * Math.PI);
  pen.stroke();
}

// What the user can do

function scroll(slices) {
  const { axis } = wanted();
  point[axis] = clamp(point[axis] + slices, 0, shape[axis] - 1);
}

function zoom(factor) {
  controls.zoom.value = controls.zoom.valueAsNumber * factor;
}

function move(...pixels) {
  if (shown) placement().forEach(({ axis, size }, at) => (centre[axis] -= pixels[at] / size));
}

function mark(...pixels) {
  if (!shown) return;
  placement().forEach(({ axis, size, start }, at) => {
    point[axis] = clamp(Math.floor((pixels[at] - start) / size), 0, shape[axis] - 1);
  });
  isPointMarked = true;
}

function choosePlane(axis) {
  controls.axis.value = axis;
  point.forEach((voxel, each) => (centre[each] = voxel + 0.5));
}

function chooseNext(name) {
  const choices = [...byId("controls").querySelectorAll(`[name=${name}]`)];
  choices[(choices.findIndex((choice) => choice.checked) + 1) % choices.length].checked = true;
}

const KEYS = {
  ArrowUp: (event) => (event.shiftKey ? move(0, 40) : scroll(-1)),
  ArrowDown: (event) => (event.shiftKey ? move(0, -40) : scroll(1)),
  ArrowLeft: (event) => (event.shiftKey ? move(40, 0) : scroll(-1)),
  ArrowRight: (event) => (event.shiftKey ? move(-40, 0) : scroll(1)),
  PageUp: () => scroll(-10),
  PageDown: () => scroll(10),
  Home: () => scroll(-Infinity),
  End: () => scroll(Infinity),
  "+": () => zoom(1.25),
  "=": () => zoom(1.25),
  "-": () => zoom(0.8),
  a: () => choosePlane(0),
  c: () => choosePlane(1),
  s: () => choosePlane(2),
  e: () => chooseNext("scan"),
  o: () => chooseNext("overlay"),
};

picture.addEventListener("keydown", (event) => {
  const act = KEYS[event.key] ?? KEYS[event.key.toLowerCase()];
  if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  act(event);
  update();
});

let sparePixels = 0; // that have not yet added up to a slice

function scrollByPixels(pixels, perSlice) {
  const slices = Math.trunc((sparePixels + pixels) / perSlice);
  sparePixels += pixels - slices * perSlice;
  scroll(slices);
}

picture.addEventListener("wheel", (event) => {
  event.preventDefault();
  // A notch of a mouse's wheel is one slice. A touchpad sends many small steps.
  const pixels = clamp(event.deltaY * (event.deltaMode ? WHEEL_PX_PER_SLICE : 1), -WHEEL_PX_PER_SLICE, WHEEL_PX_PER_SLICE);
  event.ctrlKey ? zoom(pixels < 0 ? 1.1 : 1 / 1.1) : scrollByPixels(pixels, WHEEL_PX_PER_SLICE);
  update();
});

const pointers = new Map(); // the latest event of each that is down
let draggedPixels = 0;

picture.addEventListener("pointerdown", (event) => {
  if (event.button) return;
  picture.setPointerCapture(event.pointerId);
  draggedPixels = pointers.size ? Infinity : 0;
  pointers.set(event.pointerId, event);
});

picture.addEventListener("pointermove", (event) => {
  const before = pointers.get(event.pointerId);
  if (!before) return;
  const [dx, dy] = [event.x - before.x, event.y - before.y];
  const other = [...pointers.values()].find((each) => each !== before);
  pointers.set(event.pointerId, event);
  draggedPixels += Math.hypot(dx, dy);
  if (other) {
    const apart = (one) => Math.hypot(one.x - other.x, one.y - other.y) || 1;
    zoom(apart(event) / apart(before));
    move(dx / 2, dy / 2);
  } else if (draggedPixels > CLICK_PX) {
    event.pointerType === "touch" ? scrollByPixels(dy, TOUCH_PX_PER_SLICE) : move(dx, dy);
  }
  update();
});

picture.addEventListener("pointercancel", (event) => pointers.delete(event.pointerId));
picture.addEventListener("pointerup", (event) => {
  if (pointers.delete(event.pointerId) && draggedPixels <= CLICK_PX) mark(event.offsetX, event.offsetY);
  update();
});

byId("controls").addEventListener("submit", (event) => event.preventDefault());
byId("controls").addEventListener("input", ({ target }) => {
  if (target.name === "position") point[wanted().axis] = target.valueAsNumber;
  if (target.name === "axis") choosePlane(target.value);
  update();
});

byId("slices").hidden = false;
new ResizeObserver(update).observe(picture);
picture.focus({ preventScroll: true });
