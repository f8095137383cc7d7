"""Models for testing views, and parsers of the HTML that views return."""

import base64
import json
import re
import zlib
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np

import workbench as wb
from workbench.graph import Graph, Network, Op, Tensor

# No slash or semicolon in the first, since a node shows only part of such a name.
MARKUP_NAMES = [
    "<img src=x onerror=alert(1)>",
    "</script><script>alert(2)</script>",
    "=cmd|' \"quoted\" & co'!A1",
    "$\\frac{a}{b}$ and $x$",
]


def make_markup_named_model(name="mobilenet.tflite"):
    """The sample, with markup for its own name and every op's, tensor's and label's."""
    sample = wb.load(name)
    network = sample.network.copy()
    network.name = MARKUP_NAMES[1]
    for item in (*network.main.tensors, *network.main.ops):
        item.name = MARKUP_NAMES[item.index % len(MARKUP_NAMES)]
    model = wb.Model(
        network, [MARKUP_NAMES[i % len(MARKUP_NAMES)] for i in range(len(sample.labels))]
    )
    model.sample_image = sample.sample_image
    return model


def make_network_from_edges(op_inputs, op_type="ADD"):
    """A float network whose op `i` reads the tensors `op_inputs[i]` and writes tensor `i + 1`."""
    tensors = [
        Tensor(i, f"net/layer_{i}/out", (1, 8), np.dtype("float32"))
        for i in range(len(op_inputs) + 1)
    ]
    ops = [
        Op(i, op_type, [tensors[t] for t in indices], [tensors[i + 1]], name=tensors[i + 1].name)
        for i, indices in enumerate(op_inputs)
    ]
    return Network("tflite", [Graph("main", tensors, ops, tensors[:1], tensors[-1:])], "wired")


def make_residual_network(count):
    return make_network_from_edges([(i, max(0, i - 3) if i % 3 == 0 else i) for i in range(count)])


def make_custom_op_model(op_type="Mystery"):
    network = make_network_from_edges([(0, 0), (1, 1), (2, 0)])
    network.main.ops[1].type, network.main.ops[1].is_custom = op_type, True
    return wb.Model(network)


def make_onnx_if_model():
    return wb.load(b"""
        <ir_version: 10, opset_import: ["" : 21]>
        choose (float[2] x, bool flag) => (float[2] y) {
            r = Relu(x)
            y = If(flag) <
                then_branch = yes () => (float[2] a) { n = Neg(r)  a = Exp(n) },
                else_branch = no () => (float[2] b) { b = Abs(r) }
            >
        }""")


def decode_attribute(attribute):
    return json.loads(zlib.decompress(base64.b64decode(attribute)))


class Page(HTMLParser):
    """The content of HTML before any script runs: text, elements, SVG figures and downloads."""

    def __init__(self, html):
        super().__init__()
        self.text, self.elements = "", []
        self.feed(str(html))

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem not in ("script", "style"):
            self.text += data

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]

    @property
    def figures(self):
        sources = [s for s in self.values("src") if s.startswith("data:image/svg+xml")]
        figures = [ElementTree.fromstring(base64.b64decode(s.split(",")[1])) for s in sources]
        for figure in figures:  # of a chart's layouts, keep the widest
            for layout in figure.findall("{*}g[@display='none']"):
                figure.remove(layout)
        return figures

    def find_figure(self, title):
        return next(
            figure
            for figure in self.figures
            if any(title in word for word in get_svg_texts(figure))
        )

    @property
    def downloads(self):
        contents = map(decode_attribute, self.values("data-content"))
        return dict(zip(self.values("data-file"), contents, strict=True))

    @property
    def graph(self):
        return decode_attribute(self.values("data-graph")[0])


def get_svg_texts(figure):
    return ["".join(text.itertext()) for text in figure.findall(".//{*}text")]


def find_svg_marks(figure, style):
    return [mark for mark in figure.iter() if style in mark.get("class", "").split()]


def get_bar_heights(path):
    return [float(height) for height in re.findall(r"v-([\d.]+)", path.get("d"))]
