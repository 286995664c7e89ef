// The table of causes. Its rows, with the one for those that are folded away, add up to its last.

const CAUSES_AT_FIRST = 12;
// Of the causes, and of the faults of the environment, this many of the largest are never folded away.
const LARGEST_IN_SIGHT = 3;

const inGroup = (group) => data.filters.filter((filter) => filter.group === group);

function drawCauses(showsAll) {
  const newCells = (cause) => cause.cells.filter(isNew).length;
  const causes = [...inGroup("cause").sort((a, b) => newCells(b) - newCells(a)), ...inGroup("environment")];
  if (!causes.length) return;
  const largest = ["cause", "environment"].flatMap((group) => inGroup(group).slice(0, LARGEST_IN_SIGHT));
  const inSight = new Set([...new Set([...largest, ...causes])].slice(0, showsAll ? Infinity : CAUSES_AT_FIRST));
  const folded = causes.filter((cause) => !inSight.has(cause));
  const showAll = () => {
    drawCauses(true);
    byId("causes").querySelectorAll("a")[causes.indexOf(folded[0])].focus();
  };
  const sum = (title, members) => html("tr", { class: "sum" }, html("td", {}, title), failureCounts(members.flatMap((cause) => cause.cells)), html("td", { class: "models" }));
  replaceContent("causes", html("table", {},
    html("tr", {},
      html("th", {}, html("b", {}, "Causes"), ", each by one cell's error"),
      (hasBaseline ? ["new", "old"] : ["cells"]).map((title) => html("th", { class: "number" }, title)),
      html("th", { class: "models" }, "models")),
    causes.filter((cause) => inSight.has(cause)).map(causeRow),
    folded.length > 0 && sum([`${plural(folded.length, "other cause")} `, html("button", { type: "button", onclick: showAll }, "Show all")], folded),
    causes.length > 1 && sum(html("b", {}, "All failures"), causes)));
}

function causeRow(cause) {
  const neither = ["environment", "fixed"].find((look) => cause.cells.every((cell) => cell.look === look));
  const apart = neither && html("td", { class: "number", colspan: 1 + hasBaseline, style: "text-align: center" }, html("span", { class: `badge ${neither}` }, count(cause.cells.length)));
  return html("tr", {},
    html("td", {}, filterLink(cause, { title: cause.label }, html("b", {}, cause.status), ` ${cause.words}`)),
    apart || failureCounts(cause.cells),
    html("td", { class: "models", title: cause.models.join(", ") }, cause.models.length > 1 ? `${cause.models.length}: ` : "", cause.models.slice(0, 8).join(", ")));
}

function failureCounts(members) {
  return (hasBaseline ? ["new", "old"] : ["new"]).map((age) => {
    const number = members.filter((cell) => cell.age === age).length;
    return html("td", { class: "number" }, number > 0 && html("span", { class: `badge ${age}` }, count(number)));
  });
}
