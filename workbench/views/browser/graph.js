// The graph panel: toolbar, viewport, side panel and legend. Its data is from views/graph/view.py.

const listMarkTensors = ({ dataset }) => (dataset.bundle ?? dataset.tensor).split(" ").map(Number);

class GraphPanel {
  // At most one of the view's op, `tensors` and `block` is selected.
  tensors = null;
  block = null;
  matchingOps = new Set();
  matchingBlocks = new Set();

  constructor(view, container, { graphs, overlays, overlay, openBlocks, legend }) {
    // The state lives in the view's memory, so that a view which replaces this one starts from it.
    const saved = view.memory.graph;
    const state = (view.memory.graph = { index: 0, callStack: [], query: "", ...saved });
    const hierarchies = graphs.map((graph, index) => new BlockHierarchy(graph, saved?.openBlocks[index] ?? (index ? [] : openBlocks)));
    state.openBlocks = hierarchies.map((hierarchy) => hierarchy.openBlocks);
    Object.assign(this, { view, graphs, overlays, familyLegend: legend, state, hierarchies });
    this.overlay = overlays.find(({ key }) => key === (view.memory.overlay ?? overlay));
    this.viewport = new Viewport(this);
    this.inspector = html("aside", { class: "inspector", hidden: "", "aria-live": "polite" });
    this.legend = html("p", { class: "legend" });
    this.guide = mountGuide(view, container.querySelector(".guide"));
    this.lanes = container.querySelector(".lanes");
    const stage = html("div", { class: "stage" }, html("div", { class: "board" }, this.viewport.element, this.legend), this.inspector, this.lanes);
    container.prepend(html("div", { class: "frame" }, this.createToolbar(), stage));

    if (this.lanes) {
      const updateLanesHeight = () => stage.style.setProperty("--lanes-height", `${this.lanes.offsetHeight}px`);
      updateLanesHeight();
      // Resizing the viewport within the observer's callback would be reported as a loop.
      new ResizeObserver(() => requestAnimationFrame(updateLanesHeight)).observe(this.lanes);
    }

    const { surface } = this.viewport;
    surface.setAttribute("aria-label", "Model graph. Arrows select ops, Enter opens a block, + and - zoom, F fits, / searches.");
    surface.addEventListener("click", (event) => this.handleClick(event.target));
    stage.addEventListener("click", (event) => this.handleDoubleClick(event), { capture: true });
    surface.addEventListener("pointerover", (event) => this.setTooltip(event.target));
    surface.addEventListener("keydown", (event) => this.handleKey(event));
    this.blockRows = [...container.parentNode.querySelectorAll("tr[data-block]")];
    for (const row of this.blockRows) {
      row.addEventListener("click", () => {
        if (this.index) this.show(0);
        this.selectBlock(+row.dataset.block);
      });
    }
    view.addEventListener("theme", () => this.viewport.restyle());
    view.addEventListener("output", () => this.inspect());
    this.show(state.index, state.query, state.position);
    this.inspect();
    // A selection that the saved state has already followed must not move the viewport again.
    let isRestoring = JSON.stringify(view.selection) === JSON.stringify(saved?.selection);
    view.onSelection(() => isRestoring || this.followSelection());
    isRestoring = false;
  }

  get index() {
    return this.state.index;
  }

  get graph() {
    return this.graphs[this.index];
  }

  get hierarchy() {
    return this.hierarchies[this.index];
  }

  get op() {
    return this.view.selection?.graph === this.index ? this.view.selection.op : null;
  }

  // Overlays apply to the main graph only.
  get graphOverlays() {
    return this.index === 0 ? this.overlays : [];
  }

  get shownOverlay() {
    return this.index === 0 ? this.overlay : undefined;
  }

