"""Add labels, normalization and images to the trained samples, and measure their accuracy.

Run it after train.py, with Workbench installed: `python sample_models/describe.py`.
"""

from pathlib import Path

import drawing

import workbench as wb
from workbench.formats.tflite.metadata import attach_metadata

HERE = Path(__file__).parent
SHOWN = (2113, 2, 87, 88, 79, 45)  # indices of held-out images


def main():
    (HERE / "labels.txt").write_text("\n".join(drawing.LABELS) + "\n")
    (HERE / "pictures").mkdir(exist_ok=True)
    for number in SHOWN:
        image, label = drawing.draw(number, size=2 * drawing.SIZE)
        image.save(HERE / "pictures" / f"{drawing.LABELS[label]}.png", optimize=True)
    for path in sorted(HERE.glob("*.tflite")):
        network = attach_metadata(wb.load(path).network, drawing.LABELS, mean=127.5, std=127.5)
        wb.Model(network).save(path, overwrite=True)
        print(wb.load(path).evaluate(map(drawing.draw, drawing.HELD_OUT)).summary())


if __name__ == "__main__":
    main()
