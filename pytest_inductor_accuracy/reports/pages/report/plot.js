// Each cell's compiled error against its eager error. Cells that would overlap share one mark.

const PLOT = { height: 420, left: 58, top: 18, bottom: 370, lowest: -9, highest: 1, edge: 0.06 };
// How far a mark reaches from its centre, at the most.
const REACH = { passes: 7, fails: 15 };

const passes = (cell) => cell.status === "pass";

function plotView(selection) {
  const width = Math.max(320, Math.min(760, byId("view").clientWidth));
  const right = width - 18;
  const x = (value) => PLOT.left + shareOfAxis(value) * (right - PLOT.left);
  const y = (value) => PLOT.bottom - shareOfAxis(value) * (PLOT.bottom - PLOT.top);
  const isPlotted = (cell) => cell.error !== null && cell.noise !== null;
  const spots = spotsOf(selection.all.filter(isPlotted), (cell) => [x(cell.noise), y(cell.error)]);
  const tip = html("div", { id: "tip", role: "tooltip", hidden: "" });
  const places = spots.map((spot) => ({ element: mark(spot, tip), cells: spot.members, column: spot.at[0] }));
  const picture = svg("svg", { id: "plot", viewBox: `0 0 ${width} ${PLOT.height}`, role: "listbox", "aria-label": "Compiled against eager error" }, axes(x, y, right), places.map((place) => place.element));
  const element = [
    html("p", { id: "plotted" }, describePlot(spots, selection.all.filter((cell) => !isPlotted(cell)))),
    html("div", { id: "plot-frame" }, picture, tip),
    html("p", { class: "quiet" }, "RMSE against fp64, as a share of the tensor's RMS. A larger ● has more passes, and the number on a ◆ counts its failures; it also holds any passes that it covers. The edges hold all that lies beyond them, such as zero and infinity."),
  ];
  return { element, rows: places.length ? [places.sort((a, b) => a.column - b.column)] : [] };
}

/** A cell joins the first mark that its own would touch. Failures come first, so no pass hides one. */
function spotsOf(plotted, positionOf) {
  const spots = [];
  for (const cell of [...plotted.filter((each) => !passes(each)), ...plotted.filter(passes)]) {
    const [at, reach] = [positionOf(cell), passes(cell) ? REACH.passes : REACH.fails];
    const touched = spots.find((spot) => Math.hypot(spot.at[0] - at[0], spot.at[1] - at[1]) < spot.reach + reach);
    if (touched) touched.members.push(cell);
    else spots.push({ at, reach, members: [cell] });
  }
  return spots;
}

function shareOfAxis(value) {
  const share = (Math.log10(value) - PLOT.lowest) / (PLOT.highest - PLOT.lowest);
  return share < 0 ? 0 : share > 1 ? 1 : PLOT.edge + share * (1 - 2 * PLOT.edge);
}

function axes(x, y, right) {
  const ticks = [[0, "≈0"], [1e-8, "1e-8"], [1e-6, "1e-6"], [1e-4, "1e-4"], [1e-2, "0.01"], [1, "1"], [Infinity, ">10"]];
  const line = (x1, y1, x2, y2, look) => svg("line", { x1, y1, x2, y2, class: look });
  return svg("g", { "aria-hidden": true },
    ticks.map(([value, label]) => [
      line(x(value), PLOT.top, x(value), PLOT.bottom),
      line(PLOT.left, y(value), right, y(value)),
      svg("text", { x: x(value), y: PLOT.bottom + 22 }, label),
      svg("text", { x: PLOT.left - 28, y: y(value) }, label),
    ]),
    line(PLOT.left, PLOT.bottom, right, PLOT.top, "diagonal"),
    svg("text", { x: (PLOT.left + right) / 2, y: PLOT.height - 8 }, "eager error"),
    svg("text", { transform: `translate(7 ${(PLOT.top + PLOT.bottom) / 2}) rotate(-90)` }, "compiled error"));
}

function mark({ members, at: [x, y] }, tip) {
  const [first] = members;
  const failures = members.filter((cell) => !passes(cell)).length;
  const size = Math.min(REACH.passes, 3.5 + Math.log2(members.length) / 2);
  const reach = failures > 1 ? Math.min(REACH.fails, 9 + 2 * String(failures).length) : 7;
  const shape = passes(first)
    ? svg("circle", { class: "passes", r: size })
    : [svg("path", { class: "fails", d: `M0 ${-reach}L${reach} 0L0 ${reach}L${-reach} 0Z` }), failures > 1 && svg("text", { class: "stack" }, failures)];
  const label = [
    members.length > 1 && `${plural(members.length, "cell")} here, the first being`,
    `${first.model}, ${first.config}`,
    `${verdictOf(first)}: compiled ${figure(first.error)}, eager ${figure(first.noise)}`,
  ].filter(Boolean).join("\n");
  const element = svg("g", { transform: `translate(${x} ${y})`, role: "option", "aria-label": label, onpointerenter: show, onfocus: show, onpointerleave: hide, onblur: hide }, shape);
  function show() {
    tip.textContent = label;
    tip.hidden = false;
    const [box, frame] = [element.getBoundingClientRect(), tip.parentElement.getBoundingClientRect()];
    tip.style.left = `${Math.max(0, Math.min(box.right - frame.left, frame.width - tip.offsetWidth))}px`;
    tip.style.top = `${box.bottom - frame.top + 4}px`;
  }
  function hide() {
    tip.hidden = true;
  }
  return element;
}

function describePlot(spots, absent) {
  const sum = (noun, isPass) => {
    const own = spots.map((spot) => spot.members.filter((cell) => passes(cell) === isPass)).filter((members) => members.length);
    const total = own.flat().length;
    return `${count(total)} ${total === 1 ? noun[0] : noun[1]} on ${plural(own.length, "mark")}`;
  };
  const reasons = [...groupBy(absent, (cell) => cell.status)].map(([status, members]) => `${count(members.length)} ${status}`);
  const leftOut = absent.length ? ` Left out, as no error was measured: ${plural(absent.length, "cell")} (${reasons.join(", ")}).` : "";
  return `${sum(["failure", "failures"], false)}, and ${sum(["pass", "passes"], true)}.${leftOut}`;
}
