"use strict";
// Times are milliseconds. Each list is sorted by its items' first field, which is a time.
const run = JSON.parse(document.getElementById("data").textContent);
const canvas = document.querySelector("canvas");
const details = document.getElementById("details");
const pen = canvas.getContext("2d");

const GROUPED = run.groupSize > 1, INDENT = GROUPED ? 72 : 0, GROUP_GAP = GROUPED ? 8 : 0;
const LEFT = 88 + (GROUPED ? 48 : 0), RIGHT = 12, LANE = 22, GAP = 4, AXIS = 24, NEAR = 4;
const ROW = run.rows.length > 24 ? 14 : 30;
const FAULTS = 0, ROUNDS = LANE, LOG = 2 * LANE, TASKS = 3 * LANE + GAP;
const groupOf = (task) => Math.floor(task / run.groupSize);
// Each group that has a row, with the tops of its first row and of its last.
const rowTop = new Map(), groups = new Map();
for (const { task } of run.rows) {
  const group = groupOf(task), before = groups.size - groups.has(group);
  const top = TASKS + rowTop.size * ROW + before * GROUP_GAP;
  rowTop.set(task, top);
  groups.set(group, [groups.get(group)?.[0] ?? top, top]);
}
const BOTTOM = TASKS + run.rows.length * ROW + Math.max(groups.size - 1, 0) * GROUP_GAP;
let from = 0, to = run.end, width = 1, dragged = null, colours = {};

const xOf = (time) => LEFT + ((time - from) / (to - from)) * width;
const timeAt = (x) => from + ((x - LEFT) / width) * (to - from);
const seconds = (ms) => (ms < 1000 ? `${ms.toFixed(1)} ms` : `${(ms / 1000).toFixed(2)} s`);

// The index of the last item that starts at or before the time, or -1.
function lastAt(items, time) {
  let low = 0, high = items.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (items[middle][0] <= time) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

const visible = (items) => items.slice(Math.max(lastAt(items, from), 0), lastAt(items, to) + 1);

function box(colour, x, y, across, down) {
  pen.fillStyle = colours[colour];
  pen.fillRect(x, y, across, down);
}

// Writes the text unless it would run into the one before, and returns where the next may start.
function label(text, x, y, free, colour = "text") {
  if (x < free) return free;
  pen.fillStyle = colours[colour];
  pen.fillText(text, x, y);
  return x + pen.measureText(text).width + 14;
}

// Spans narrower than a pixel share its column, each state as high as its part of the time.
function drawRow(row) {
  const scale = devicePixelRatio, columns = Math.ceil(width * scale), top = rowTop.get(row.task);
  const shares = run.states.map(() => new Float32Array(columns));
  for (const [start, end, state] of visible(row.spans)) {
    const left = Math.max((xOf(start) - LEFT) * scale, 0);
    const right = Math.min((xOf(end) - LEFT) * scale, columns);
    for (let column = Math.floor(left); column < right; column++) {
      shares[state][column] += Math.min(right, column + 1) - Math.max(left, column);
    }
  }
  for (let column = 0; column < columns; column++) {
    let y = top + ROW - GAP;
    run.states.forEach((name, state) => {
      const height = shares[state][column] * (ROW - GAP);
      y -= height;
      if (height > 0) box(name, LEFT + column / scale, y, 1 / scale, height);
    });
  }
}

function drawGroups() {
  for (const [group, [first, last]] of groups) {
    const height = last - first + ROW - GAP, x = INDENT - 12;
    label(`group ${group}`, 0, first + height / 2, 0);
    box("text", x, first, 1, height);
    for (const y of [first, first + height - 1]) box("text", x, y, 6, 1);
  }
}

function drawRounds() {
  let free = LEFT, last = -Infinity;
  for (const [time, , step, changed] of visible(run.rounds)) {
    const x = xOf(time);
    if (changed) box("text", x, ROUNDS + 13, 1.5, 9);
    else if (x - last >= 1) box("faint", x, ROUNDS + 17, 1, 5);
    if (x - last >= 1) last = x;
    if (x >= free) free = label(step, x, ROUNDS + 7, free) + 30;
  }
}

function drawFaults() {
  let free = LEFT;
  for (const [start, end, kind, tasks] of run.faults) {
    if (end < from || start > to) continue;
    const x = xOf(start), across = Math.max(xOf(end) - x, 2);
    box("fault", x, FAULTS + 15, across, 4);
    free = label(kind, x, FAULTS + 7, free, "fault");
    for (const top of tasks.map((task) => rowTop.get(task))) {
      box("fault", x - 1, top - 2, 2, ROW - GAP + 2);
      box("fault", x, top - 2, across, 4);
    }
    if (!tasks.length) box("fault", x - 1, FAULTS + 15, 2, BOTTOM - FAULTS - 15 - GAP);
  }
}

function drawAxis() {
  const rough = ((to - from) * 90) / width, power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((each) => each * power).find((each) => each >= rough);
  const decimals = Math.max(0, 3 - Math.floor(Math.log10(step)));
  for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
    box("faint", xOf(tick * step), BOTTOM, 1, 5);
    label(`${((tick * step) / 1000).toFixed(decimals)} s`, xOf(tick * step), BOTTOM + 14, 0);
  }
}

