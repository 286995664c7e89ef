// The run's cells: how each looks, and which of them a view holds in what order.

const cells = data.cells;
const cellsById = new Map(cells.map((cell) => [cell.id, cell]));
const filters = new Map(data.filters.map((filter) => [filter.key, filter]));
const hasBaseline = data.baseline !== null;
const suites = [...new Set(cells.map((cell) => cell.suite))];
const hasSuites = suites.length > 1;

for (const cell of cells) {
  for (const name of ["margin", "error", "noise"]) cell[name] = cell[name] == null ? null : Number(cell[name]);
  // For each ranking that has the cell, its place and its amount.
  cell.ranked = {};
}
for (const filter of filters.values()) {
  filter.cells = filter.cells.map((index) => cells[index]);
  filter.cells.forEach((cell, place) => {
    if (filter.amounts) cell.ranked[filter.key] = { place, amount: filter.amounts[place] };
    if (filter.models) cell.cause = filter;
  });
}

const isNew = (cell) => cell.age === "new";

/** Each look's class, and its words, from the worst to the mildest. */
const LOOKS = new Map([
  ["new", hasBaseline ? "new failure" : "unexpected"],
  ["old", "old failure"],
  ["environment", "environment"],
  ["lost", "lost"],
  ["missing", "missing"],
  ["fixed", "fixed"],
  ["xfailed", "expected"],
  ["close", "close"],
  ["near", "over half"],
  ["far", "passes"],
  ["skipped", "skipped"],
]);
const SIGNS = {
  fail_accuracy: "wrong", fail_to_run: "error", crash: "crash", timeout: "time", OOM: "OOM",
  not_compiled: "none", unchecked: "blind", model_fail_to_load: "load", pass: "row",
};

function lookOf(cell) {
  if (cell.change === "fixed") return "fixed";
  if (cell.kind === "failed") return isNew(cell) ? "new" : "old";
  if (cell.kind !== "passed") return cell.kind;
  return cell.ranked.close ? "close" : cell.margin > 0.5 ? "near" : "far";
}

function signOf(cell) {
  const sign = SIGNS[cell.status] ?? "eager";
  const share = cell.margin === null ? "✓" : `${Math.min(99, Math.round(cell.margin * 100))}%`;
  const own = { new: `✕${sign}`, old: sign, xfailed: `(${sign})`, environment: "env", lost: "lost", missing: "gone", skipped: "–", fixed: "fixed" };
  return own[cell.look] ?? share + (cell.ranked.grew ? "↑" : "") + (cell.ranked.poor ? "?" : "");
}

function shareOfLimit(cell) {
  if (cell.margin === null) return "";
  return cell.margin > 1 ? `${figure(cell.margin)} times its limit` : `${(cell.margin * 100).toFixed(1)}% of its limit`;
}

function verdictOf(cell) {
  const more = cell.kind === "failed" || ["xfailed", "fixed"].includes(cell.look);
  return cell.status + (more ? `, ${cell.status === "pass" && cell.look === "new" ? "against its row" : LOOKS.get(cell.look)}` : "");
}

const SEVERITIES = [...LOOKS.keys()];
for (const cell of cells) {
  cell.look = lookOf(cell);
  cell.severity = SEVERITIES.indexOf(cell.look);
}

const collator = new Intl.Collator("en", { numeric: true });
const largestFirst = (a, b) => (a === b ? 0 : (b ?? -1) - (a ?? -1));
/** A minus before one of these names reverses it. Ties stay in the order of the ids. */
const ORDERS = new Map([
  ["worst", (a, b) => a.severity - b.severity || largestFirst(a.margin, b.margin)],
  ["model", (a, b) => collator.compare(a.model, b.model)],
  ["config", (a, b) => collator.compare(a.config, b.config)],
  ["margin", (a, b) => largestFirst(a.margin, b.margin)],
  ["error", (a, b) => largestFirst(a.error, b.error)],
]);

/** The cells that a view holds. `sections` has those that match the search exactly, then the others. */
function select(view) {
  const filter = filters.get(view.show);
  const orders = new Map(ORDERS);
  if (filter?.amounts) orders.set("amount", (a, b) => a.ranked[filter.key].place - b.ranked[filter.key].place);
  const asked = view.sort?.replace(/^-/, "");
  const order = orders.has(asked) ? asked : filter?.amounts ? "amount" : "worst";
  const direction = order === asked && view.sort !== asked ? -1 : 1;
  const inSuite = (filter?.cells ?? cells).filter((cell) => !suites.includes(view.suite) || cell.suite === view.suite);
  const compare = orders.get(order);
  const byMatch = search(inSuite, view.q ?? "");
  const sections = byMatch.filter((section) => section.length).map((section) => section.sort((a, b) => direction * compare(a, b)));
  const isLoose = byMatch.at(-1).length > 0 && sections.length === 1;
  return { filter, order, direction, sections, isLoose, all: sections.flat() };
}
