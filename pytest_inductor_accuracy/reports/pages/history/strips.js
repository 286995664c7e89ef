// A cell's nights as a strip, under the trend of its error. One night is one unit wide.

/** For each sign, its colour and its height. The height tells them apart without the colour. */
const BARS = {
  ".": ["--near", 0.45], X: ["--failed", 1], x: ["--old", 0.75],
  "!": ["--environment", 0.25], "-": ["--line", 0.25], _: ["--line", 0.06],
};
const WIDEST_NIGHT = 28;

function bar(sign, x, width) {
  const [colour, height] = BARS[sign];
  return svg("rect", { x, width, y: 1 - height, height, fill: `var(${colour})` });
}

function picture(look, nights, ...shapes) {
  return svg("svg", { class: look, viewBox: `0 0 ${nights} 1`, preserveAspectRatio: "none", "aria-hidden": true }, shapes);
}

/** `began` is the night to mark, or null. */
function stripOf(cell, began) {
  const nights = cell.strip.length;
  const bars = [...cell.strip.matchAll(/(.)\1*/g)].map((run) => bar(run[1], run.index, run[0].length));
  const edges = svg("path", { class: "edges", d: Array.from(cell.strip, (_, night) => `M${night} 0V1`).join("") });
  const strip = picture("strip", nights, bars, edges, began !== null && svg("path", { class: "began", d: `M${began} 0V1` }));
  const caption = html("p", { class: "night", "aria-live": "polite" });
  let night = began ?? nights - 1;
  const describe = (index) => {
    night = Math.max(0, Math.min(nights - 1, index));
    const error = cell.errors[night] === null ? "" : `, error ${figure(Number(cell.errors[night]))}`;
    caption.textContent = `${data.nights[night].name}: ${data.signs[cell.strip[night]]}${error}`;
  };
  const clear = () => (caption.textContent = "");
  const onkeydown = (event) => {
    const steps = { ArrowLeft: -1, ArrowRight: 1, Home: -nights, End: nights }[event.key];
    if (!steps || event.altKey || event.metaKey) return;
    event.preventDefault();
    describe(night + steps);
  };
  const onpointermove = (event) => {
    const box = strip.getBoundingClientRect();
    describe(Math.floor(((event.clientX - box.left) / box.width) * nights));
  };
  const attributes = {
    class: "nights", tabindex: 0, role: "group", "aria-label": "Its nights. The arrow keys step through them.",
    style: `max-width: ${nights * WIDEST_NIGHT}px`,
    onkeydown, onpointermove, onfocus: () => describe(night), onblur: clear, onpointerleave: clear,
  };
  return html("div", {}, html("div", attributes, picture("trend", nights, trendOf(cell)), strip), caption);
}

/** On a log scale of at least one decade, so that a steady error looks flat. */
function trendOf(cell) {
  const logs = cell.errors.map((error) => (error === null ? null : Math.log10(Number(error))));
  const finite = logs.filter(Number.isFinite);
  const low = finite.length ? Math.min(...finite) : 0;
  const range = Math.max(1, ...finite.map((log) => log - low));
  const steps = logs.map((log, night) => {
    if (log === null) return "";
    const height = Math.max(0, Math.min(1, (log - low) / range));
    return `${night && logs[night - 1] !== null ? "L" : "M"}${night + 0.5} ${0.85 - 0.75 * height}h0`;
  });
  return svg("path", { d: steps.join("") });
}
