// The entries and their cells, and which of them a search finds.
// A member is one cell of an entry, with the title, facts and commands that it would have alone.

const sections = data.sections;

for (const cell of data.cells) {
  cell.text = cell.id.toLowerCase();
  const [suite, ...rest] = cell.text.split("::");
  cell.names = [suite, ...rest, ...rest.at(-1).split("-")];
}
for (const account of data.entries.flatMap((entry) => [entry, ...entry.members])) {
  for (const list of ["facts", "commands"]) account[list] = account[list].map((pair) => pair.map((place) => data.texts[place]));
  account.words = [account.title, ...account.facts.map(([, value]) => value)].join(" ").toLowerCase();
}
for (const entry of data.entries) {
  for (const member of entry.members) {
    member.cell = data.cells[member.cell];
    member.cell.hasEntry = true;
    member.titleOfEntry = entry.title.toLowerCase();
  }
}
const names = new Set(data.cells.flatMap((cell) => cell.names));

/** A function that says whether a member matches. A name or a dtype must match whole. */
function matcher(query) {
  const pasted = new Set(data.cells.filter((cell) => holdsId(query, cell.id)));
  const [words, phrase] = [wordsOf(query), query.trim().toLowerCase()];
  const has = ({ cell, words: said }, word) => {
    const whole = dtypesOf(word) ?? (names.has(word) && [word]);
    return whole ? whole.some((name) => cell.names.includes(name)) : cell.text.includes(word) || said.includes(word);
  };
  return (member) => {
    if (pasted.size) return pasted.has(member.cell);
    return words.every((word) => has(member, word)) || (words.length > 1 && Boolean(member.titleOfEntry?.includes(phrase)));
  };
}

/** The entry with the members that fit, as `shown`. If some are hidden, it speaks of the first that is not. */
function narrowed(entry, fits) {
  const shown = entry.members.filter(fits);
  if (!shown.length) return null;
  const { section, title, facts, commands } = shown.length < entry.members.length ? shown[0] : entry;
  return { ...entry, section, title, facts, commands, shown };
}
