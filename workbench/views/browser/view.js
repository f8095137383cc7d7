// The element that holds one output. Its parts share one selection, and nothing with other outputs.

function getHostColorScheme() {
  const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
  if (vscodeThemeKind) return vscodeThemeKind.includes("light") ? "light" : "dark";
  return { true: "light", false: "dark" }[jpThemeLight] ?? "light dark";
}

// Whether a key is the notebook's, such as Ctrl+S or Shift+Enter. A text box keeps its editing keys.
function isNotebookShortcut(event) {
  const isTyping = event.composedPath()[0].matches("input[type=search]");
  if (isTyping) return hasCommandModifier(event) && ["s", "Enter"].includes(event.key);
  return hasCommandModifier(event) || (event.shiftKey && event.key === "Enter");
}

class WorkbenchView extends HTMLElement {
  selection = null;
  outputs = {};
  // Choices that a widget carries over to the view that replaces this one.
  memory = {};
  selectionListeners = [];
  applyTheme = () => {
    this.style.colorScheme = getHostColorScheme();
    this.dispatchEvent(new Event("theme"));
  };
  themeWatcher = new MutationObserver(this.applyTheme);
  systemTheme = matchMedia("(prefers-color-scheme: dark)");
  // JupyterLab ignores keys under this attribute. Without it, "d d" in a view would delete the cell.
  routeKey = (event) => event.target === this && this.toggleAttribute("data-lm-suppress-shortcuts", !isNotebookShortcut(event));

  connectedCallback() {
    window.addEventListener("keydown", this.routeKey, { capture: true });
    this.applyTheme();
    this.themeWatcher.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"] });
    this.systemTheme.addEventListener("change", this.applyTheme);
    // A widget is displayed with a plain copy, which is what a saved notebook keeps. One shows.
    const { copy } = this.dataset;
    if (copy && document.querySelector(`[data-live="${copy}"]`)) this.hidden = true;
    else this.mounted ??= this.mount();
  }

  disconnectedCallback() {
    window.removeEventListener("keydown", this.routeKey, { capture: true });
    this.themeWatcher.disconnect();
    this.systemTheme.removeEventListener("change", this.applyTheme);
  }

  async mount() {
    this.body = this.firstElementChild;
    const sheet = new CSSStyleSheet();
    sheet.replaceSync(STYLE);
    this.attachShadow({ mode: "open" }).adoptedStyleSheets = [sheet];
    this.shadowRoot.append(this.body);
    const queryAll = (selector) => [...this.body.querySelectorAll(selector)];
    queryAll("img.fluid").forEach(inlineChart);
    queryAll("[data-overlay]").forEach(mountOverlay);
    queryAll("[data-file]").forEach(mountDownload);
    linkMarks(this, queryAll("[data-op]:not([data-unlinked] *)"));
    mountTooltip(this.body);
    for (const section of queryAll("details[id]")) {
      section.open = this.memory[`#${section.id}`] ?? false;
      section.addEventListener("toggle", () => (this.memory[`#${section.id}`] = section.open));
    }
    // A fragment link does not look inside a shadow root.
    for (const link of queryAll("nav a")) {
      link.addEventListener("click", () => this.shadowRoot.getElementById(link.hash.slice(1)).scrollIntoView());
    }
    if (this.dataset.outputs) this.outputs = await decodeJsonAttribute(this.dataset.outputs);
    await Promise.all([
      ...queryAll("[data-track]").map((track) => mountTrack(this, track)),
      ...queryAll("[data-budget]").map((container) => mountBudget(this, container)),
      ...queryAll("[data-graph]").map(async (container) => new GraphPanel(this, container, await decodeJsonAttribute(container.dataset.graph))),
    ]);
    this.dataset.ready = "";
    this.dispatchEvent(new Event("ready"));
  }

  // The selected op's index, if it is in the main graph, which is all that charts know.
  get mainOp() {
    return this.selection?.graph === 0 ? this.selection.op : null;
  }

  onSelection(listener) {
    this.selectionListeners.push(listener);
    if (this.selection) listener();
  }

  select(op, graph = 0) {
    this.selection = op === null ? null : { graph, op };
    for (const listener of this.selectionListeners) listener();
    this.dispatchEvent(new CustomEvent("selection", { detail: this.selection }));
  }

  setOutput(op, output) {
    this.outputs[op] = output;
    if (op === this.mainOp) this.dispatchEvent(new Event("output"));
  }
}

if (!customElements.get(ELEMENT)) customElements.define(ELEMENT, WorkbenchView);
