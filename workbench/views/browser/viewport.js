// A viewport onto a drawing: pan, zoom, an overview, and only the visible tiles.

// At this zoom, the smallest text is 11 px.
const READABLE_ZOOM = 1;
const MIN_ZOOM = 0.08;
const REVEAL_MARGIN = 12;
const START_HALF_WIDTH = 110; // of the topmost node, with a margin

class Viewport {
  shown = new Map();
  markedBoxes = [];

  // `panel.decorate(tile)` restyles a tile that becomes visible; `panel.listOverviewNodes()` fills the overview.
  constructor(panel) {
    this.panel = panel;
    this.layer = svg("g");
    this.surface = svg("svg", { class: "picture viewport", tabindex: 0, role: "application" }, this.layer);
    this.overview = html("canvas", { class: "overview", role: "img", "aria-label": "Overview of the whole graph" });
    this.element = html("div", { class: "canvas" }, this.surface, this.overview);
    this.addListeners();
    new ResizeObserver(() => this.drawing && this.update()).observe(this.element);
  }

  get size() {
    const { width, height } = this.surface.getBoundingClientRect();
    return [width, height];
  }

  // Return the position, which is updated in place. Until it `isMoved`, it follows the viewport's size.
  show(drawing, position = { x: 0, y: 0, zoom: READABLE_ZOOM, isMoved: false }) {
    Object.assign(this, { drawing, position: { ...position }, backdrop: null, markedBoxes: [] });
    this.shown.clear();
    this.layer.replaceChildren();
    this.update();
    return this.position;
  }

  // Show `drawing` at the current zoom, offset by (x, y). The caller then reveals a box, which paints it.
  replaceDrawing(drawing, x = 0, y = 0) {
    const { position } = this;
    Object.assign(position, { x: position.x + x, y: position.y + y, isMoved: true });
    Object.assign(this, { drawing, backdrop: null });
    this.shown.clear();
    this.layer.replaceChildren();
  }

  get fittingZoom() {
    const { clientWidth: width, clientHeight: height } = this.element;
    return clamp(Math.min(width / this.drawing.width, height / this.drawing.height), MIN_ZOOM, 1.1);
  }

  fit() {
    this.zoomBy(this.fittingZoom / this.position.zoom);
    const [width, height] = this.visibleSize;
    Object.assign(this.position, { x: (this.drawing.width - width) / 2, y: (this.drawing.height - height) / 2 });
    this.update();
  }

  // Keep the zoom and the position when the side panel opens or closes.
  keepPosition() {
    this.position.isMoved ||= this.size[0] > 0;
  }

  zoomBy(factor, [x, y] = this.size.map((length) => length / 2)) {
    const { position } = this;
    const zoom = clamp(position.zoom * factor, Math.min(this.fittingZoom, 0.5), 3);
    position.x += x / position.zoom - x / zoom;
    position.y += y / position.zoom - y / zoom;
    Object.assign(position, { zoom, isMoved: true });
    this.update();
  }

  panBy(x, y) {
    const { position } = this;
    Object.assign(position, { x: position.x + x / position.zoom, y: position.y + y / position.zoom, isMoved: true });
    this.update();
  }

  // Pan until `box` is visible: to the centre, or else by the least distance. Of a large box, show the start.
  reveal([left, top, boxWidth, boxHeight], isCentering = true) {
    const { position } = this;
    if (!position.isMoved) this.update();
    this.keepPosition();
    if (isCentering && position.zoom < 0.45) position.zoom = READABLE_ZOOM;
    const [width, height] = this.size.map((length) => length / position.zoom);
    const getOffset = (offset, visibleLength, start, length) => {
      if (start >= offset && start + length <= offset + visibleLength) return offset;
      const offsetAtEnd = start + length + REVEAL_MARGIN - visibleLength;
      return Math.min(start - REVEAL_MARGIN, isCentering ? start + (length - visibleLength) / 2 : Math.max(offset, offsetAtEnd));
    };
    Object.assign(position, { x: getOffset(position.x, width, left, boxWidth), y: getOffset(position.y, height, top, boxHeight) });
    this.update();
  }

  update() {
    if (!this.size[0]) return;
    const { drawing, position } = this;
    if (!position.isMoved) {
      const zoom = Math.max(this.fittingZoom, READABLE_ZOOM);
      const visibleWidth = this.size[0] / zoom;
      const isStartVisible = drawing.start + START_HALF_WIDTH < visibleWidth;
      Object.assign(position, { zoom, x: isStartVisible ? 0 : drawing.start - visibleWidth / 2, y: 0 });
    }
    const { zoom } = position;
    this.overview.hidden = zoom <= this.fittingZoom + 0.001 && zoom > MIN_ZOOM;
    const [width, height] = this.size.map((length) => length / zoom);
    // A drawing with room to spare starts in the middle, and then moves only to stay whole.
    const clampOffset = (offset, visibleLength, totalLength) => {
      const excess = totalLength - visibleLength;
      return excess > 0 ? clamp(offset, 0, excess) : position.isMoved ? clamp(offset, excess, 0) : excess / 2;
    };
    const x = (position.x = clampOffset(position.x, width, drawing.width));
    const y = (position.y = clampOffset(position.y, height, drawing.height));
    this.layer.setAttribute("transform", `scale(${zoom}) translate(${-x} ${-y})`);
    this.layer.classList.toggle("distant", zoom < 0.3);
    this.surface.classList.toggle("tall", drawing.height > height + NODE_HEIGHT);
    for (const tile of drawing.tiles) {
      const [left, top, right, bottom] = tile.bounds;
      const isVisible = right > x && left < x + width && bottom > y && top < y + height;
      if (isVisible && !this.shown.has(tile)) {
        const group = svg("g");
        group.innerHTML = tile.getMarkup();
        this.panel.decorate(group);
        this.shown.set(tile, this.layer.appendChild(group));
      } else if (!isVisible && this.shown.has(tile)) {
        this.shown.get(tile).remove();
        this.shown.delete(tile);
      }
    }
    this.visibleSize = [width, height];
    this.overviewSize = [this.overview.clientWidth, this.overview.clientHeight];
    this.paintOverview();
  }

