"use strict";
// Names and errors are users' text: they reach the page through textContent alone.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const changes = new Map(Object.entries(data.changes));
const cells = data.cells;
for (const cell of cells) {
  cell.words = `${cell.id} ${cell.status} ${cell.reason}`.toLowerCase();
  for (const name of ["margin", "error", "noise"]) if (cell[name] !== null) cell[name] = Number(cell[name]);
}
let visible = cells;
let chosen = null;

function make(tag, text = "", className = "") {
  const element = document.createElement(tag);
  element.textContent = text;
  if (className) element.className = className;
  return element;
}

const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function percent(share) {
  if (!Number.isFinite(share)) return "∞";
  return share < 10 ? `${Math.round(share * 100)}%` : `${Math.round(share)} times`;
}

// Filters

const filters = new Map();

function addFilter(key, label, test) {
  if (!cells.some(test)) return;
  filters.set(key, test);
  byId("show").add(new Option(label, key));
}

function filterLink(key, text) {
  if (!filters.has(key)) return make("span", `${text}\u2003`, "quiet");
  const link = make("button", text, "link");
  link.onclick = () => {
    byId("search").value = byId("suite").value = "";
    byId("show").value = key;
    refresh();
    choose(visible[0]);
  };
  return link;
}

function refresh() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const suite = byId("suite").value;
  const test = filters.get(byId("show").value) ?? (() => true);
  visible = cells.filter(
    (cell) => (!suite || cell.suite === suite) && test(cell) && words.every((word) => cell.words.includes(word)),
  );
  byId("shown").textContent = `${visible.length} of ${plural(cells.length, "cell")}`;
  drawGrid();
  drawPlot();
}

// Findings

function addList(title, tag, items) {
  if (!items.length) return;
  const list = make(tag);
  for (const parts of items) list.appendChild(make("li")).append(...parts);
  byId("findings").append(make("h2", title), list);
}

function drawFindings() {
  if (data.kernelCheck) byId("findings").append(make("p", data.kernelCheck, "quiet"));
  for (const [title, lines] of Object.entries(data.caveats)) {
    addList(title, "ul", lines.map((line) => [make("code", line)]));
  }
  const titles = { causes: "Causes", environment: "Faults of the environment", expected: "Expected failures" };
  for (const [kind, causes] of Object.entries(data.causes)) {
    addList(titles[kind], "ol", causes.map((cause, index) => {
      const key = `${kind}-${index}`;
      filters.set(key, (cell) => cell.cause === key);
      byId("show").add(new Option(`${titles[kind]}, ${index + 1}`, key));
      const more = cause.models.length > 12 ? ` and ${cause.models.length - 12} more` : "";
      const who = `${plural(cause.cells, "cell")} of ${cause.models.slice(0, 12).join(", ")}${more}`;
      return [filterLink(key, cause.title), make("p", who, "quiet")];
    }));
    if (causes.length) byId("findings").lastChild.id = kind;
  }
  if (!Object.keys(data.changeCounts).length) return;
  const line = make("p");
  for (const [group, count] of Object.entries(data.changeCounts)) {
    addFilter(group, `baseline: ${group}`, (cell) => changes.get(cell.id)?.[0] === group);
    line.append(filterLink(group, `${count} ${group}`));
  }
  byId("findings").append(make("h2", "Against the baseline"), line);
  const missing = [...changes].filter(([, [group]]) => group === "missing");
  addList("Missing since the baseline", "ul", missing.map(([id, [, how]]) => [make("code", id), ` ${how}`]));
}

function drawEnvironments() {
  const table = byId("environments");
  const compared = data.environments.some(([, , before]) => before !== null);
  if (compared) table.insertRow().append(make("th"), make("th", "target"), make("th", "baseline"), make("th"));
  for (const [name, now, before] of data.environments) {
    const row = table.insertRow();
    row.append(make("td", name, "quiet"), make("td", now));
    if (compared) row.append(make("td", before), make("th", now === before ? "" : "differs"));
  }
}

// The grid