  createToolbar() {
    const createOption = (value, label) => html("option", { value }, label);
    const changeOverlay = (event) => {
      this.view.memory.overlay = event.target.value;
      this.overlay = this.overlays.find(({ key }) => key === event.target.value);
      this.restyle();
    };
    this.colours = html("select", { "aria-label": "Colour by", onchange: changeOverlay }, createOption("", "Colour: op family"),
      this.overlays.map(({ key, title }) => createOption(key, `Colour: ${title}`)));
    this.colours.value = this.overlay?.key ?? "";
    this.chooser = html("select", { "aria-label": "Graph", onchange: (event) => this.open(+event.target.value) },
      this.graphs.map(({ name }, index) => createOption(index, `Graph ${index}: ${name}`)));
    this.back = createButton("◂ Back", "Back to the calling graph", () => this.leave());
    this.status = html("span", { class: "note", role: "status" });
    this.query = html("input", {
      type: "search",
      placeholder: "Find an op, block or tensor",
      "aria-label": "Find an op, block or tensor",
      oninput: () => this.search(true),
      onkeydown: (event) => event.key === "Enter" && !hasCommandModifier(event) && this.selectNextMatch(event.shiftKey ? -1 : 1),
    });
    this.blockButtons = html("span", { class: "group" },
      createButton("Open all", "Open all blocks", () => this.setAllBlocks(true)),
      createButton("Close all", "Close all blocks", () => this.setAllBlocks(false)));
    const viewButtons = html("span", { class: "group" },
      createButton("−", "Zoom out", () => this.viewport.zoomBy(0.8)),
      createButton("+", "Zoom in", () => this.viewport.zoomBy(1.25)),
      createButton("Fit", "Fit the whole graph", () => this.viewport.fit()),
      createDownloadButton("graph.svg", "SVG", () => this.exportSvg()));
    return html("div", { class: "toolbar" }, this.query, this.status, this.graphs.length > 1 && [this.back, this.chooser], this.colours,
      this.blockButtons, viewButtons);
  }

  show(index, query = "", position = undefined) {
    this.state.index = this.chooser.value = index;
    this.tensors = this.block = null;
    this.query.value = query;
    this.back.hidden = !this.state.callStack.length;
    this.colours.disabled = index > 0;
    this.blockButtons.hidden = !this.graph.blocks.length;
    this.opSearch = new OpSearch(this.graph, (op) => this.listLabels(op));
    this.drawing = this.hierarchy.createDrawing();
    // With blocks, the height has room for open ones, so that the page below does not move.
    const maxHeight = this.lanes ? 480 : 640;
    const minHeight = this.graph.blocks.length ? maxHeight - 60 : 200;
    this.viewport.element.style.setProperty("--height", `${clamp(this.drawing.height + 32, minHeight, maxHeight)}px`);
    this.state.position = this.viewport.show(this.drawing, position);
    this.search(false);
  }

  open(index) {
    this.state.callStack.push({ graph: this.index, op: this.op });
    this.show(index);
    this.select(null);
    this.viewport.surface.focus({ preventScroll: true });
  }

  enter() {
    if (this.block !== null) return this.toggleBlock(this.block);
    const [first] = Object.values(this.graph.ops[this.op]?.subgraphs ?? {});
    if (first !== undefined) this.open(first);
  }

  // Close the selected block or the one around the selection; at the top level, leave the subgraph.
  closeOrLeave() {
    const { hierarchy } = this;
    const block = hierarchy.getPath(this.block ?? hierarchy.opBlocks[this.op] ?? null).findLast((index) => hierarchy.openBlocks.has(index));
    if (block === undefined) this.leave();
    else this.toggleBlock(block);
  }

  leave() {
    const caller = this.state.callStack.pop();
    if (!caller) return;
    this.viewport.surface.focus({ preventScroll: true });
    this.show(caller.graph);
    this.select(caller.op);
  }

  redraw() {
    this.drawing = this.hierarchy.createDrawing();
    this.viewport.replaceDrawing(this.drawing);
  }

  // The block's corner stays under the pointer, unless more of the block can be shown by panning.
  toggleBlock(block) {
    const { hierarchy, viewport } = this;
    const [oldLeft, oldTop] = this.drawing.blocks.get(block);
    const wasOpen = hierarchy.openBlocks.delete(block);
    if (!wasOpen) hierarchy.openPath(block);
    this.drawing = hierarchy.createDrawing();
    const box = this.drawing.blocks.get(block);
    viewport.replaceDrawing(this.drawing, box[0] - oldLeft, box[1] - oldTop);
    viewport.reveal(box, false);
    if (wasOpen && this.isSelectionHidden) return this.selectBlock(block);
    this.inspect();
    this.restyle();
  }

  get isSelectionHidden() {
    return this.op !== null ? !this.drawing.ops.has(this.op) : this.block !== null && !this.drawing.blocks.has(this.block);
  }

  setAllBlocks(isOpen) {
    const { hierarchy } = this;
    hierarchy.openBlocks.clear();
    if (isOpen) for (const block of this.graph.blocks.keys()) hierarchy.openBlocks.add(block);
    this.drawing = hierarchy.createDrawing();
    this.state.position = this.viewport.show(this.drawing);
    if (this.isSelectionHidden) this.selectBlock(hierarchy.getPath(this.block ?? hierarchy.opBlocks[this.op])[0]);
    else this.followSelection();
  }

  select(op, tensors = null, block = null) {
    Object.assign(this, { tensors, block });
    this.view.select(op, this.index);
  }

  selectBlock(block) {
    this.select(null, null, block);
  }

