// Appended to the views' script to form one module. Draws a panel and syncs it with the kernel. See live.py.

const REMOVAL_DELAY_MS = 500; // moving a cell also disconnects its outputs, briefly
const STOPPED_KERNEL_STATUSES = ["restarting", "autorestarting", "terminating", "dead"];
// Each panel evaluates this module anew, but an element is defined once for the page.
const sessions = (globalThis.workbenchPanelSessions ??= new Map());

// Returns a control's element, and a function that applies the kernel's state to it.
function createControl({ kind, label, options = [], min = 0, max = 0 }, submit) {
  if (kind === "button") {
    let clickCount = 0;
    const button = html("button", { type: "button", onclick: () => submit(++clickCount) });
    const update = (state) => ([button.textContent, clickCount] = [state.label, state.value]);
    return { element: button, update };
  }
  const input = kind === "select"
    ? html("select", {}, options.map((value) => html("option", { value }, value)))
    : html("input", kind === "checkbox" ? { type: kind } : { type: kind, min, max });
  const property = { select: "value", checkbox: "checked" }[kind] ?? "valueAsNumber";
  const readout = kind === "range" && html("output");
  const updateReadout = () => readout && (readout.textContent = input.value);
  input.setAttribute("aria-label", label);
  input.addEventListener("input", () => {
    updateReadout();
    if (kind === "number" && input.value && input.validity.valid) submit(input.valueAsNumber);
  });
  input.addEventListener("change", () => {
    if (kind === "number") input.value = clamp(Math.round(input.valueAsNumber || min), min, max);
    submit(input[property]);
  });
  const caption = html("span", {}, label);
  const element = html("label", {}, kind === "checkbox" ? [input, caption] : [caption, input, readout]);
  const update = ({ value, hidden }) => {
    element.hidden = hidden;
    if (!input.matches(":active")) input[property] = value;
    updateReadout();
  };
  return { element, update };
}

// The controls and the views in one output.
class LivePanel {
  memory = {};
  views = [];
  parts = [];

  constructor(session, host) {
    Object.assign(this, { session, host, model: session.model });
    this.controls = this.model.get("controls").map((state, index) => createControl(state, (value) => session.submit({ type: "control", index, value })));
    this.status = html("p", { role: "status" });
    const elements = this.controls.map(({ element }) => element);
    // Checkboxes wrap to the next line together.
    const checkboxes = elements.filter((element) => element.querySelector("[type=checkbox]"));
    if (checkboxes.length) elements.splice(elements.indexOf(checkboxes[0]), checkboxes.length, html("div", { role: "group" }, checkboxes));
    this.fieldset = html("fieldset", { class: "controls" }, elements, this.status);
    const toolbar = html(ELEMENT, {}, html("div", { class: "workbench" }, html("style", {}, PANEL_STYLE), this.fieldset));
    this.body = html("div", { "data-live": session.key });
    host.replaceChildren(toolbar, this.body);
    this.update();
  }

  get copies() {
    return document.querySelectorAll(`[data-copy="${this.session.key}"]`);
  }

  update() {
    const { model, session } = this;
    for (const copy of this.copies) copy.hidden = true;
    // Until the kernel has handled a change, the views are of other settings than the controls show.
    this.body.style.opacity = session.pendingCount ? 0.35 : "";
    if (!session.pendingCount) model.get("controls").forEach((state, index) => this.controls[index].update(state));
    const isError = model.get("is_error") && !session.pendingCount;
    this.status.className = isError ? "problem" : "note";
    this.status.textContent = (model.get("is_error") === isError && model.get("status")) || (session.pendingCount ? "Waiting for the kernel…" : "");
    model.get("parts").forEach((part, index) => part === this.parts[index] || this.replaceView(part, index));
  }

  // The last view holds the graph, and so the selection.
  updateSelection() {
    const view = this.views.at(-1);
    const [graph, op] = this.model.get("selection") ?? [0, null];
    const isUnchanged = op === null ? !view.selection : view.selection?.op === op && view.selection.graph === graph;
    if (!isUnchanged) view.select(op, graph);
  }

  updateOutput() {
    const { op, output } = this.model.get("output");
    if (output) this.views.at(-1).setOutput(op, output);
  }