function draw() {
  const style = getComputedStyle(document.body);
  colours = { text: style.color, faint: "#888a" };
  for (const name of [...run.states, "fault"]) colours[name] = style.getPropertyValue(`--${name}`);
  canvas.style.height = `${BOTTOM + AXIS}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = (BOTTOM + AXIS) * devicePixelRatio;
  width = Math.max(canvas.clientWidth - LEFT - RIGHT, 1);
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  label("faults", 0, FAULTS + 11, 0);
  label("steps", 0, ROUNDS + 11, 0);
  label("coordinator", 0, LOG + 11, 0);
  for (const [task, top] of rowTop) label(`task ${task}`, INDENT, top + (ROW - GAP) / 2, 0);
  if (GROUPED) drawGroups();
  pen.rect(LEFT, 0, width + RIGHT, BOTTOM + AXIS);
  pen.clip();
  run.rows.forEach(drawRow);
  for (const [time] of visible(run.events)) box("faint", xOf(time) - 1, LOG + 7, 2, 9);
  drawRounds();
  drawFaults();
  drawAxis();
}

function describeRound(round) {
  const [, number, step, , members] = round;
  return `round ${number}, step ${step}: ${run.texts[members]}`;
}

function describe(x, y) {
  const time = timeAt(x), near = (NEAR * (to - from)) / width;
  const faults = run.faults.filter(([start, end]) => start - near <= time && time <= end + near);
  const said = (items, field) => items.map((each) => run.texts[each[field]]);
  if (x < LEFT || y >= BOTTOM) return [];
  if (y < ROUNDS) return said(faults, 4);
  if (y < LOG) {
    const round = run.rounds[lastAt(run.rounds, time)];
    return round ? [describeRound(round)] : [];
  }
  if (y < TASKS) {
    const lines = run.events.slice(lastAt(run.events, time - near) + 1, lastAt(run.events, time + near) + 1);
    return lines.slice(0, 12).map(([at, text]) => `${(at / 1000).toFixed(3)} s  ${run.texts[text]}`);
  }
  const row = run.rows.findLast((each) => rowTop.get(each.task) <= y);
  const span = row.spans[lastAt(row.spans, time)];
  if (!span || time > span[1]) return [];
  const [start, end, state, detail, incarnation, number] = span;
  const isOut = ["unsynced", "joining"].includes(run.states[state]);
  const round = !isOut && run.rounds.find((each) => each[1] === number);
  const who = `task ${row.task}${GROUPED ? ` of group ${groupOf(row.task)}` : ""}`;
  return [
    `${who}${incarnation ? `, incarnation ${incarnation}` : ""}: ${run.states[state]}`,
    run.texts[detail],
    `for ${seconds(end - start)}, from ${(start / 1000).toFixed(3)} s`,
    round && describeRound(round),
    ...said(faults.filter((fault) => fault[3].includes(row.task)), 4),
  ].filter(Boolean);
}

function show(start, length) {
  length = Math.min(Math.max(length, 1), run.end);
  from = Math.min(Math.max(start, 0), run.end - length);
  to = from + length;
  draw();
}

function zoom(factor, centre) {
  factor = Math.max(factor, 1 / (to - from));
  show(centre - (centre - from) * factor, (to - from) * factor);
}

canvas.addEventListener("pointermove", (event) => {
  if (dragged !== null) show(from + dragged - timeAt(event.offsetX), to - from);
  details.textContent = describe(event.offsetX, event.offsetY).join("\n");
  details.style.display = details.textContent ? "block" : "none";
  details.style.left = "0";
  const fit = (wanted, size, room) => `${Math.max(Math.min(wanted, room - size - 20), 0)}px`;
  details.style.left = fit(event.clientX + 14, details.offsetWidth, innerWidth);
  details.style.top = fit(event.clientY + 18, details.offsetHeight, innerHeight);
});
canvas.addEventListener("pointerleave", () => (details.style.display = "none"));
canvas.addEventListener("pointerdown", (event) => {
  dragged = timeAt(event.offsetX);
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("lostpointercapture", () => (dragged = null));
canvas.addEventListener("dblclick", () => show(0, run.end));
canvas.addEventListener("wheel", (event) => {
  if (event.offsetX < LEFT || !event.deltaY) return;
  event.preventDefault();
  zoom(event.deltaY > 0 ? 1.25 : 0.8, timeAt(event.offsetX));
});
canvas.addEventListener("keydown", (event) => {
  const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
  const shift = { ArrowLeft: -0.2, ArrowRight: 0.2 }[event.key];
  if (factor) zoom(factor, (from + to) / 2);
  if (shift) show(from + shift * (to - from), to - from);
});
document.querySelectorAll("tbody tr").forEach((line, index) => {
  line.addEventListener("click", () => {
    const [start, end] = run.faults[index];
    show(start - 1000, end - start + 6000);
    canvas.scrollIntoView({ block: "nearest" });
  });
});
document.querySelector(".legend").style.marginLeft = `${LEFT}px`;
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
