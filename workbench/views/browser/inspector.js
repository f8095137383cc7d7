// The side panel: the details of one op, block or tensor.

const MAX_LISTED_ITEMS = 24;

function renderFacts(values) {
  const pairs = Object.entries(values).map(([key, value]) => html("div", {}, html("dt", {}, key), html("dd", {}, value)));
  return pairs.length > 0 && html("dl", { class: "pairs" }, pairs);
}

// Let an identifier or a path wrap after its separators, rather than inside a word.
const addBreakPoints = (text) => text.split(/(?<=[/;_])/).flatMap((part) => [part, html("wbr")]);

// One line, and the whole on a click or with the keyboard.
const renderLongName = (name) => name && html("div", { class: "long", tabindex: 0, title: name }, addBreakPoints(name));

function renderHistogram({ histogram: counts, ends }) {
  if (!counts) return null;
  const maxCount = Math.max(...counts);
  const bars = counts.map((count, x) => count && `M${x} 40h.86v${-Math.max(0.8, (40 * count) / maxCount)}h-.86z`);
  const box = { class: "histogram", viewBox: `0 0 ${counts.length} 40`, preserveAspectRatio: "none" };
  return [
    svg("svg", { ...box, role: "img", "aria-label": "Histogram" }, svg("path", { d: bars.filter(Boolean).join("") })),
    html("div", { class: "ends" }, ends.map((end) => html("span", {}, end))),
  ];
}

function renderTruncatedList(items, show) {
  const more = items.length - MAX_LISTED_ITEMS;
  return [items.slice(0, MAX_LISTED_ITEMS).map(show), more > 0 && html("p", { class: "note" }, `and ${more} more`)];
}

// A node of an ethos-u op is numbered by its layers, of which it may hold several.
function formatOp(graph, index) {
  const { type, layers = [index] } = graph.ops[index];
  return `${layers[0]}${layers.length > 1 ? `–${layers.at(-1)}` : ""} ${type}`;
}

function createOpLink(panel, prefix, op) {
  const { graph } = panel;
  return createButton(`${prefix} ${formatOp(graph, op)}`, `Select op ${graph.ops[op].layers?.[0] ?? op}`, () => panel.select(op));
}

function renderTensor(panel, index, neighbours) {
  const tensor = panel.graph.tensors[index];
  return html(
    "div",
    { class: "tensor" },
    html("b", {}, tensor.type),
    html("span", { class: "note" }, ` ${tensor.role} tensor ${index}`),
    renderLongName(tensor.name),
    renderFacts(tensor.facts),
    renderHistogram(tensor),
    renderTruncatedList(neighbours, ([arrow, op]) => createOpLink(panel, arrow, op)),
  );
}

const findOpsUsing = (graph, side, tensor, arrow) => graph.ops.flatMap((op, index) => (op[side].includes(tensor) ? [[arrow, index]] : []));
const findProducers = (graph, tensor) => findOpsUsing(graph, "outputs", tensor, "from");
const findConsumers = (graph, tensor) => findOpsUsing(graph, "inputs", tensor, "to");

// The first differing element on each side: the integer that is stored, and its real value.
function renderSides(sides) {
  const columns = ["stored", "real"].filter((column) => sides.some((side) => column in side));
  const renderRow = (side) => html("tr", {}, html("td", {}, addBreakPoints(side.name)), columns.map((column) => html("td", { class: "number" }, side[column])));
  const head = html("tr", {}, html("th", {}, "side"), columns.map((column) => html("th", { class: "number" }, column)));
  return html("table", { class: "sides" }, head, sides.map(renderRow));
}

// An op's output on this run; see views/outputs.py.
function renderOutput(output) {
  const renderMap = ({ src, caption }) => html("img", { class: "map", src, alt: caption });
  const renderNote = (text) => text && html("p", { class: "note" }, text);
  const { difference } = output;
  return [
    html("h3", {}, "This run"),
    html("div", {}, renderNote(output.note), output.maps.map((map) => [renderMap(map), renderNote(map.caption)]), renderFacts(output.facts), renderHistogram(output)),
    difference && [
      html("h3", {}, `Against ${difference.against}`),
      html("div", { class: "difference" }, difference.map && renderMap(difference.map), renderFacts(difference.facts)),
      difference.sides && renderSides(difference.sides),
      renderNote(difference.map?.caption),
    ],
  ];
}

// The findings fill the idle panel. Their buttons are made here, as they need the script.
function mountGuide(view, guide) {
  guide?.prepend(html("p", { class: "note" }, "Select an op anywhere, and every view follows."));
  for (const finding of guide?.querySelectorAll("[data-about]") ?? []) {
    const label = `Select op ${finding.dataset.about}`;
    finding.append(createButton(label, label, () => view.select(+finding.dataset.about)));
  }
  return guide;
}