  replaceView(part, index) {
    const { body, model } = this;
    const previous = this.views[index];
    const isSliding = previous?.shadowRoot?.activeElement?.matches(".budget input");
    const template = html("template");
    template.innerHTML = part;
    const view = Object.assign(document.importNode(template.content.firstElementChild, true), { memory: this.memory });
    [this.views[index], this.parts[index]] = [view, part];
    if (index === model.get("parts").length - 1) {
      this.updateSelection();
      this.updateOutput();
    }
    view.addEventListener("selection", ({ detail }) => {
      model.set("selection", detail && [detail.graph, detail.op]);
      model.save_changes();
    });
    view.addEventListener("budget", ({ detail }) => this.session.submit({ type: "budget", value: detail }));
    // Keep the height while the new view mounts, or the notebook would jump.
    body.style.minHeight = `${body.offsetHeight}px`;
    view.addEventListener("ready", () => {
      if (this.views.every((each) => "ready" in each.dataset)) body.style.minHeight = "";
      if (isSliding) view.shadowRoot.querySelector(".budget input")?.focus({ preventScroll: true });
    });
    if (previous) previous.replaceWith(view);
    else body.append(view);
  }

  // The static copy takes over, since it has every op's output and says that the controls are inactive.
  deactivate() {
    this.model.get("controls").forEach((state, index) => this.controls[index].update(state));
    this.fieldset.disabled = true;
    // A page that was reloaded gets no updates of the copy, which is then older than these views.
    const copies = [...this.copies].filter((copy) => +copy.dataset.revision === this.model.get("revision"));
    Object.assign(this.status, { className: "note", textContent: copies.length ? "" : INACTIVE_TEXT });
    this.body.style.opacity = "";
    if (copies.length) this.body.remove();
    for (const copy of copies) {
      Object.assign(copy, { hidden: false, memory: this.memory });
      const [graph, op] = this.model.get("selection") ?? [0, null];
      copy.select(op, graph);
      copy.mounted ??= copy.mount();
    }
  }
}

// One panel's connection to the kernel, for any number of outputs.
class PanelSession {
  panels = new Map();
  pendingCount = 0;

  constructor(model) {
    Object.assign(this, { model, key: model.get("key") });
    const forward = (method) => () => this.panels.forEach((panel) => panel[method]());
    this.update = forward("update");
    model.on("change:parts change:controls change:status change:is_error", this.update);
    model.on("change:selection", forward("updateSelection"));
    model.on("change:output", forward("updateOutput"));
    model.on("msg:custom", () => {
      this.pendingCount = Math.max(this.pendingCount - 1, 0);
      this.update();
    });
    model.on("comm:close", () => this.close());
    const kernel = model.widget_manager?.kernel;
    kernel?.statusChanged?.connect((_, status) => STOPPED_KERNEL_STATUSES.includes(status) && this.close());
    kernel?.disposed?.connect(() => this.close());
    sessions.set(this.key, this);
    for (const host of document.querySelectorAll(`workbench-panel[data-key="${this.key}"]`)) this.attach(host);
    model.send({ type: "connected" });
  }

  attach(host) {
    this.panels.set(host, host.panel?.session === this ? host.panel : (host.panel = new LivePanel(this, host)));
    this.update();
  }

  detach(host) {
    this.panels.delete(host);
    setTimeout(() => !this.panels.size && sessions.get(this.key) === this && this.model.send({ type: "removed" }), REMOVAL_DELAY_MS);
  }

  submit(message) {
    this.pendingCount++;
    this.model.send(message);
    this.update();
  }

  close() {
    if (sessions.get(this.key) === this) sessions.delete(this.key);
    for (const panel of this.panels.values()) panel.deactivate();
    this.panels.clear();
  }
}

class PanelHost extends HTMLElement {
  connectedCallback() {
    sessions.get(this.dataset.key)?.attach(this);
  }

  disconnectedCallback() {
    sessions.get(this.dataset.key)?.detach(this);
  }
}

if (!customElements.get("workbench-panel")) customElements.define("workbench-panel", PanelHost);

function initialize({ model }) {
  // A model that was restored from a notebook's saved widget state has no kernel.
  Promise.resolve(model.widget_manager?.get_model?.(model.get("key"))).then((widget) => widget?.comm_live === false || new PanelSession(model));
}

export default { initialize, render() {} };
