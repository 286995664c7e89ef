// Names and errors are users' text. They reach the page only as text nodes and attribute values.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

/** An attribute named on... is a listener. Children may be nested arrays; false and null are left out. */
function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

function replaceContent(id, ...children) {
  byId(id).replaceChildren();
  fill(byId(id), {}, children);
}

const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

function figure(value) {
  if (!Number.isFinite(value)) return "∞";
  return value && (value < 0.001 || value >= 1e4) ? value.toExponential(2) : String(Number(value.toPrecision(3)));
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** Draws the first items, and a button that adds more of them. */
function inParts(items, first, next, noun, drawItem) {
  const rest = items.slice(first);
  const button = html("button", { type: "button", onclick: more }, `Show more (${count(rest.length)} ${noun} left)`);
  function more() {
    const part = html("div", {}, inParts(rest, next, next, noun, drawItem));
    button.replaceWith(part);
    part.querySelector("a, [tabindex]").focus();
  }
  return [items.slice(0, first).map(drawItem), rest.length > 0 && button];
}

/** Says which parts of a link this page does not have. */
function drawNotice(missing) {
  byId("notice").hidden = !missing.length;
  replaceContent("notice", `This page does not have ${missing.join(", nor ")}. It may have been written anew since the link was made.`);
}

function factList(facts) {
  return html("dl", {}, facts.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

function commandBox(label, command) {
  const text = html("pre", { tabindex: 0, role: "group", "aria-label": label }, command);
  const button = html("button", { type: "button", "aria-live": "polite", onclick: copy }, "Copy");
  async function copy() {
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(text);
      button.textContent = "Press Ctrl+C";
    }
    setTimeout(() => (button.textContent = "Copy"), 3000);
  }
  return html("div", { class: "command" }, text, button);
}

/** Runs `redraw`. If that removes or hides what had the focus, `heir()` gets it. */
function keepingFocus(redraw, heir) {
  const focused = document.activeElement;
  redraw();
  if (focused !== document.body && !focused.getClientRects().length) heir()?.focus({ preventScroll: true });
}
