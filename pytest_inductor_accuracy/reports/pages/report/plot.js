// Each cell's compiled error against its eager error. Cells that would overlap share one mark.

const PLOT = { height: 420, left: 58, top: 18, bottom: 370, lowest: -9, highest: 1, edge: 0.06, spot: 14 };

function plotView(selection) {
  const width = Math.max(320, Math.min(760, byId("view").clientWidth));
  const right = width - 18;
  const x = (value) => PLOT.left + shareOfAxis(value) * (right - PLOT.left);
  const y = (value) => PLOT.bottom - shareOfAxis(value) * (PLOT.bottom - PLOT.top);
  const isPlotted = (cell) => cell.error !== null && cell.noise !== null;
  const spotOf = (cell) => [cell.status === "pass", ...[x(cell.noise), y(cell.error)].map((at) => Math.round(at / PLOT.spot))].join();
  const spots = [...groupBy(selection.all.filter(isPlotted), spotOf).values()];
  const tip = html("div", { id: "tip", role: "tooltip", hidden: "" });
  const places = spots.map((members) => {
    const mean = (at) => members.reduce((sum, cell) => sum + at(cell), 0) / members.length;
    const at = [mean((cell) => x(cell.noise)), mean((cell) => y(cell.error))];
    return { element: mark(members, at, tip), cells: members, column: at[0] };
  });
  // Failures are drawn last, so that no pass hides one.
  const marks = [true, false].map((passes) => places.filter((place) => (place.cells[0].status === "pass") === passes).map((place) => place.element));
  const picture = svg("svg", { id: "plot", viewBox: `0 0 ${width} ${PLOT.height}`, role: "listbox", "aria-label": "Compiled against eager error" }, axes(x, y, right), marks);
  const element = [
    html("p", { id: "plotted" }, describePlot(spots, selection.all.filter((cell) => !isPlotted(cell)))),
    html("div", { id: "plot-frame" }, picture, tip),
    html("p", { class: "quiet" }, "RMSE against fp64, as a share of the tensor's RMS. A larger ● has more passes, and the number on a ◆ counts its failures. The edges hold all that lies beyond them, such as zero and infinity."),
  ];
  return { element, rows: places.length ? [places.sort((a, b) => a.column - b.column)] : [] };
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

function mark(members, [x, y], tip) {
  const [first] = members;
  const size = Math.min(8, 3.5 + Math.log2(members.length) / 2);
  const reach = members.length > 1 ? 9 + 2 * String(members.length).length : 7;
  const shape = first.status === "pass"
    ? svg("circle", { class: "passes", r: size })
    : [svg("path", { class: "fails", d: `M0 ${-reach}L${reach} 0L0 ${reach}L${-reach} 0Z` }), members.length > 1 && svg("text", { class: "stack" }, members.length)];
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
  const sum = (noun, passes) => {
    const own = spots.filter(([first]) => (first.status === "pass") === passes);
    const total = own.flat().length;
    return `${count(total)} ${total === 1 ? noun[0] : noun[1]} on ${plural(own.length, "mark")}`;
  };
  const reasons = [...groupBy(absent, (cell) => cell.status)].map(([status, members]) => `${count(members.length)} ${status}`);
  const leftOut = absent.length ? ` Left out, as no error was measured: ${plural(absent.length, "cell")} (${reasons.join(", ")}).` : "";
  return `${sum(["failure", "failures"], false)}, and ${sum(["pass", "passes"], true)}.${leftOut}`;
}
