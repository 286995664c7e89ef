// A view is one tab stop. Within it, these keys move from place to place.

const ROWS_PER_PAGE = 15;

/** The place that a key leads to, or undefined for any other key. */
function placeAfterKey(event, rows, place) {
  const row = rows[place.row];
  const clamp = (index, items) => items[Math.max(0, Math.min(items.length - 1, index))];
  const along = (steps) => clamp(row.indexOf(place) + steps, row);
  // A row may have gaps, so take its nearest place.
  const down = (steps) => {
    if (rows.length === 1) return along(steps);
    const distance = (each) => Math.abs(each.column - place.column);
    return clamp(place.row + steps, rows).reduce((best, each) => (distance(each) < distance(best) ? each : best));
  };
  const toEnd = event.ctrlKey || row.length === 1 ? down : along;
  const moves = new Map([
    ["ArrowLeft", () => along(-1)],
    ["ArrowRight", () => along(1)],
    ["ArrowUp", () => down(-1)],
    ["ArrowDown", () => down(1)],
    ["PageUp", () => down(-ROWS_PER_PAGE)],
    ["PageDown", () => down(ROWS_PER_PAGE)],
    ["Home", () => toEnd(-Infinity)],
    ["End", () => toEnd(Infinity)],
    ["Enter", () => place],
    [" ", () => place],
  ]);
  // Alt or Command with an arrow is the browser's Back and Forward.
  return event.altKey || event.metaKey ? undefined : moves.get(event.key)?.();
}