  restyle() {
    this.panel.decorate(this.layer);
    this.backdrop = null;
    // JupyterLab hides the page while its theme changes, so this goes by the last sizes known.
    if (this.visibleSize) this.paintOverview();
  }

  paintOverview() {
    const { overview, drawing, position, visibleSize: [visibleWidth, visibleHeight] } = this;
    const [width, height] = this.overviewSize.map((length) => Math.round(length * devicePixelRatio));
    if (!width || !height) return;
    const [across, down] = [width / drawing.width, height / drawing.height];
    const drawBox = (context, [left, top, boxWidth, boxHeight], minSize) =>
      context.fillRect(left * across, top * down, Math.max(boxWidth * across, minSize), Math.max(boxHeight * down, minSize));
    if (this.backdrop?.width !== width) {
      this.backdrop = new OffscreenCanvas(width, height);
      this.colours = new Map();
      const context = this.backdrop.getContext("2d");
      for (const [box, tone] of this.panel.listOverviewNodes()) {
        context.fillStyle = this.resolveColor(tone);
        drawBox(context, box, 1);
      }
    }
    Object.assign(overview, { width, height });
    const context = overview.getContext("2d");
    const visibleBox = [Math.max(position.x * across, 1), Math.max(position.y * down, 1)];
    visibleBox.push(clamp(visibleWidth * across, 4, width - 2), clamp(visibleHeight * down, 4, height - 2));
    context.globalAlpha = 0.5;
    context.drawImage(this.backdrop, 0, 0);
    context.globalAlpha = 1;
    context.drawImage(this.backdrop, ...visibleBox, ...visibleBox);
    context.fillStyle = context.strokeStyle = getComputedStyle(overview).color;
    for (const box of this.markedBoxes) drawBox(context, box, 3 * devicePixelRatio);
    context.strokeRect(...visibleBox);
  }

  // A canvas cannot use CSS variables, so resolve a tone through the style sheet.
  resolveColor(tone) {
    if (!this.colours.has(tone)) {
      const strength = tone.startsWith("heat") ? "calc(var(--mix) + 18%)" : "75%";
      const probe = html("i", { "data-tone": tone, style: `color: color-mix(in srgb, var(--tone) ${strength}, var(--paper))` });
      this.colours.set(tone, getComputedStyle(this.element.appendChild(probe)).color);
      probe.remove();
    }
    return this.colours.get(tone);
  }

  addListeners() {
    const { surface, overview } = this;
    let travel = 0;
    let last = null;
    surface.addEventListener("pointerdown", (event) => ([travel, last] = [0, event]));
    surface.addEventListener("pointermove", (event) => {
      if (!last || event.buttons !== 1) return;
      const [x, y] = [last.clientX - event.clientX, last.clientY - event.clientY];
      last = event;
      travel += Math.hypot(x, y);
      if (travel < 5) return;
      surface.setPointerCapture(event.pointerId);
      this.panBy(x, y);
    });
    surface.addEventListener("pointerup", () => (last = null));
    surface.addEventListener("click", (event) => travel >= 5 && event.stopImmediatePropagation());
    surface.addEventListener("wheel", (event) => this.handleWheel(event), { passive: false });

    const centerOnPointer = (event) => {
      if (event.buttons !== 1) return;
      overview.setPointerCapture(event.pointerId);
      const [width, height] = this.size;
      const { position } = this;
      position.x = (event.offsetX / overview.clientWidth) * this.drawing.width - width / position.zoom / 2;
      position.y = (event.offsetY / overview.clientHeight) * this.drawing.height - height / position.zoom / 2;
      this.panBy(0, 0);
    };
    overview.addEventListener("pointerdown", centerOnPointer);
    overview.addEventListener("pointermove", centerOnPointer);
  }

  // The page handles the wheel, unless it zooms or the drawing can pan in that direction.
  handleWheel(event) {
    const getOffsets = () => [this.position.x, this.position.y].join();
    const before = getOffsets();
    const [width, height] = this.visibleSize;
    const pan = (x, y) => this.panBy(width < this.drawing.width ? x : 0, height < this.drawing.height ? y : 0);
    const zooms = event.ctrlKey || event.metaKey;
    const { left, top } = this.surface.getBoundingClientRect();
    if (zooms) this.zoomBy(Math.exp(-clamp(event.deltaY, -30, 30) / 150), [event.clientX - left, event.clientY - top]);
    else if (event.shiftKey) pan(event.deltaX + event.deltaY, 0);
    else pan(event.deltaX, event.deltaY);
    if (zooms || before !== getOffsets()) event.preventDefault();
  }
}