const SIGNS = { fail_accuracy: "wrong", fail_to_run: "error", crash: "crash", timeout: "time", OOM: "memory", not_compiled: "no graph" };

function look(cell) {
  if (cell.status === "skipped") return ["–", "skipped"];
  if (cell.status === "infra_error") return ["⚠ env", "environment"];
  if (cell.status !== "pass") {
    const sign = SIGNS[cell.status] ?? "eager";
    return cell.outcome === "failed" ? [`✕ ${sign}`, "failed"] : [`(${sign})`, "xfailed"];
  }
  if (cell.outcome === "failed") return ["✕ row", "failed"];
  const text = `✓ ${cell.margin === null ? "" : percent(cell.margin)}${cell.poor ? " ?" : ""}`;
  return [text, cell.margin > data.closeMargin ? "close" : cell.margin > 0.5 ? "near" : "far"];
}

function drawLegend() {
  const entries = [
    ["✓ 9%", "far", "passes, with the share of its limit used"],
    ["✓ 60%", "near", "over half"],
    ["✓ 90%", "close", "close to the limit"],
    ["?", "far", "poor resolution"],
    ["✕", "failed", "unexpected"],
    ["( )", "xfailed", "expected failure"],
    ["⚠", "environment", "environment"],
    ["–", "skipped", "skipped"],
  ];
  for (const [sign, className, words] of entries) {
    byId("legend").appendChild(make("span")).append(make("b", sign, className), words);
  }
}

function drawGrid() {
  const configs = [...new Set(visible.map((cell) => cell.config))].sort();
  const tokens = configs.map((config) => config.split("-"));
  const common = configs.length > 1 ? tokens[0].filter((token) => tokens.every((own) => own.includes(token))) : [];
  const head = make("thead");
  head.insertRow().append(
    make("th", common.join("\n"), "quiet"),
    ...tokens.map((own) => make("th", own.filter((token) => !common.includes(token)).join("\n"))),
  );
  const rows = new Map();
  for (const cell of visible) {
    const key = `${cell.suite}::${cell.model}`;
    if (!rows.has(key)) rows.set(key, new Map());
    rows.get(key).set(cell.config, cell);
  }
  const body = make("tbody");
  let suite = null;
  for (const members of rows.values()) {
    const [first] = members.values();
    if (first.suite !== suite) body.appendChild(make("tr")).append(make("th", (suite = first.suite), "suite"));
    const row = body.appendChild(make("tr"));
    row.append(make("th", first.model), ...configs.map((config) => box(members.get(config))));
  }
  byId("grid").replaceChildren(head, body);
}

function box(cell) {
  if (!cell) return make("td");
  cell.box ??= Object.assign(make("td", ...look(cell)), { tabIndex: 0, title: cell.status, cell });
  return cell.box;
}

function choose(cell) {
  if (!cell) return;
  chosen?.box.classList.remove("chosen");
  chosen = cell;
  box(cell).classList.add("chosen");
  const facts = [
    ["share of its limit", cell.margin === null ? null : percent(cell.margin)],
    ["compiled error", cell.error?.toExponential(2)],
    ["eager error", cell.noise?.toExponential(2)],
    ["baseline", changes.get(cell.id)?.join(": ")],
    ...cell.facts,
  ];
  const list = make("dl");
  for (const [name, value] of facts) if (value) list.append(make("dt", name), make("dd", value));
  byId("detail").replaceChildren(
    make("h2", `${cell.model}: ${cell.status}`),
    make("code", cell.config),
    make("p", cell.reason),
    list,
    ...[cell.detail, cell.repro].filter(Boolean).map((text) => make("pre", text)),
  );
  drawPlot();
}

// The plot

const PLOT = { width: 420, height: 340, left: 52, right: 410, top: 10, bottom: 298, lowest: -9, highest: 1 };
let points = [];

function share(value) {
  return Math.min(1, Math.max(0, (Math.log10(value) - PLOT.lowest) / (PLOT.highest - PLOT.lowest)));
}
const plotX = (value) => PLOT.left + share(value) * (PLOT.right - PLOT.left);
const plotY = (value) => PLOT.bottom - share(value) * (PLOT.bottom - PLOT.top);

