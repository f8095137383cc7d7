// The graph's search. It takes the wording of findings, tables and legends.

const normalizeSearchText = (text) => text.toLowerCase().replaceAll("×", "x");
const SEPARATORS = "[^\\p{L}\\p{N}]*";
// "90", "3–9" or, as findings list ops, "0 to 3, 7". A percentage after a comma is no index.
const INDEX_RANGE = "\\d+(?: ?(?:[-–]|to) ?\\d+)?";
const INDEX_LIST = `${INDEX_RANGE}(?:, ?${INDEX_RANGE}(?![\\d%]))*`;
const parseIndexRanges = (list) => list.split(",").map((range) => range.match(/\d+/g).map(Number));

// Match `words` in order, with any punctuation between them. "layer 1" does not match "layer.10".
function createPhraseMatcher(words) {
  const pattern = new RegExp(`${words.join(SEPARATORS)}${/\d$/.test(words.at(-1)) ? "(?!\\d)" : ""}`, "u");
  return (text) => pattern.test(text);
}

class OpSearch {
  // `getLabels(op)` returns what else the view says of an op, such as its family and its verdict.
  constructor(graph, getLabels) {
    Object.assign(this, { graph, getLabels });
  }

  // Each op's searchable text: its type; then its names and shapes; then its labels.
  get tiers() {
    const { ops, tensors } = this.graph;
    if (this.texts) return this.texts;
    const written = new Set(ops.flatMap((op) => op.outputs));
    this.ownTensors = ops.map((op) => [...op.outputs, ...op.inputs.filter((tensor) => !written.has(tensor))]);
    const types = ops.map(({ type, tone }) => (tone === "depthwise" ? `${type} depthwise convolution` : type));
    const names = ops.map((op, index) => [op.name, op.attributes.fused_activation_function, ...this.ownTensors[index].flatMap((tensor) => [tensors[tensor].type, tensors[tensor].name])].join("\n"));
    const labels = ops.map((_, index) => this.getLabels(index).join("\n"));
    return (this.texts = [types, names, labels].map((texts) => texts.map(normalizeSearchText)));
  }

  // Return the indices of the ops that the most specific reading of `text` matches.
  findOps(text) {
    const query = normalizeSearchText(text.trim());
    if (!query) return [];
    const { tiers, graph: { ops } } = this;
    const [, tensor] = query.match(/^t(?:ensor)? ?(\d+)$/) ?? [];
    const isLayerGraph = ops.some((op) => op.layers);
    const [, prefix, list, rest] = query.match(new RegExp(`^(ops?|layers?|#)? ?(${INDEX_LIST})($|[ ,:;.].*)`)) ?? [];
    const isIndex = list && (prefix?.startsWith("layer") ? isLayerGraph : prefix || !rest);
    // A finding may go on, as in "op 0 CONV_2D, 10%, or op 3 CONV_2D".
    const ranges = isIndex && [list, ...(rest.match(new RegExp(`(?<=\\bops? )${INDEX_LIST}`, "g")) ?? [])].flatMap(parseIndexRanges);
    const words = query.match(/[\p{L}\p{N}]+/gu) ?? [];
    const matchesPhrase = words.length ? createPhraseMatcher(words) : (candidate) => candidate.includes(query);
    const wordMatchers = words.map((word) => createPhraseMatcher([word]));
    const readings = [
      isIndex && ((op) => (ops[op].layers ?? [op]).some((index) => ranges.some(([first, last = first]) => first <= index && index <= last))),
      tensor && ((op) => this.ownTensors[op].includes(+tensor)),
      list && rest && ((op) => op === +list && tiers[0][op].startsWith(rest.trim())),
      ...tiers.map((texts) => (op) => matchesPhrase(texts[op])),
      words.length > 1 && !isIndex && !tensor && ((op) => wordMatchers.every((matches) => tiers.some((texts) => matches(texts[op])))),
    ];
    for (const matches of readings.filter(Boolean)) {
      const found = [...ops.keys()].filter((op) => matches(op));
      if (found.length) return found;
    }
    return [];
  }
}
