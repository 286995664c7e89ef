// The chosen cell: what happened, how to show it again, and the evidence.

const NEIGHBOURS_AT_FIRST = 50;
const NEIGHBOURS_AT_ONCE = 1000;

/** `neighbours` are the cells that share its mark in the plot, itself among them. */
function drawPanel(cell, neighbours) {
  if (!cell) return replaceContent("panel", html("p", { class: "quiet" }, "No cell to show."));
  const section = (title, content) => [html("h3", {}, title), content];
  const list = (items) => html("ul", {}, items.map((item) => html("li", {}, item)));
  const other = (each) => html("p", {}, html("a", { href: address.linkTo({ ...address.view, cell: each.id }) }, `${each.model}, ${each.config}`));
  replaceContent("panel",
    html("h2", {}, cell.model),
    html("p", {}, html("code", {}, cell.id)),
    html("p", { id: "reason" }, html("span", { class: `badge ${cell.look}` }, verdictOf(cell)), ` ${cell.headline ?? cell.reason}`),
    cell.fault?.length > 0 && html("div", { id: "fault" }, factList(cell.fault)),
    cell.repro && section("Show it again", commandBox("The command that reruns this cell", cell.repro)),
    html("button", { id: "close", type: "button", onclick: closePanel }, "Close"),
    factList(newsOf(cell)),
    cell.diagnosis?.length > 0 && section("Diagnosis", factList(cell.diagnosis)),
    cell.files?.length > 0 && section("Files", list(cell.files.map(([words, href]) => html("a", { href: `./${href}` }, words)))),
    cell.figures?.length > 0 && section("Figures", [
      html("div", { id: "figures" }, cell.figures.map(([tensor, words]) => html("p", {}, html("b", {}, `${tensor}: `), words))),
      html("p", { class: "quiet" }, "An error is the RMSE against fp64, over the tensor's RMS."),
    ]),
    cell.detail && section("Evidence", html("pre", { id: "evidence" }, cell.detail)),
    factList(cell.facts ?? []),
    neighbours.length > 1 && section(`${plural(neighbours.length, "cell")} on this mark`, html("div", { id: "neighbours" }, inParts(neighbours, NEIGHBOURS_AT_FIRST, NEIGHBOURS_AT_ONCE, "cells", other))));
  byId("panel").scrollTop = 0;
}

function newsOf(cell) {
  const alike = cell.cause?.cells.length > 1 && filterLink(cell.cause, {}, `${plural(cell.cause.cells.length, "cell")} of ${plural(cell.cause.models.length, "model")}`);
  const facts = [
    ["baseline", cell.change && (cell.before ? `${cell.otherwise ? "failing in a new way" : cell.change}: it was ${cell.before}` : "it had no verdict")],
    ["error grew", cell.ranked.grew?.amount],
    ["kernel coverage fell", cell.ranked.fell?.amount],
    ["same cause", alike],
  ];
  return facts.filter(([, value]) => value);
}
