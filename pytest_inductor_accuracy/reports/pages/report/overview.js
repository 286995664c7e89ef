// What does not change with the view: the run, its counts, its causes and its environment.

const CHIPS = ["new-failures", "old-failures", "failed", "environment", "lost", "fixed", "missing", "new", "grew", "fell", "close", "poor", "thin", "xfailed", "skipped"];
const GROUP_TITLES = {
  outcome: "Outcome", baseline: "Against the baseline", passes: "Passes", cause: "Causes",
  environment: "Faults of the environment", expected: "Causes of expected failures", status: "Status",
};

function filterLink(filter, attributes, ...children) {
  return html("a", { href: address.linkTo({ show: filter.key }), "data-show": filter.key, ...attributes }, children);
}

function drawOverview() {
  document.title = `Accuracy of torch.compile, ${data.run}`;
  replaceContent("run", html("b", {}, `Run of ${data.run}. `), `${data.headline}.`);
  replaceContent("baseline", hasBaseline ? `Against the baseline of ${data.baseline}. ${data.news}` : "No baseline was given, so new failures cannot be told from old.");
  const more = data.alarms.length - 3;
  replaceContent("alarms", data.alarms.length > 0 && html("p", { class: "alarm" }, data.alarms.slice(0, 3).join("; "), more > 0 && `; and ${more} more`));
  replaceContent("counts", CHIPS.map((key) => filters.get(key)).filter(Boolean).map(chip));
  drawCauses(false);
  drawCaveats();
  drawMenus();
  drawEnvironments();
}

function chip(filter) {
  const look = { "new-failures": "new", failed: hasBaseline ? "" : "new" }[filter.key] ?? "";
  return filterLink(filter, { class: `chip ${look}` }, html("b", {}, count(filter.cells.length)), ` ${filter.label}`);
}

function drawCaveats() {
  const list = (title, items) => html("details", {}, html("summary", {}, `${title}: ${count(items.length)}`), html("ul", {}, items.map((item) => html("li", {}, item))));
  const expected = inGroup("expected").map((cause) => [filterLink(cause, {}, cause.label), ` (${plural(cause.cells.length, "cell")})`]);
  replaceContent("caveats",
    expected.length > 0 && list("causes of expected failures", expected),
    Object.entries(data.caveats).map(([title, lines]) => list(title, lines)),
    data.kernelCheck && html("span", { class: "quiet" }, data.kernelCheck));
}

function drawMenus() {
  const option = (filter) => html("option", { value: filter.key }, `${filter.label.slice(0, 100)} (${count(filter.cells.length)})`);
  const groups = [...groupBy(data.filters, (filter) => filter.group)];
  replaceContent("show", html("option", { value: "" }, "all cells"), groups.map(([group, members]) => html("optgroup", { label: GROUP_TITLES[group] }, members.map(option))));
  replaceContent("suite", html("option", { value: "" }, "all suites"), suites.map((suite) => html("option", { value: suite }, suite)));
  byId("suite").hidden = !hasSuites;
  const used = new Set(cells.map((cell) => cell.look));
  replaceContent("legend", [...LOOKS].filter(([look]) => used.has(look)).map(([look, words]) => html("span", { class: look }, words)));
}

function drawEnvironments() {
  const compared = data.environments.some(([, , before]) => before !== null);
  const row = ([name, now, before]) => html("tr", {},
    html("td", { class: "quiet" }, name), html("td", {}, now),
    compared && html("td", {}, now === before ? html("span", { class: "quiet" }, "the same") : html("b", {}, before)));
  replaceContent("environments", compared && html("tr", {}, ["", "this run", "baseline"].map((title) => html("th", {}, title))), data.environments.map(row));
}