  followSelection() {
    const { selection } = this.view;
    this.state.selection = selection;
    if (selection && selection.graph !== this.index) this.show(selection.graph);
    if (selection) this.tensors = this.block = null;
    if (selection || this.tensors || this.block !== null) this.viewport.keepPosition();
    const enclosingBlock = this.hierarchy.opBlocks[this.op] ?? this.graph.blocks[this.block]?.parent ?? null;
    const isRedrawn = this.hierarchy.openPath(enclosingBlock);
    if (isRedrawn) this.redraw();
    this.announceBlock();
    this.inspector.scrollTop = 0;
    this.inspect();
    this.restyle();
    const { ops, terminals, blocks } = this.drawing;
    if (isRedrawn) this.viewport.reveal(blocks.get(enclosingBlock));
    const box = ops.get(this.op) ?? terminals.get(this.tensors?.[0]) ?? blocks.get(this.block);
    if (box) this.viewport.reveal(box, this.block === null);
  }

  // Charts and the table of blocks mark the selected block, if it is in the main graph.
  announceBlock() {
    const block = this.index === 0 ? this.block : null;
    for (const row of this.blockRows) row.classList.toggle("selected", +row.dataset.block === block);
    this.view.dispatchEvent(new CustomEvent("block", { detail: new Set(block === null ? [] : this.hierarchy.listOps(block)) }));
  }

  inspect() {
    const content =
      this.op !== null ? describeOp(this, this.op) : this.block !== null ? describeBlock(this, this.block) : this.tensors && describeTensors(this, this.tensors);
    // The button in focus is about to go, and the notebook would take the next keys as commands.
    if (this.inspector.matches(":focus-within")) this.viewport.surface.focus({ preventScroll: true });
    this.inspector.hidden = !content && !this.guide;
    this.inspector.replaceChildren();
    if (!content) return populateElement(this.inspector, {}, [this.guide]);
    const [title, ...rest] = content;
    populateElement(this.inspector, {}, [html("header", {}, title, createButton("✕", "Close the side panel", () => this.select(null))), ...rest]);
  }

  // `kind` is "ops" or "blocks".
  getMeasure(kind) {
    return kind === "ops" ? this.shownOverlay : this.shownOverlay?.blocks;
  }

  getTone(kind, index) {
    return this.getMeasure(kind)?.tones[index] ?? this.graph[kind][index].tone;
  }

  // Return [box, tone] for each op, closed block and terminal.
  listOverviewNodes() {
    const { ops, blocks, terminals } = this.drawing;
    return [
      ...[...ops].map(([op, box]) => [box, this.getTone("ops", op)]),
      ...[...blocks].filter(([block]) => !this.hierarchy.openBlocks.has(block)).map(([block, box]) => [box, this.getTone("blocks", block)]),
      ...[...terminals.values()].map((box) => [box, "heat0"]),
    ];
  }

  // Return the box of `op`, or of the closed block that hides it.
  getVisibleBox(op) {
    return this.drawing.ops.get(op) ?? this.drawing.blocks.get(this.hierarchy.findHidingBlock(op));
  }

  restyle() {
    const entries = this.shownOverlay?.legend ?? this.familyLegend;
    this.legend.replaceChildren(...entries.map(([tone, label]) => html("span", tone ? { "data-tone": tone } : {}, label)));
    this.viewport.layer.classList.toggle("searching", this.query.value.trim() !== "");
    const markedOps = this.op === null ? [...this.matchingOps] : [...this.matchingOps, this.op];
    this.viewport.markedBoxes = new Set(markedOps.map((op) => this.getVisibleBox(op)).filter(Boolean));
    this.viewport.restyle();
  }

  applyOverlay(tile) {
    for (const node of tile.querySelectorAll("[data-op], [data-block]")) {
      const [kind, index] = node.dataset.op ? ["ops", node.dataset.op] : ["blocks", node.dataset.block];
      node.dataset.tone = this.getTone(kind, index);
      node.querySelector(".value").textContent = this.getMeasure(kind)?.labels[index] ?? "";
      node.classList.toggle("valued", Boolean(this.shownOverlay));
    }
  }

  decorate(tile) {
    this.applyOverlay(tile);
    for (const node of tile.querySelectorAll("[data-op], [data-block]")) {
      const { op, block } = node.dataset;
      node.classList.toggle("selected", op ? +op === this.op : +block === this.block);
      node.classList.toggle("found", op ? this.matchingOps.has(+op) : this.matchingBlocks.has(+block));
    }
    const owner = this.graph.ops[this.op] ?? this.graph.blocks[this.block];
    const touched = new Set(owner ? [...owner.inputs, ...owner.outputs] : this.tensors);
    for (const mark of tile.querySelectorAll("[data-tensor]")) {
      const isTouched = listMarkTensors(mark).some((tensor) => touched.has(tensor));
      mark.classList.toggle("selected", isTouched && !(owner && mark.matches(".terminal")));
    }
  }

