// A graph's drawing for a set of open blocks. Python has laid out every level, and views/graph/shifts.py
// describes the formulas that are evaluated here.

const NODE_HEIGHT = 34;

class BlockHierarchy {
  constructor(graph, openBlocks) {
    Object.assign(this, { graph, openBlocks: new Set(openBlocks) });
    // The innermost block around each op, or null.
    this.opBlocks = [];
    graph.levels.forEach((level, index) => level.ops.forEach(([op]) => (this.opBlocks[op] = index ? index - 1 : null)));
  }

  // Return `block` and those around it, outermost first.
  getPath(block) {
    return block === null ? [] : [...this.getPath(this.graph.blocks[block].parent), block];
  }

  listOps(block) {
    const { ops, blocks } = this.graph.levels[block + 1];
    return [...ops.map(([op]) => op), ...blocks.flatMap(([child]) => this.listOps(child))];
  }

  // Open `block` and those around it. Return whether any was closed.
  openPath(block) {
    const closed = this.getPath(block).filter((index) => !this.openBlocks.has(index));
    for (const index of closed) this.openBlocks.add(index);
    return closed.length > 0;
  }

  // Return the closed block that hides `op`, if there is one.
  findHidingBlock(op) {
    return this.getPath(this.opBlocks[op]).find((block) => !this.openBlocks.has(block));
  }

  evaluateLevel(level) {
    const children = level.blocks.map(([block]) => this.openBlocks.has(block) && this.evaluateLevel(this.graph.levels[block + 1]));
    const growths = children.flatMap((child, index) => (child ? [(child.width - level.blocks[index][3] + 1) >> 1, child.height - NODE_HEIGHT] : [0, 0]));
    const values = [0, ...growths];
    for (const formula of level.formulas) {
      values.push(Math.max(...formula.map(([constant, ...indices]) => indices.reduce((sum, index) => sum + values[index], constant))));
    }
    const resolve = ([constant, shift]) => constant + values[shift];
    return { level, children, values, resolve, width: resolve(level.width), height: resolve(level.height) };
  }

  // A box is [left, top, width, height]. A tile's markup is made only once the tile is visible.
  createDrawing() {
    const root = this.evaluateLevel(this.graph.levels[0]);
    const drawing = { width: root.width || 1, height: root.height, start: root.resolve(root.level.start), tiles: [], ops: new Map(), terminals: new Map(), blocks: new Map() };
    const addLevel = ({ level, children, values, resolve }, x, y) => {
      const getBox = ([, left, top, width]) => [x + resolve(left), y + resolve(top), width, NODE_HEIGHT];
      const addTile = (bounds, template) => {
        const fill = () => template.replace(/<(\d+)\+(-?\d+)>/g, (_, shift, constant) => resolve([+constant, shift]));
        drawing.tiles.push({ bounds, getMarkup: () => `<g transform="translate(${x} ${y})">${fill()}</g>` });
      };
      const [extraWidth, extraHeight] = [values[level.width[1]], values[level.height[1]]];
      for (const [left, top, right, bottom, template] of level.tiles) addTile([x + left, y + top, x + right + extraWidth, y + bottom + extraHeight], template);
      for (const kind of ["ops", "terminals"]) for (const node of level[kind]) drawing[kind].set(node[0], getBox(node));
      level.blocks.forEach((node, index) => {
        const [child, [left, top, width, height]] = [children[index], getBox(node)];
        const box = child ? [left - values[2 * index + 1], top, child.width, child.height] : [left, top, width, height];
        drawing.blocks.set(node[0], box);
        if (child) addLevel(child, box[0], box[1]);
        else addTile([left, top - 14, left + width + 4, top + height + 4], level.closed_blocks[index]);
      });
    };
    addLevel(root, 0, 0);
    return drawing;
  }
}
