// Charts and tables: they select ops, and follow the selection.

const getRectGeometry = (rect) => ["x", "y", "width", "height"].map((key) => +rect.getAttribute(key));

// Parts of an <img> take no events, so it is replaced by its inline SVG.
function inlineChart(image) {
  const source = new TextDecoder().decode(decodeBase64(image.src.split(",")[1]));
  const chart = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
  chart.querySelector("style").remove();
  // A title would raise the browser's own tooltip over ours.
  for (const title of chart.querySelectorAll("title")) {
    title.parentNode.dataset.tip = title.textContent;
    title.remove();
  }
  chart.classList.add(...image.classList);
  populateElement(chart, { role: "img", "aria-label": image.alt }, []);
  image.replaceWith(chart);
}

// A column narrower than this many pixels is too hard to point at, so the peak's attracts the pointer.
const MIN_PEAK_WIDTH = 7;

// A track is a plot whose columns are the ops, in order.
async function mountTrack(view, track) {
  const { ops, tips } = await decodeJsonAttribute(track.dataset.track);
  const chart = track.closest(".picture");
  const peak = chart.querySelector(".peak");
  const [x, y, width, height] = getRectGeometry(track);
  const step = width / ops.length;
  const cursor = svg("rect", { class: "cursor", y, height, width: Math.max(step, 2), hidden: "" });
  const readout = html("p", { class: "readout" });

  const getColumnAt = (event) => {
    const { a: scale, e: offset } = track.getScreenCTM();
    const pointerX = (event.clientX - offset) / scale;
    const peakX = peak ? +peak.getAttribute("x") + step / 2 : NaN;
    const isAtPeak = Math.abs(pointerX - peakX) * scale <= MIN_PEAK_WIDTH / 2;
    return clamp(Math.floor(((isAtPeak ? peakX : pointerX) - x) / step), 0, ops.length - 1);
  };
  track.addEventListener("pointermove", (event) => (track.dataset.tip = tips[getColumnAt(event)]));
  if (track.closest("[data-unlinked]")) return;
  // The columns of the selected block, as one rectangle for each run of consecutive ones.
  const span = svg("path", { class: "span" });
  view.addEventListener("block", ({ detail: members }) => {
    const starts = [...ops.keys()].filter((column) => members.has(ops[column]) && !members.has(ops[column - 1]));
    const ends = [...ops.keys()].filter((column) => members.has(ops[column]) && !members.has(ops[column + 1]));
    span.setAttribute("d", starts.map((start, index) => `M${x + start * step} ${y}h${(ends[index] + 1 - start) * step}v${height}H${x + start * step}z`).join(""));
  });
  track.parentNode.append(span, cursor);
  if (!chart.closest(".lanes")) chart.parentNode.after(readout);
  chart.setAttribute("tabindex", 0);
  // A buffer spans columns, and a click on it selects the column's op like any other.
  chart.addEventListener("click", (event) => event.target.matches(".track, [data-last]") && view.select(ops[getColumnAt(event)]));
  chart.addEventListener("keydown", (event) => {
    if (!ARROW_KEY_DELTAS[event.key] || hasCommandModifier(event)) return;
    event.preventDefault();
    view.select(ops[clamp(ops.indexOf(view.mainOp) + ARROW_KEY_DELTAS[event.key], 0, ops.length - 1)]);
  });
  view.onSelection(() => {
    const column = ops.indexOf(view.mainOp);
    cursor.toggleAttribute("hidden", column < 0);
    cursor.setAttribute("x", x + column * step);
    readout.textContent = tips[column]?.replaceAll("\n", " · ") ?? "";
  });
}

// Make rows and marks select their data-op. A buffer is live from data-op to data-last.
function linkMarks(view, marks) {
  for (const mark of marks) if (!mark.dataset.last) mark.addEventListener("click", () => view.select(+mark.dataset.op));
  view.onSelection(() => {
    const op = String(view.mainOp);
    for (const mark of marks) {
      const selected = mark.classList.toggle("selected", mark.dataset.op === op);
      const rows = selected && mark.closest(".rows");
      if (rows) scrollToRow(rows, mark);
      mark.classList.toggle("live", +mark.dataset.op < +op && +op <= +mark.dataset.last);
    }
  });
}