function stroke(pen, colour, width, ...segments) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: width });
  pen.beginPath();
  for (const [x1, y1, x2, y2] of segments) {
    pen.moveTo(x1, y1);
    pen.lineTo(x2, y2);
  }
  pen.stroke();
}

function drawAxes(pen) {
  Object.assign(pen, { font: "11px system-ui, sans-serif", fillStyle: "#555d68", textBaseline: "middle", textAlign: "center" });
  for (let power = PLOT.lowest + 1; power <= PLOT.highest; power += 2) {
    const [x, y, label] = [plotX(10 ** power), plotY(10 ** power), power ? `1e${power}` : "1"];
    stroke(pen, "#e4e6ea", 1, [x, PLOT.top, x, PLOT.bottom], [PLOT.left, y, PLOT.right, y]);
    pen.fillText(label, x, PLOT.bottom + 13);
    pen.fillText(label, PLOT.left - 18, y);
  }
  stroke(pen, "#8a919b", 1, [PLOT.left, PLOT.bottom, PLOT.right, PLOT.top]);
  pen.fillText("equal errors", plotX(1.2), plotY(0.08));
  pen.fillText("eager", (PLOT.left + PLOT.right) / 2, PLOT.height - 10);
  pen.save();
  pen.rotate(-Math.PI / 2);
  pen.fillText("compiled", -(PLOT.top + PLOT.bottom) / 2, 8);
  pen.restore();
}

function drawPlot() {
  const canvas = byId("plot");
  const scale = Math.max(2, devicePixelRatio);
  Object.assign(canvas, { width: PLOT.width * scale, height: PLOT.height * scale });
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  drawAxes(pen);
  points = visible
    .filter((cell) => cell.error !== null && cell.noise !== null)
    .map((cell) => ({ cell, x: plotX(cell.noise), y: plotY(cell.error), passes: cell.status === "pass" }))
    .sort((a, b) => b.passes - a.passes);
  pen.fillStyle = "rgba(33, 102, 172, 0.55)";
  for (const { x, y, passes } of points) {
    if (passes) {
      pen.beginPath();
      pen.arc(x, y, 3, 0, 2 * Math.PI);
      pen.fill();
    } else {
      stroke(pen, "#a63603", 2, [x - 4, y - 4, x + 4, y + 4], [x - 4, y + 4, x + 4, y - 4]);
    }
  }
  const marked = points.find((point) => point.cell === chosen);
  Object.assign(pen, { strokeStyle: "#000", lineWidth: 1.5 });
  if (marked) pen.strokeRect(marked.x - 7, marked.y - 7, 14, 14);
}

function chooseNearest(event) {
  const scale = PLOT.width / event.target.clientWidth;
  const distance = (point) => Math.hypot(point.x - event.offsetX * scale, point.y - event.offsetY * scale);
  choose(points.filter((point) => distance(point) < 12).sort((a, b) => distance(a) - distance(b))[0]?.cell);
}

// Start

byId("headline").textContent = data.headline;
for (const suite of new Set(cells.map((cell) => cell.suite))) byId("suite").add(new Option(suite, suite));
addFilter("unexpected", "unexpected", (cell) => cell.outcome === "failed");
addFilter("close", "close to the limit", (cell) => cell.status === "pass" && cell.margin > data.closeMargin);
addFilter("poor", "poor resolution", (cell) => cell.poor);
addFilter("thin", "low kernel coverage", (cell) => cell.thin);
for (const status of new Set(cells.map((cell) => cell.status))) addFilter(status, status, (cell) => cell.status === status);
drawFindings();
drawLegend();
drawEnvironments();
refresh();
choose(cells.find((cell) => cell.outcome === "failed"));

byId("filters").oninput = refresh;
byId("filters").onreset = () => setTimeout(refresh);
byId("filters").onsubmit = (event) => event.preventDefault();
byId("grid").onclick = (event) => choose(event.target.cell);
byId("grid").addEventListener("focusin", (event) => choose(event.target.cell));
byId("plot").onclick = chooseNearest;
