// Small helpers. Text from a model only ever reaches the page as a text node.

const SVG = "http://www.w3.org/2000/svg";

function populateElement(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  element.append(...children.flat(3).filter((child) => child || child === 0));
  return element;
}

const html = (name, attributes = {}, ...children) => populateElement(document.createElement(name), attributes, children);
const svg = (name, attributes = {}, ...children) => populateElement(document.createElementNS(SVG, name), attributes, children);
const createButton = (label, title, onclick) => html("button", { type: "button", title, "aria-label": title, onclick }, label);
const hasCommandModifier = (event) => event.ctrlKey || event.metaKey || event.altKey;
const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

function decodeBase64(base64) {
  const characters = atob(base64);
  return new Uint8Array(characters.length).map((_, index) => characters.charCodeAt(index));
}

// The inverse of markup.encode_json_attribute.
function decodeJsonAttribute(base64) {
  const stream = new Blob([decodeBase64(base64)]).stream();
  return new Response(stream.pipeThrough(new DecompressionStream("deflate"))).json();
}

// `getContent` returns the file's text, or a promise of it.
function createDownloadButton(file, label, getContent) {
  return createButton(`↓ ${label}`, `Download ${file}`, async (event) => {
    event.preventDefault(); // or a table's <details> would collapse
    const href = URL.createObjectURL(new Blob([await getContent()]));
    html("a", { href, download: file }).click();
    URL.revokeObjectURL(href);
  });
}

// Return a standalone SVG file of the XML `content`. The template is assets.read_svg_file_template.
function createSvgFile(content, box) {
  const [x, y, width, height] = box.map(Math.round);
  return SVG_FILE_TEMPLATE.replace(/\$\{(\w+)\}/g, (_, name) => ({ x, y, width, height, content })[name]);
}

// How far each arrow key moves the selected op index.
const ARROW_KEY_DELTAS = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 };
