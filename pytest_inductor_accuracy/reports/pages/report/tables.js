// The grid and the list. A view gives its element, and its `rows` of places for the keyboard.
// A place is { element, cells, column }: something that can be chosen, and the cells that it stands for.

const AXES = 5;
const GRID_KEY = "A percentage is the share of its limit that a pass uses. ↑ its error grew, ? its resolution is poor. Arrow keys move between cells.";

function sectionHeading(selection, index, columns) {
  if (selection.sections.length < 2 && !selection.isLoose) return null;
  const title = `${index || selection.isLoose ? "Looser" : "Best"} matches: ${plural(selection.sections[index].length, "cell")}`;
  return html("tr", {}, html("th", { class: "heading", colspan: columns }, html("span", {}, title)));
}

/** Whether these cells would leave most of their grid blank. */
function isSparse(chosen) {
  const distinct = (nameOf) => new Set(chosen.map(nameOf)).size;
  return 2 * chosen.length < distinct((cell) => `${cell.suite}::${cell.model}`) * distinct((cell) => cell.config);
}

function gridView(selection) {
  const used = selection.sections.map((section) => new Set(section.map((cell) => cell.config)));
  const configs = [...new Set(used.flatMap((own) => data.configs.filter((config) => own.has(config))))];
  const rows = [];
  const row = (members) => {
    const [{ suite, model }] = members;
    const byConfig = new Map(members.map((cell) => [cell.config, cell]));
    const places = [];
    const boxes = configs.map((config, column) => {
      const cell = byConfig.get(config);
      if (!cell) return html("td");
      const element = html("td", { class: cell.look, title: `${model}, ${config}: ${verdictOf(cell)}` }, signOf(cell));
      places.push({ element, cells: [cell], column });
      return element;
    });
    rows.push(places);
    return html("tr", {}, html("th", { class: "name", scope: "row", title: `${suite}::${model}` }, model, hasSuites && html("span", { class: "quiet" }, ` ${suite}`)), boxes);
  };
  const body = selection.sections.map((section, index) => [
    sectionHeading(selection, index, configs.length + 1),
    [...groupBy(section, (cell) => `${cell.suite}::${cell.model}`).values()].map(row),
  ]);
  const table = html("table", { id: "grid", role: "grid", "aria-label": "Models by configurations" }, gridHead(configs), html("tbody", {}, body));
  return { element: [html("div", { class: "scroller" }, table), html("p", { class: "quiet" }, GRID_KEY)], rows };
}

/** A row for each axis that differs between the columns, and one for the variants. The corner has the rest. */
function gridHead(configs) {
  const parts = configs.map((config) => config.split("-")).map((tokens) => [...tokens.slice(0, AXES), tokens.slice(AXES).join("\n")]);
  const levels = [...parts[0].keys()];
  const differing = levels.filter((level) => parts.some((own) => own[level] !== parts[0][level]));
  const headed = differing.length ? differing : [0];
  const common = levels.filter((level) => !headed.includes(level)).map((level) => parts[0][level]);
  const corner = html("th", { class: "name quiet", rowspan: headed.length, style: "white-space: normal" }, common.join(" "));
  return html("thead", {}, headed.map((level, depth) => {
    const spans = [];
    for (const own of parts) {
      const path = own.slice(0, level + 1).join();
      if (spans.at(-1)?.path === path) spans.at(-1).width += 1;
      else spans.push({ path, text: own[level], width: 1 });
    }
    return html("tr", {}, !depth && corner, spans.map(({ text, width }) => html("th", { scope: "col", colspan: width > 1 ? width : null }, width > 1 ? html("span", {}, text) : text)));
  }));
}

function listView(selection) {
  const { filter } = selection;
  const amount = filter?.amounts
    ? { order: "amount", title: filter.label, text: (cell) => cell.ranked[filter.key].amount }
    : { order: "margin", title: "worst tensor", text: shareOfLimit };
  const columns = [
    { order: "model", title: "model", width: "22%", text: (cell) => cell.model },
    { order: "config", title: "configuration", width: "34%", text: (cell) => cell.config },
    { ...amount, width: "auto" },
    { order: "worst", title: "result", width: "76px", text: (cell) => html("span", { class: `badge ${cell.look}` }, signOf(cell)) },
    { order: "error", title: "error", width: "72px", wide: true, text: (cell) => cell.error !== null && figure(cell.error) },
  ];
  const heading = ({ order, title, width, wide }) => {
    const isSorted = order === selection.order;
    // Names start from the lowest, and figures from the highest.
    const ascends = ["model", "config"].includes(order) === selection.direction > 0;
    const onclick = () => {
      address.change({ sort: isSorted && selection.direction > 0 ? `-${order}` : order });
      byId(`sort-${order}`).focus();
    };
    const attributes = { scope: "col", class: wide ? "wide" : null, style: `width: ${width}`, "aria-sort": isSorted ? (ascends ? "ascending" : "descending") : null };
    return html("th", attributes, html("button", { type: "button", id: `sort-${order}`, onclick }, title));
  };
  const rows = [];
  const row = (cell) => {
    const element = html("tr", { title: `${cell.id}: ${verdictOf(cell)}` }, columns.map(({ text, wide }) => html("td", { class: wide ? "wide" : null }, text(cell))));
    rows.push([{ element, cells: [cell], column: 0 }]);
    return element;
  };
  const body = selection.sections.map((section, index) => [sectionHeading(selection, index, columns.length), section.map(row)]);
  const table = html("table", { id: "list", role: "grid", "aria-label": "Cells" }, html("thead", {}, html("tr", {}, columns.map(heading))), html("tbody", {}, body));
  return { element: html("div", { class: "scroller" }, table), rows };
}
