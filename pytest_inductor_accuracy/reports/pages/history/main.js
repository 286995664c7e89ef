// Lists the entries that the address picks.

const ENTRIES_AT_ONCE = 40;
const CELLS_AT_FIRST = 4;
const CELLS_AT_ONCE = 200;

const NO_ENTRY = "no entry";

function draw() {
  const { show, entry: key, q = "" } = address.view;
  const hasSection = data.entries.some((entry) => entry.section === show);
  const hasEntry = data.entries.some((entry) => entry.key === key);
  drawNotice([show && !hasSection && "the section that the link names", key && !hasEntry && "the entry that the link names"].filter(Boolean));
  const picked = data.entries.filter((entry) => (!hasSection || entry.section === show) && (!hasEntry || entry.key === key));
  const fits = matcher(q);
  const entries = picked.map((entry) => narrowed(entry, fits)).filter(Boolean);
  entries.sort((a, b) => sections.indexOf(a.section) - sections.indexOf(b.section));
  entries.forEach((entry, index) => (entry.opensSection = entry.section !== entries[index - 1]?.section));
  const others = q.trim() ? data.cells.filter((cell) => !cell.hasEntry && fits({ cell, words: "" })) : [];
  const nothing = data.entries.length || q ? "No entry and no cell matches." : "No cell failed or changed.";
  replaceContent("entries",
    inParts(entries, ENTRIES_AT_ONCE, ENTRIES_AT_ONCE, "entries", card),
    others.length > 0 && cardOfOthers(others),
    !entries.length && !others.length && html("p", {}, nothing));
  if (byId("search").value !== q) byId("search").value = q;
  byId("shown").textContent = `${count(entries.length)} of ${count(data.entries.length)} entries${others.length ? `, and ${plural(others.length, "cell")} with ${NO_ENTRY}` : ""}`;
  byId("clear").hidden = !(show || key || q);
  for (const link of byId("counts").children) link.setAttribute("aria-current", link.dataset.show === show);
}

function cellRow({ cell, first }) {
  const figures = html("p", { class: "quiet" }, `${plural(cell.flips, "flip")}, ${cell.trend}`);
  const name = html("a", { href: address.linkTo({ q: cell.id }) }, html("code", {}, cell.id));
  return html("div", { class: "cell" }, html("div", {}, name, figures), stripOf(cell, first));
}

function card(entry) {
  const [total, [first]] = [entry.members.length, entry.shown];
  const cells = entry.shown.length < total ? `${count(entry.shown.length)} of ${plural(total, "cell")} match` : count(total);
  const whose = entry.shown.length > 1 && entry.shown.length < total ? [["these facts are of", first.cell.id]] : [];
  return [
    entry.opensSection && html("h2", {}, entry.section),
    html("article", {},
      html("h3", {}, html("a", { href: address.linkTo({ entry: entry.key }) }, entry.title)),
      factList([...whose, ...entry.facts, ["cells", cells]]),
      inParts(entry.shown, address.view.entry ? CELLS_AT_ONCE : CELLS_AT_FIRST, CELLS_AT_ONCE, "cells", cellRow),
      entry.commands.map(([words, command]) => [html("p", { class: "label" }, words, entry.shown.length > 1 && ", for the first of these cells"), commandBox(words, command)])),
  ];
}

function cardOfOthers(cells) {
  return [
    html("h2", {}, NO_ENTRY),
    html("article", {},
      html("h3", {}, "Never failed, and nothing else to report"),
      inParts(cells.map((cell) => ({ cell, first: null })), CELLS_AT_FIRST, CELLS_AT_ONCE, "cells", cellRow)),
  ];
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
