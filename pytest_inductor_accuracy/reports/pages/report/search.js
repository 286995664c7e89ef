// Searches the cells by their names and errors, or by a pasted id or command.

const MATCHES = ["a name", "a word of the error", "a part of either"];

/** The cells that match, in sections by how well: the best first, and none of them empty. */
function search(among, query) {
  const pasted = pastedCells(query.trim());
  const words = wordsOf(query).map(matcher);
  const sections = MATCHES.map(() => []);
  for (const cell of among) {
    const match = pasted.size ? (pasted.has(cell) ? 0 : Infinity) : Math.max(0, ...words.map((word) => word(cell)));
    sections[match]?.push(cell);
  }
  return sections.filter((section) => section.length);
}

/** A function that gives a cell's place in MATCHES for this word, or Infinity. */
function matcher(word) {
  const whole = new RegExp(`(?<!\\w)${word.replace(/[^\w]/g, "\\$&")}(?!\\w)`);
  return (cell) => {
    cell.names ??= [cell.suite, cell.model, cell.config, cell.status].map((name) => name.toLowerCase());
    cell.words ??= cell.reason.toLowerCase();
    if (cell.names.includes(word) || `-${cell.config}-`.includes(`-${word}-`)) return 0;
    if (whole.test(cell.words)) return 1;
    return cell.words.includes(word) || cell.names.some((name) => name.includes(word)) ? 2 : Infinity;
  };
}

/** The cells whose ids stand in the text, as in a command or in a line of pytest's summary. */
function pastedCells(text) {
  if (!text.includes("::")) return new Set();
  const exact = cells.filter((cell) => cell.repro === text || holdsId(text, cell.id));
  // A command may reach a test file by another path than its id does.
  return new Set(exact.length ? exact : cells.filter((cell) => holdsId(text, cell.id.slice(cell.suite.length))));
}
