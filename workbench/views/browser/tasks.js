// Predictions over a photograph: the threshold slider, and labels that do not cover each other.

// Gives each label the first free corner of its box. One that has none shows on hover.
function layOutBoxLabels(frame) {
  const bounds = frame.getBoundingClientRect();
  const boxes = [...frame.querySelectorAll(".box")].filter((box) => box.style.display !== "none");
  const sizes = boxes.map((box) => [box.getBoundingClientRect(), box.firstElementChild.getBoundingClientRect()]);
  const taken = [];
  for (const [index, [box, { width, height }]] of sizes.entries()) {
    const corners = [box.top - height, box.bottom, box.top, box.bottom - height].flatMap((top) =>
      [box.left, box.right - width].map((left) => ({
        left: clamp(left, bounds.left, bounds.right - width),
        top: clamp(top, bounds.top, bounds.bottom - height),
        width,
      })));
    const free = corners.find((a) => taken.every((b) => Math.abs(a.top - b.top) >= height || a.left >= b.left + b.width || b.left >= a.left + a.width));
    if (free) taken.push(free);
    const { left, top } = free ?? corners[0];
    const { clientLeft, clientTop, firstElementChild: label } = boxes[index];
    label.style.inset = `${top - box.top - clientTop}px auto auto ${left - box.left - clientLeft}px`;
    label.style.visibility = free ? "" : "hidden";
  }
}

// Shows what one side has at `threshold`, and returns its count as text.
function applyThreshold(side, threshold) {
  const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
  const skeleton = side.querySelector(".skeleton");
  if (!skeleton) {
    for (const box of threshold === null ? [] : side.children) {
      box.style.display = +box.dataset.low <= threshold && threshold <= +box.dataset.high ? "" : "none";
    }
    return formatCount([...side.children].filter((box) => box.style.display !== "none").length, "detection");
  }
  const [header, content] = skeleton.src.split(",");
  const drawing = new DOMParser().parseFromString(atob(content), "image/svg+xml");
  if (threshold !== null) {
    for (const group of drawing.querySelectorAll("[data-score]")) {
      group.setAttribute("display", +group.dataset.score >= threshold ? "inline" : "none");
    }
    skeleton.src = `${header},${btoa(new XMLSerializer().serializeToString(drawing))}`;
  }
  return formatCount(drawing.querySelectorAll(".joint:not([display=none])").length, "keypoint");
}

function mountOverlay(overlay) {
  const frame = overlay.firstElementChild;
  new ResizeObserver(() => layOutBoxLabels(frame)).observe(frame);
  const initial = overlay.dataset.threshold;
  if (initial === undefined) return;
  const readout = html("output");
  // With null, it keeps what was rendered, whose threshold need not be a position of the slider.
  const update = (threshold) => {
    const counts = [...frame.querySelectorAll("[data-side]")].map((side) =>
      applyThreshold(side, threshold) + (side.dataset.side && ` from ${side.dataset.side}`));
    readout.textContent = `Score ≥ ${threshold?.toFixed(2) ?? initial}: ${counts.join(", ")}`;
    layOutBoxLabels(frame);
  };
  const slider = html("input", { type: "range", min: 0.05, max: 0.95, step: 0.05, value: initial, oninput: () => update(+slider.value) });
  overlay.append(html("label", { class: "threshold" }, "Threshold", slider, readout));
  update(null);
}