  // The whole graph as it is opened and coloured, without the selection.
  exportSvg() {
    const { tiles, width, height } = this.drawing;
    const group = svg("g");
    group.innerHTML = tiles.map((tile) => tile.getMarkup()).join("");
    this.applyOverlay(group);
    return createSvgFile(new XMLSerializer().serializeToString(group), [0, 0, width + 4, height]);
  }

  handleClick(target) {
    const mark = target.closest("[data-op], [data-tensor], [data-block]");
    const { op, tensor, block } = mark?.dataset ?? {};
    if (target.closest(".toggle")) this.toggleBlock(+block);
    else this.select(op ? +op : null, tensor ? listMarkTensors(mark) : null, block ? +block : null);
  }

  // The first click may open the side panel or a block, which moves the node. So the second counts anywhere.
  handleDoubleClick(event) {
    if (event.detail < 2) {
      this.isNodeClicked = Boolean(event.target.closest(".node[data-op], [data-block]"));
      this.isToggleClicked = Boolean(event.target.closest(".toggle"));
    } else if (this.isNodeClicked) {
      event.stopPropagation();
      if (event.detail === 2 && !this.isToggleClicked) this.enter();
    }
  }

  setTooltip(target) {
    const mark = target.closest("[data-op], [data-tensor], [data-block]");
    if (!mark || mark.dataset.bundle) return;
    const { ops, tensors, blocks } = this.graph;
    const { type = "", scope, name } = ops[mark.dataset.op] ?? tensors[mark.dataset.tensor] ?? blocks[mark.dataset.block];
    mark.dataset.tip = `${type}\n${scope || name}`.trim();
  }

  listLabels(op) {
    const { hierarchy, graph } = this;
    const family = this.familyLegend.find(([tone]) => tone === graph.ops[op].tone)?.[1];
    const verdicts = this.graphOverlays.flatMap(({ tones, labels, legend }) =>
      tones[op].startsWith("heat") ? [] : [labels[op], legend.find(([tone]) => tone === tones[op])?.[1]]);
    return [family, ...verdicts, ...hierarchy.getPath(hierarchy.opBlocks[op]).map((block) => graph.blocks[block].name)];
  }

  search(isRevealing) {
    const { hierarchy } = this;
    const query = (this.state.query = this.query.value);
    const found = this.opSearch.findOps(query);
    this.matchingOps = new Set(found);
    this.matchingBlocks = new Set(found.flatMap((op) => hierarchy.getPath(hierarchy.opBlocks[op])));
    this.status.textContent = !query.trim() ? "" : found.length ? `${found.length.toLocaleString("en")} found · Enter selects` : "Nothing found";
    this.restyle();
    if (isRevealing && found.length) this.viewport.reveal(this.getVisibleBox(found[0]));
  }

  selectNextMatch(step) {
    const matchingOps = [...this.matchingOps];
    if (!matchingOps.length) return;
    const now = matchingOps.indexOf(this.op);
    const next = now < 0 ? 0 : (now + step + matchingOps.length) % matchingOps.length;
    this.status.textContent = `${next + 1} of ${matchingOps.length}`;
    this.select(matchingOps[next]);
  }

  // From an op, step through the ops in file order; from a block, through the blocks of its level.
  stepSelection(delta) {
    const { graph } = this;
    if (this.block === null) return this.selectClamped(this.op === null ? 0 : this.op + delta);
    const siblings = graph.levels[(graph.blocks[this.block].parent ?? -1) + 1].blocks.map(([block]) => block);
    this.selectBlock(siblings[clamp(siblings.indexOf(this.block) + delta, 0, siblings.length - 1)]);
  }

  selectClamped(op) {
    if (this.graph.ops.length) this.select(clamp(op, 0, this.graph.ops.length - 1));
  }

  handleKey(event) {
    if (isNotebookShortcut(event)) return;
    const actions = {
      "+": () => this.viewport.zoomBy(1.25),
      "=": () => this.viewport.zoomBy(1.25),
      "-": () => this.viewport.zoomBy(0.8),
      f: () => this.viewport.fit(),
      "/": () => this.query.focus(),
      Home: () => this.selectClamped(0),
      End: () => this.selectClamped(Infinity),
      Enter: () => this.enter(),
      Backspace: () => this.closeOrLeave(),
      Escape: () => this.select(null),
    };
    const action = ARROW_KEY_DELTAS[event.key] ? () => this.stepSelection(ARROW_KEY_DELTAS[event.key]) : actions[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}
