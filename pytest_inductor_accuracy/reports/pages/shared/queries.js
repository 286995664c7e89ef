// Reads what was typed or pasted into a search.

/** The words of a search, without the signs and the "pytest" that come along with pasted text. */
function wordsOf(query) {
  const words = query.toLowerCase().replace(/^\s*pytest\s/, "").split(/\s+|::/);
  return words.map((word) => word.replace(/^['"]+|['",:]+$/g, "")).filter(Boolean);
}

const DTYPES = new Map([
  ["fp32", ["float32"]], ["fp16", ["float16", "amp_fp16"]], ["bf16", ["bfloat16", "amp_bf16"]],
  ...["float32", "float16", "bfloat16", "amp_fp16", "amp_bf16"].map((name) => [name, [name]]),
]);

/** The dtypes that a word stands for, if any. Such a word never matches a part of another. */
const dtypesOf = (word) => DTYPES.get(word);

/** The id must end there: a longer one, with one more variant, is another cell's. */
function holdsId(text, id) {
  return text.split(id).slice(1).some((rest) => !/^[\w[-]/.test(rest));
}
