// Reads what was typed or pasted into a search.

/** The words of a search, without the signs and the "pytest" that come along with pasted text. */
function wordsOf(query) {
  const words = query.toLowerCase().replace(/^\s*pytest\s/, "").split(/\s+|::/);
  return words.map((word) => word.replace(/^['"]+|['",:]+$/g, "")).filter(Boolean);
}

/** The id must end there: a longer one, with one more variant, is another cell's. */
function holdsId(text, id) {
  return text.split(id).slice(1).some((rest) => !/^[\w[-]/.test(rest));
}
