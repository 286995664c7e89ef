// Draws what the address says, and turns clicks and keys into changes of the address.

const VIEWS = new Map([["grid", gridView], ["list", listView], ["plot", plotView]]);

// What is on the screen. The view is drawn again only if `key` changes, and not for another choice.
const shown = { key: null, kind: null, selection: null, rows: [], places: [], stop: null, panelKey: null };

function draw() {
  const { view } = address;
  const key = JSON.stringify(["view", "show", "suite", "q", "sort"].map((name) => view[name] ?? ""));
  const isFresh = key !== shown.key;
  if (isFresh) {
    const selection = select(view);
    Object.assign(shown, { key, kind: VIEWS.has(view.view) ? view.view : usualView(selection) });
    drawView(shown.kind, selection);
  }
  drawControls(shown.kind);
  const asked = cellsById.get(view.cell);
  drawNotice(missingFrom(view, asked));
  // A link to a cell shows that cell or none, and never another.
  const cell = view.cell ? asked : shown.selection.all[0];
  byId("layout").classList.toggle("has-choice", Boolean(cell) && cell === asked && !view.closed);
  // On a small screen, the cells that were picked may lie below the causes and out of sight.
  const isOutOfSight = byId("view").getBoundingClientRect().top > innerHeight - 120;
  if (isFresh && (view.show || view.q || view.cell) && isOutOfSight) byId("cells").scrollIntoView();
  drawChoice(cell, cell === asked);
}

function usualView({ filter, all }) {
  return filter && (filter.amounts || isSparse(all)) ? "list" : "grid";
}

function missingFrom(view, asked) {
  return [
    view.show && !filters.has(view.show) && "the cause or the filter that the link names",
    view.suite && !suites.includes(view.suite) && `the suite ${view.suite}`,
    view.cell && !asked && `the cell ${view.cell}`,
    asked && !shown.selection.all.includes(asked) && "the chosen cell among those that the link selects",
  ].filter(Boolean);
}

function drawView(kind, selection) {
  const { element, rows } = selection.all.length ? VIEWS.get(kind)(selection) : { element: html("p", {}, "No cell matches."), rows: [] };
  rows.forEach((places, row) => places.forEach((place) => (place.row = row)));
  Object.assign(shown, { selection, rows, places: rows.flat(), stop: null, panelKey: null });
  shown.places.forEach((place, index) => fill(place.element, { "data-place": index, tabindex: -1 }, []));
  replaceContent("view", element);
}

function drawControls(kind) {
  const { view } = address;
  const { filter, order, direction, sections, all } = shown.selection;
  if (byId("search").value !== (view.q ?? "")) byId("search").value = view.q ?? "";
  byId("show").value = filter?.key ?? "";
  byId("suite").value = suites.includes(view.suite) ? view.suite : "";
  byId("order").value = (direction > 0 ? { worst: "", amount: "", model: "model" }[order] : null) ?? "other";
  const best = sections.length > 1 ? `, the best ${count(sections[0].length)} first` : "";
  byId("shown").textContent = `${count(all.length)} of ${plural(cells.length, "cell")}${best}`;
  byId("clear").hidden = !(filter || view.suite || view.q);
  byId("legend").hidden = kind === "plot";
  for (const button of byId("views").children) button.setAttribute("aria-pressed", button.textContent === kind);
  for (const link of document.querySelectorAll("[data-show]")) link.setAttribute("aria-current", link.dataset.show === filter?.key);
}

function drawChoice(cell, isAsked) {
  const place = shown.places.find((each) => each.cells.includes(cell));
  const hasMoved = place && place !== shown.stop;
  if (shown.stop) fill(shown.stop.element, { tabindex: -1, "aria-selected": false }, []);
  shown.stop = place ?? shown.places[0];
  if (shown.stop) fill(shown.stop.element, { tabindex: 0, "aria-selected": Boolean(place) }, []);
  const hasFocus = document.activeElement.matches("[data-place]");
  if (hasMoved && hasFocus) place.element.focus({ preventScroll: true });
  if (hasMoved && (isAsked || hasFocus)) place.element.scrollIntoView({ block: "nearest", inline: "nearest" });
  if (shown.panelKey !== (cell?.id ?? "")) drawPanel(cell, place?.cells ?? []);
  shown.panelKey = cell?.id ?? "";
}

function placeOf(event) {
  return shown.places[event.target.closest("[data-place]")?.dataset.place];
}

function choose(place, step) {
  address.change({ cell: place.cells[0].id, closed: "" }, step);
  place.element.focus({ preventScroll: true });
  place.element.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function closePanel() {
  address.change({ closed: "panel" });
}

function goToCells() {
  if (shown.stop) choose(shown.stop, "push");
}

function switchTo(view) {
  address.change({ view });
  byId("plot-frame")?.scrollIntoView({ block: "nearest" });
}

drawOverview();
replaceContent("views", [...VIEWS.keys()].map((view) => html("button", { type: "button", onclick: () => switchTo(view) }, view)));
address.start(() => keepingFocus(draw, () => shown.stop?.element));
address.searchWith(byId("search"), { cell: "" });

byId("show").onchange = (event) => address.change({ show: event.target.value, view: address.view.view === "plot" ? "plot" : "", sort: "", cell: "" });
byId("suite").onchange = (event) => address.change({ suite: event.target.value, cell: "" });
byId("order").onchange = (event) => address.change({ sort: event.target.value });
byId("skip").onclick = goToCells;
byId("layout").addEventListener("click", (event) => {
  const link = event.target.closest("a[data-show]");
  if (link && address.follow(event, link)) shown.stop?.element.focus();
});
byId("search").onkeydown = (event) => {
  if (event.key === "Enter") goToCells();
};
byId("view").onclick = (event) => {
  if (placeOf(event)) choose(placeOf(event), "push");
};
byId("view").onkeydown = (event) => {
  const next = placeOf(event) && placeAfterKey(event, shown.rows, placeOf(event));
  if (!next) return;
  event.preventDefault();
  // Browsers limit how often the address may change, so a held key changes it when it comes up.
  choose(next, event.repeat ? "later" : address.view.cell ? "replace" : "push");
};
byId("view").onkeyup = (event) => placeOf(event) && address.change({}, "replace");
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && byId("close")?.getClientRects().length) closePanel();
});
