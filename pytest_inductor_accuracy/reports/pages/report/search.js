// Searches the cells by their names, errors and causes, or by a pasted id or command.

const MATCHES = ["a name", "a word of the error or the fault", "a part of either"];

/** The cells that match, in a section for each of MATCHES. */
function search(among, query) {
  const pasted = pastedCells(query.trim());
  const words = wordsOf(query);
  const [matchers, causes] = [words.map(matcher), causesTitled(words)];
  const sections = MATCHES.map(() => []);
  for (const cell of among) {
    const match = pasted.size ? (pasted.has(cell) ? 0 : Infinity) : Math.max(0, ...matchers.map((word) => word(cell)));
    sections[causes.has(cell.cause) ? Math.min(1, match) : match]?.push(cell);
  }
  return sections;
}

/** A function that gives a cell's place in MATCHES for this word, or Infinity. */
function matcher(word) {
  const whole = new RegExp(`(?<!\\w)${word.replace(/[^\w]/g, "\\$&")}(?!\\w)`);
  const dtypes = dtypesOf(word);
  return (cell) => {
    cell.names ??= [cell.suite, cell.model, cell.config, cell.status].map((name) => name.toLowerCase());
    cell.words ??= [cell.reason, ...(cell.culprits ?? [])].join(" ").toLowerCase();
    if (cell.names.includes(word) || (dtypes ?? [word]).some((token) => `-${cell.config}-`.includes(`-${token}-`))) return 0;
    if (whole.test(cell.words)) return 1;
    return !dtypes && (cell.words.includes(word) || cell.names.some((name) => name.includes(word))) ? 2 : Infinity;
  };
}

/** A title has the figures of one cell, but stands for all cells of its cause. */
function causesTitled(words) {
  const phrase = words.join(" ");
  const holdsPhrase = (cause) => wordsOf(cause.label).join(" ").includes(phrase);
  return new Set(words.length > 2 ? data.filters.filter((filter) => filter.models && holdsPhrase(filter)) : []);
}

/** The cells whose ids stand in the text, as in a command or in a line of pytest's summary. */
function pastedCells(text) {
  if (!text.includes("::")) return new Set();
  const exact = cells.filter((cell) => cell.repro === text || holdsId(text, cell.id));
  // A command may reach a test file by another path than its id does.
  return new Set(exact.length ? exact : cells.filter((cell) => holdsId(text, cell.id.slice(cell.suite.length))));
}
