// Lists the entries that the address picks.

const ENTRIES_AT_ONCE = 40;
const CELLS_AT_FIRST = 4;
const CELLS_AT_ONCE = 200;

for (const cell of data.cells) {
  cell.text = cell.id.toLowerCase();
  const [suite, ...rest] = cell.text.split("::");
  cell.names = [suite, ...rest, ...rest.at(-1).split("-")];
}
for (const entry of data.entries) {
  entry.cells = entry.cells.map((index) => data.cells[index]);
  entry.words = [entry.title, ...entry.facts.map(([, value]) => value)].join(" ").toLowerCase();
}
const names = new Set(data.cells.flatMap((cell) => cell.names));

/** A function that gives an entry with only those of its cells that match. A name must match whole. */
function matcher(query) {
  const pasted = new Set(data.cells.filter((cell) => holdsId(query, cell.id)));
  const words = wordsOf(query);
  const has = (entry, cell, word) => (names.has(word) ? cell.names.includes(word) : cell.text.includes(word) || entry.words.includes(word));
  const fits = (entry, cell) => (pasted.size ? pasted.has(cell) : words.every((word) => has(entry, cell, word)));
  return (entry) => ({ ...entry, shown: entry.cells.filter((cell) => fits(entry, cell)) });
}

/** Draws the first items, and a button that adds more of them. */
function inParts(items, first, next, noun, draw) {
  const rest = items.slice(first);
  const button = html("button", { type: "button", onclick: more }, `Show more (${count(rest.length)} ${noun} left)`);
  function more() {
    const part = html("div", {}, inParts(rest, next, next, noun, draw));
    button.replaceWith(part);
    part.querySelector("a, [tabindex]").focus();
  }
  return [items.slice(0, first).map(draw), rest.length > 0 && button];
}

function cellRow(cell, entry) {
  const figures = html("p", { class: "quiet" }, `${plural(cell.flips, "flip")}, ${cell.trend}`);
  return html("div", { class: "cell" }, html("div", {}, html("code", {}, cell.id), figures), stripOf(cell, entry.first));
}

function card(entry) {
  const total = plural(entry.cells.length, "cell");
  return [
    entry.opensSection && html("h2", {}, entry.section),
    html("article", {},
      html("h3", {}, html("a", { href: address.linkTo({ entry: entry.key }) }, entry.title)),
      factList([...entry.facts, ["cells", entry.shown.length < entry.cells.length ? `${count(entry.shown.length)} of ${total} match` : count(entry.cells.length)]]),
      inParts(entry.shown, address.view.entry ? CELLS_AT_ONCE : CELLS_AT_FIRST, CELLS_AT_ONCE, "cells", (cell) => cellRow(cell, entry)),
      entry.commands.map(([words, command]) => [html("p", { class: "label" }, words), commandBox(words, command)])),
  ];
}

function draw() {
  const { show, entry: key, q = "" } = address.view;
  const picked = data.entries.filter((entry) => (!show || entry.section === show) && (!key || entry.key === key));
  const entries = picked.map(matcher(q)).filter((entry) => entry.shown.length);
  entries.forEach((entry, index) => (entry.opensSection = entry.section !== entries[index - 1]?.section));
  const nothing = data.entries.length ? "No entry matches." : "No cell failed or changed.";
  replaceContent("entries", entries.length ? inParts(entries, ENTRIES_AT_ONCE, ENTRIES_AT_ONCE, "entries", card) : html("p", {}, nothing));
  if (byId("search").value !== q) byId("search").value = q;
  byId("shown").textContent = `${count(entries.length)} of ${count(data.entries.length)} entries`;
  byId("clear").hidden = !(show || key || q);
  for (const link of byId("counts").children) link.setAttribute("aria-current", link.dataset.show === show);
}

function drawOverview() {
  document.title = `Accuracy of torch.compile, ${plural(data.nights.length, "night")}`;
  replaceContent("span", data.span);
  const doubts = data.nights.flatMap((night) => night.doubts.map((doubt) => `${night.name}: ${doubt}`));
  replaceContent("alarms", doubts.length > 0 && html("p", { class: "alarm" }, doubts.at(-1), doubts.length > 1 && `; and ${doubts.length - 1} more, under "The nights"`));
  const chip = ([show, entries]) => html("a", { class: "chip", href: address.linkTo({ show }), "data-show": show }, html("b", {}, count(entries.length)), ` ${show}`);
  replaceContent("counts", [...groupBy(data.entries, (entry) => entry.section)].map(chip));
  const key = ([sign, words]) => html("span", {}, picture("", 1, bar(sign, 0, 1)), words);
  replaceContent("legend", Object.entries(data.signs).map(key), html("span", { class: "quiet" }, "The line above a strip is the error, on a log scale."));
  const row = (tag, texts) => html("tr", {}, texts.map((text) => html(tag, {}, text)));
  replaceContent("nights", row("th", ["night", "torch", "cells"]), data.nights.map((night) => row("td", [night.name, night.torch, [night.outcomes, ...night.doubts].join("; ")])));
}

drawOverview();
address.start(() => keepingFocus(draw, () => byId("entries").querySelector("a")));
address.searchWith(byId("search"), { entry: "" });