// A slider over the trade-off of SRAM against cycles. On release it tells the kernel, if there is one.
async function mountBudget(view, container) {
  const { points, budget: initialBudget, maximum } = await decodeJsonAttribute(container.dataset.budget);
  // It may be past the slider's maximum.
  let budget = +(view.memory.budget ?? initialBudget);
  const slider = html("input", { type: "range", min: 0, max: maximum, value: budget, "aria-label": "SRAM budget in bytes" });
  const readout = html("output");
  const extent = container.querySelector(".extent");
  const [x, y, width, height] = getRectGeometry(extent);
  const line = svg("path", { class: "trace dashed limit", "data-tone": "bad" });
  container.querySelector(".limit")?.remove();
  extent.parentNode.append(line);
  // The thumb runs along the chart's own axis.
  new ResizeObserver(() => {
    const box = extent.getBoundingClientRect();
    slider.style.cssText = `margin-left: ${box.left - container.getBoundingClientRect().left - 8}px; width: ${box.width + 16}px`;
  }).observe(container.querySelector(".chart"));
  const findFittingIndex = () => points.findLastIndex(({ sram }) => sram <= budget);
  const show = () => {
    const selectedIndex = findFittingIndex();
    for (const layout of container.querySelectorAll(".layout")) {
      layout.querySelectorAll(".choice").forEach((dot, index) => dot.classList.toggle("selected", index === selectedIndex));
    }
    line.setAttribute("d", budget > maximum ? "" : `M${x + (width * budget) / maximum} ${y}v${height}`);
    const verdict = points[selectedIndex]?.description ?? `Nothing fits; the least is ${points[0].sram.toLocaleString("en")} bytes.`;
    readout.replaceChildren(html("b", {}, `SRAM budget: ${budget.toLocaleString("en")} bytes. `), verdict);
  };
  slider.addEventListener("input", () => {
    budget = +slider.value;
    show();
  });
  // A key moves to the next schedule, since one byte more changes nothing.
  slider.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    slider.value = points[clamp(findFittingIndex() + step, 0, points.length - 1)].sram;
    for (const type of ["input", "change"]) slider.dispatchEvent(new Event(type));
  });
  slider.addEventListener("change", () => {
    view.memory.budget = budget;
    if (findFittingIndex() >= 0) view.dispatchEvent(new CustomEvent("budget", { detail: points[findFittingIndex()].sram }));
  });
  container.append(html("label", { class: "budget" }, slider, readout));
  show();
}

// scrollIntoView would move the whole page as well.
function scrollToRow(rows, row) {
  const above = row.offsetTop - 2 * row.offsetHeight;
  rows.scrollTop = clamp(rows.scrollTop, above + 4 * row.offsetHeight - rows.clientHeight, above);
}

function mountDownload(container) {
  const { file, label, content } = container.dataset;
  container.replaceWith(createDownloadButton(file, label, () => decodeJsonAttribute(content)));
}

function mountTooltip(body) {
  const tooltip = html("div", { class: "tooltip", hidden: "" });
  body.append(tooltip);
  for (const type of ["pointerleave", "pointerdown"]) body.addEventListener(type, () => (tooltip.hidden = true));
  body.addEventListener("pointermove", (event) => {
    const tip = !event.buttons && event.target.closest("[data-tip]")?.dataset.tip;
    tooltip.hidden = !tip;
    if (!tip) return;
    tooltip.textContent = tip;
    const box = body.getBoundingClientRect();
    const above = event.clientY - box.top - tooltip.offsetHeight - 12;
    tooltip.style.left = `${clamp(event.clientX - box.left + 12, 0, box.width - tooltip.offsetWidth)}px`;
    tooltip.style.top = `${above < 0 ? event.clientY - box.top + 18 : above}px`;
  });
}
