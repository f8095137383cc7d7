// The function behind browser.find_layout_problems. It measures what Chromium rendered.
({ scope, ignore }) => {
  const MIN_FONT_SIZE = 11;
  const TOLERANCE = 1; // pixels
  // A longer run of characters, such as a hash or a tensor's name, may have to be broken.
  const MAX_WORD_LENGTH = 24;
  const problems = new Set();
  const report = (fault, node) => problems.add(`${fault}: "${node.textContent.trim().slice(0, 60)}"`);
  const getParent = (element) => element.parentElement ?? element.getRootNode().host;
  const measureRange = (node, start = 0, end = node.length) => {
    const range = new Range();
    range.setStart(node, start);
    range.setEnd(node, end);
    return [...range.getClientRects()].filter(({ width }) => width > 0);
  };

  function* iterateTextNodes(node) {
    if (node.nodeType === Node.TEXT_NODE && node.data.trim()) yield node;
    if (node.nodeType !== Node.ELEMENT_NODE || node.matches("style, script, title, option") || (ignore && node.matches(ignore))) return;
    if (getComputedStyle(node).display === "none") return;
    for (const child of (node.shadowRoot ?? node).childNodes) yield* iterateTextNodes(child);
  }

  function getScale(element) {
    if (element instanceof SVGElement) {
      const { a, b, c, d } = element.getScreenCTM();
      return Math.min(Math.hypot(a, b), Math.hypot(c, d));
    }
    let scale = element.currentCSSZoom;
    for (let each = element; each; each = getParent(each)) {
      const { a, b } = new DOMMatrix(getComputedStyle(each).transform);
      scale *= Math.hypot(a, b);
    }
    return scale;
  }

  function checkWords(node) {
    for (const { 0: word, index } of node.data.matchAll(/[\p{L}\p{N}_]+(?:[.,]\p{N}+)*/gu)) {
      const rows = measureRange(node, index, index + word.length).map(({ top }) => Math.round(top));
      if (word.length <= MAX_WORD_LENGTH && new Set(rows).size > 1) report(`"${word}" is broken`, node);
    }
  }

  // Text may be cut off only by an element that scrolls, or that shows an ellipsis.
  function checkOverflow(node, rects) {
    const right = Math.max(...rects.map((rect) => rect.right));
    for (let each = node.parentElement; each; each = getParent(each)) {
      const { overflowX, textOverflow } = getComputedStyle(each);
      if (["auto", "scroll"].includes(overflowX) || textOverflow === "ellipsis") return;
      const isBoundary = overflowX !== "visible" || each.matches(".workbench");
      if (isBoundary && right > each.getBoundingClientRect().right + TOLERANCE) return report("overflows", node);
    }
  }

  function checkLabels(picture, labels) {
    const bounds = picture.getBoundingClientRect();
    const boxes = [...labels].map((label) => [label, label.getBoundingClientRect()]);
    for (const [index, [label, box]] of boxes.entries()) {
      const excess = Math.max(bounds.left - box.left, box.right - bounds.right, bounds.top - box.top, box.bottom - bounds.bottom);
      // The graph's viewport pans, so its edges cut labels by design.
      if (excess > TOLERANCE && !picture.matches(".viewport")) report("clipped", label);
      for (const [other, otherBox] of boxes.slice(0, index)) {
        const width = Math.min(box.right, otherBox.right) - Math.max(box.left, otherBox.left);
        const height = Math.min(box.bottom, otherBox.bottom) - Math.max(box.top, otherBox.top);
        // The bounding box of slanted text says little, and a line box has leading above and below.
        const isSlanted = [label, other].some((text) => Math.abs(text.getScreenCTM().b) > 0.01);
        if (width > TOLERANCE && height > 2 * TOLERANCE && !isSlanted) report(`overlaps "${other.textContent}"`, label);
      }
    }
  }

  const labelsByPicture = new Map();
  let textCount = 0;
  for (const root of document.querySelectorAll(scope)) {
    for (const node of iterateTextNodes(root)) {
      const element = node.parentElement;
      const rects = measureRange(node);
      if (!element || !rects.length || !element.checkVisibility({ visibilityProperty: true })) continue;
      // The content of a closed <details> has boxes, but is not painted.
      if (element.matches("details:not([open])")) continue;
      textCount += 1;
      const size = parseFloat(getComputedStyle(element).fontSize) * getScale(element);
      if (size < MIN_FONT_SIZE - 0.01) report(`${size.toFixed(1)} px`, node);
      const label = element.closest("text");
      if (label) {
        let picture = label.ownerSVGElement;
        while (picture.ownerSVGElement) picture = picture.ownerSVGElement;
        labelsByPicture.set(picture, (labelsByPicture.get(picture) ?? new Set()).add(label));
      } else {
        if (rects.length > 1) checkWords(node);
        checkOverflow(node, rects);
      }
    }
  }
  for (const [picture, labels] of labelsByPicture) checkLabels(picture, labels);
  if (!textCount) problems.add(`no text is rendered in "${scope}"`);
  const { scrollWidth, clientWidth } = document.documentElement;
  if (scrollWidth > clientWidth) problems.add(`the page is ${scrollWidth} px wide in a window of ${clientWidth} px`);
  return [...problems];
};