// The blocks around an op or a block, outermost first.
function renderBlockPath(panel, block) {
  const { blocks } = panel.graph;
  const createLink = (index) => createButton(blocks[index].name, `Select block ${blocks[index].name}`, () => panel.selectBlock(index));
  return block !== null && html("p", { class: "path note" }, "in", panel.hierarchy.getPath(block).map(createLink));
}

// The call holds only an index, so no text of the model reaches the code.
function renderExtractCall(op) {
  const call = `model.extract_subgraph(outputs=[${op}])`;
  const copy = async ({ target }) => {
    await navigator.clipboard.writeText(call);
    target.textContent = "Copied";
  };
  // A page that is served over plain HTTP has no clipboard API. One click selects the text.
  const button = navigator.clipboard && createButton("Copy", "Copy the call", copy);
  return html("div", { class: "call" }, html("h3", {}, "Cut the model after this op"), button, html("code", {}, call));
}

function renderBoundary(panel, { inputs, outputs }, isOutside = () => true) {
  const { graph } = panel;
  return [
    html("h3", {}, "Inputs"),
    renderTruncatedList(inputs, (tensor) => renderTensor(panel, tensor, findProducers(graph, tensor))),
    html("h3", {}, "Outputs"),
    renderTruncatedList(outputs, (tensor) => renderTensor(panel, tensor, findConsumers(graph, tensor).filter(([, op]) => isOutside(op)))),
  ];
}

const dropRepeatedUnit = (title, label) => label.replace(/ (MACs|cycles)\b/, (text, unit) => (title.includes(unit) ? "" : text));

function describeOp(panel, index) {
  const { graph, view } = panel;
  const op = graph.ops[index];
  const isMain = view.mainOp === index;
  const measures = panel.graphOverlays.map(({ title, labels, notes }) => [title, notes?.[index] || dropRepeatedUnit(title, labels[index])]);
  const output = isMain && view.outputs[index];
  return [
    html("h2", { class: "chip", "data-tone": op.tone }, addBreakPoints(formatOp(graph, index))),
    renderLongName(op.name),
    renderBlockPath(panel, panel.hierarchy.opBlocks[index]),
    Object.entries(op.subgraphs).map(([role, target]) => createButton(`Open ${role} ▸`, `Open the ${role} subgraph`, () => panel.open(target))),
    renderFacts(Object.fromEntries(measures.filter(([, value]) => value))),
    output && renderOutput(output),
    Object.keys(op.attributes).length > 0 && [html("h3", {}, "Attributes"), renderFacts(op.attributes)],
    isMain && op.outputs.length > 0 && renderExtractCall(index),
    renderBoundary(panel, op),
  ];
}

const BLOCK_KINDS = {
  scope: "Ops whose names share this scope.",
  repeat: "Repeats with the same letter have the same sequence of op types.",
  segment: "Consecutive ops, cut where few tensors cross.",
};

function describeBlock(panel, index) {
  const { graph, hierarchy } = panel;
  const block = graph.blocks[index];
  const ops = new Set(hierarchy.listOps(index));
  const typeCounts = [...Map.groupBy(ops, (op) => graph.ops[op].type)].map(([type, members]) => [type, members.length]).sort((a, b) => b[1] - a[1]);
  const renderMeasure = ({ title, blocks: { tones, labels, aggregation, topOps } }) =>
    html("div", { class: "measure" },
      renderFacts({ [title]: dropRepeatedUnit(title, labels[index]) || "none" }),
      html("p", { class: "note" }, aggregation),
      topOps[index] !== null && createOpLink(panel, tones[index] === "bad" ? "see" : "largest:", topOps[index]));
  const action = hierarchy.openBlocks.has(index) ? "Close" : "Open";
  return [
    html("h2", { class: "chip", "data-tone": block.tone }, addBreakPoints(block.name)),
    renderLongName(block.scope !== block.name && block.scope),
    renderBlockPath(panel, block.parent),
    html("p", { class: "note" }, BLOCK_KINDS[block.kind]),
    createButton(`${action} block`, `${action} the block`, () => panel.toggleBlock(index)),
    renderFacts({ ops: ops.size.toLocaleString("en"), weights: `${block.weightBytes.toLocaleString("en")} bytes` }),
    panel.graphOverlays.map(renderMeasure),
    html("h3", {}, "Ops by type"),
    html("p", { class: "types" }, typeCounts.map(([type, count]) => html("span", {}, html("b", {}, count.toLocaleString("en")), ` ${type}`))),
    renderBoundary(panel, block, (op) => !ops.has(op)),
  ];
}

function describeTensors(panel, indices) {
  const { graph } = panel;
  return [
    html("h2", {}, indices.length > 1 ? `${indices.length} tensors` : `Tensor ${indices[0]}`),
    renderTruncatedList(indices, (index) => renderTensor(panel, index, [...findProducers(graph, index), ...findConsumers(graph, index)])),
  ];
}
