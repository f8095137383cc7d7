"""The sample models' data set: images of twelve classes of object, generated from a seed.

Each object is a few flat shapes in the square [-1, 1]², y down. Its colours, pose, background and
occlusions are random, so that colour alone does not predict the class.
"""

import colorsys
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SIZE = 96
HELD_OUT = range(2400)  # the indices of the images that are not used for training
FIRST_TRAINING = 1_000_000

Colour = tuple[int, ...]
Shapes = Iterator[tuple[np.ndarray, int]]  # an outline, and which of the thing's three colours
BODY, TRIM, DETAIL = range(3)


def make_arc(
    x: float, y: float, wide: float, high: float, start: int = 0, end: int = 360
) -> np.ndarray:
    angles = np.radians(np.linspace(start, end, 28))
    return np.stack([x + wide * np.cos(angles), y + high * np.sin(angles)], axis=1)


def make_disc(x: float, y: float, radius: float) -> np.ndarray:
    return make_arc(x, y, radius, radius)


def make_polygon(*coordinates: float) -> np.ndarray:
    return np.reshape(coordinates, (-1, 2))


def make_box(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return make_polygon(left, top, right, top, right, bottom, left, bottom)


def rotate_points(points: np.ndarray, angle: float) -> np.ndarray:
    return points @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def draw_apple(rng: np.random.Generator) -> Shapes:
    yield make_polygon(-0.05, -0.4, 0.02, -0.92, 0.13, -0.9, 0.06, -0.4), DETAIL
    for side in (-1, 1):
        yield make_arc(0.24 * side, 0.16, rng.uniform(0.52, 0.6), 0.72), BODY
    yield rotate_points(make_arc(0, 0, 0.3, 0.13), -0.5) + np.array([0.38, -0.76]), TRIM


def draw_balloon(rng: np.random.Generator) -> Shapes:
    wide = rng.uniform(0.55, 0.7)
    yield make_box(-0.16, 0.4, -0.12, 0.78), DETAIL
    yield make_box(0.12, 0.4, 0.16, 0.78), DETAIL
    yield make_polygon(-0.2, 0.74, 0.2, 0.74, 0.15, 1, -0.15, 1), DETAIL
    for share, colour in ((1, BODY), (0.62, TRIM), (0.24, BODY)):
        neck = make_polygon(0.2 * share, 0.55, -0.2 * share, 0.55)
        yield np.vstack([make_arc(0, -0.35, wide * share, 0.65, 145, 395), neck]), colour


def draw_boat(rng: np.random.Generator) -> Shapes:
    top = rng.uniform(-1, -0.75)
    yield make_box(-0.03, top, 0.03, 0.5), DETAIL
    yield make_polygon(0.07, top, rng.uniform(0.6, 0.85), 0.33, 0.07, 0.33), BODY
    yield make_polygon(-0.07, top + 0.25, -0.07, 0.33, rng.uniform(-0.7, -0.45), 0.33), BODY
    yield make_polygon(-0.92, 0.44, 0.95, 0.44, 0.6, 0.82, -0.65, 0.82), TRIM


def draw_butterfly(rng: np.random.Generator) -> Shapes:
    spread = rng.uniform(0.5, 0.9)
    for side in (-1, 1):
        mirror = np.array([side, 1])
        yield rotate_points(make_arc(0.42, 0, 0.38, 0.26), 0.85) * mirror, TRIM
        yield rotate_points(make_arc(0.56, 0, 0.52, 0.34), -spread) * mirror, BODY
        yield rotate_points(make_disc(0.7, 0, 0.14), -spread) * mirror, TRIM
        yield make_polygon(0, -0.4, 0.16, -0.85, 0.2, -0.83) * mirror, DETAIL
    yield make_arc(0, 0.03, 0.09, 0.55), DETAIL


def draw_car(rng: np.random.Generator) -> Shapes:
    roof = rng.uniform(-0.62, -0.45)
    yield make_polygon(-0.7, -0.05, -0.48, roof, 0.28, roof, 0.6, -0.05), BODY
    yield make_polygon(-1, -0.1, 0.6, -0.1, 0.96, 0.04, 1, 0.38, -1, 0.38), BODY
    yield make_polygon(-0.54, -0.1, -0.4, roof + 0.1, -0.14, roof + 0.1, -0.14, -0.1), TRIM
    yield make_polygon(-0.04, -0.1, -0.04, roof + 0.1, 0.22, roof + 0.1, 0.44, -0.1), TRIM
    for x in (-0.55, 0.55):
        yield make_disc(x, 0.38, 0.25), DETAIL
        yield make_disc(x, 0.38, 0.1), TRIM


def draw_fish(rng: np.random.Generator) -> Shapes:
    high = rng.uniform(0.34, 0.55)
    yield make_polygon(-0.35, 0, -1, -0.45, -0.84, 0, -1, 0.45), TRIM
    yield make_polygon(-0.15, -0.2, -0.1, -high - 0.25, 0.5, -0.25), TRIM
    yield make_arc(0.22, 0, 0.75, high), BODY
    yield make_polygon(0.28, 0.05, -0.1, -0.06, -0.04, 0.27), TRIM
    yield make_disc(0.66, -0.08, 0.08), DETAIL


def draw_flower(rng: np.random.Generator) -> Shapes:
    yield make_box(-0.04, -0.2, 0.04, 1), DETAIL
    yield rotate_points(make_arc(0.27, 0, 0.27, 0.11), -0.6) + np.array([0, 0.8]), DETAIL
    petals = rng.integers(5, 10)
    for petal in range(petals):
        leaf = rotate_points(make_arc(0.4, 0, 0.28, 1.1 / petals), 2 * np.pi * petal / petals)
        yield leaf + np.array([0, -0.32]), BODY
    yield make_disc(0, -0.32, 0.21), TRIM


def draw_house(rng: np.random.Generator) -> Shapes:
    wide = rng.uniform(0.55, 0.75)
    yield make_box(0.3, -0.8, 0.48, -0.2), DETAIL
    yield make_box(-wide, -0.15, wide, 0.85), BODY
    yield make_polygon(-wide - 0.22, -0.1, 0, rng.uniform(-0.95, -0.7), wide + 0.22, -0.1), TRIM
    yield make_box(-0.42, 0.22, -0.08, 0.85), DETAIL
    yield make_box(0.1, 0.14, 0.42, 0.48), TRIM


def draw_mushroom(rng: np.random.Generator) -> Shapes:
    stem = rng.uniform(0.14, 0.28)
    yield (
        np.vstack([make_polygon(-stem, 0, stem, 0), make_arc(0, 0.75, stem + 0.08, 0.15, 0, 180)]),
        TRIM,
    )
    yield make_arc(0, 0.05, 0.9, rng.uniform(0.7, 0.9), 180, 360), BODY
    for x, y in ((-0.48, -0.18), (-0.03, -0.44), (0.45, -0.2)):
        yield make_disc(x, y + rng.uniform(-0.06, 0.06), rng.uniform(0.07, 0.14)), TRIM


def draw_rocket(rng: np.random.Generator) -> Shapes:
    wide = rng.uniform(0.27, 0.4)
    yield make_polygon(-0.17, 0.5, 0, 1, 0.17, 0.5), DETAIL
    yield make_polygon(0, -0.25, wide + 0.26, 0.4, wide + 0.3, 0.78, 0, 0.35), TRIM
    yield make_polygon(0, -0.25, -wide - 0.26, 0.4, -wide - 0.3, 0.78, 0, 0.35), TRIM
    yield make_arc(0, -0.02, wide, 0.85, 138, 402), BODY
    yield make_polygon(-0.72 * wide, -0.6, 0, -1, 0.72 * wide, -0.6), TRIM
    yield make_disc(0, -0.2, 0.15), DETAIL


def draw_tree(rng: np.random.Generator) -> Shapes:
    yield make_polygon(-0.08, 0, 0.08, 0, 0.16, 1, -0.16, 1), DETAIL
    for x, y in ((-0.42, 0), (0.42, 0), (0, -0.08), (-0.25, -0.42), (0.25, -0.42), (0, -0.6)):
        yield make_disc(x, y, rng.uniform(0.32, 0.44)), BODY
    for x, y in rng.uniform((-0.5, -0.6), (0.5, 0.15), (rng.integers(0, 6), 2)):
        yield make_disc(x, y, 0.07), TRIM


def draw_umbrella(rng: np.random.Generator) -> Shapes:
    high = rng.uniform(0.65, 0.85)
    yield make_box(-0.04, -high - 0.15, 0.04, 0.78), DETAIL
    hook = [make_arc(-0.16, 0.76, 0.2, 0.22, 0, 180), make_arc(-0.16, 0.76, 0.12, 0.13, 180, 0)]
    yield np.vstack(hook), DETAIL
    scallops = [make_arc(x, 0, 0.32, 0.13, 360, 180) for x in (0.64, 0, -0.64)]
    yield np.vstack([make_arc(0, 0, 0.96, high, 180, 360), *scallops]), BODY
    yield np.vstack([make_arc(0, 0, 0.32, high, 180, 360), scallops[1]]), TRIM


OBJECT_DRAWERS: list[Callable[[np.random.Generator], Shapes]] = [
    draw_apple, draw_balloon, draw_boat, draw_butterfly, draw_car, draw_fish,
    draw_flower, draw_house, draw_mushroom, draw_rocket, draw_tree, draw_umbrella,
]  # fmt: skip
LABELS = [draw_object.__name__.removeprefix("draw_") for draw_object in OBJECT_DRAWERS]


def hsv_to_rgb(hue: float, saturation: float, value: float) -> Colour:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, saturation, value))


def draw_background(rng: np.random.Generator, side: int) -> Image.Image:
    """A graded sky over two ranges of hills."""
    hue, light = rng.random(), rng.uniform(0.45, 1)
    sky = [hsv_to_rgb(hue, rng.uniform(0.2, 0.6), light), hsv_to_rgb(hue + 0.1, 0.15, light**0.5)]
    image = Image.fromarray(np.array(sky, np.uint8)[:, None]).resize(
        (side, side), Image.Resampling.BILINEAR
    )
    pen = ImageDraw.Draw(image)
    xs = np.linspace(0, 1, 24)
    for level in (rng.uniform(0.5, 0.75), rng.uniform(0.75, 0.95)):
        ys = level + rng.uniform(0.02, 0.1) * np.sin(rng.uniform(3, 9) * xs + rng.uniform(0, 7))
        outline = np.vstack([np.stack([xs, ys], axis=1), make_polygon(1, 1, 0, 1)]) * side
        fill = hsv_to_rgb(
            hue + rng.uniform(-0.2, 0.2), rng.uniform(0.2, 0.5), light * (1.5 - level)
        )
        pen.polygon(outline.ravel().tolist(), fill)
    return image


def draw(number: int, size: int = SIZE) -> tuple[Image.Image, int]:
    """Return image `number` and its class, which is `number` modulo the number of classes."""
    rng = np.random.default_rng(number)
    label = number % len(OBJECT_DRAWERS)
    side = 2 * size  # drawn large and then reduced, for smooth edges
    image = draw_background(rng, side)
    pen = ImageDraw.Draw(image, "RGBA")

    def draw_bubbles(count: int, largest: float) -> None:
        for _ in range(count):
            outline = make_disc(rng.random(), rng.random(), rng.uniform(0.03, largest)) * side
            tint = hsv_to_rgb(rng.random(), rng.uniform(0, 0.6), rng.uniform(0.7, 1))
            pen.polygon(outline.ravel().tolist(), (*tint, int(rng.integers(90, 240))))

    draw_bubbles(rng.integers(0, 7), 0.13)
    hue = rng.random()
    colours = [
        hsv_to_rgb(hue, rng.uniform(0.5, 0.95), rng.uniform(0.65, 1)),
        hsv_to_rgb(hue + rng.uniform(0.1, 0.6), rng.uniform(0.1, 0.8), rng.uniform(0.75, 1)),
        hsv_to_rgb(rng.random(), rng.uniform(0.2, 0.7), rng.uniform(0.15, 0.45)),
    ]
    radius = rng.uniform(0.17, 0.46)
    stretch = radius * rng.uniform(0.85, 1.15, 2) * (rng.choice((-1, 1)), 1)
    centre = 0.5 + rng.uniform(-1, 1, 2) * (0.55 - radius)
    angle = rng.normal(0, 0.35)
    for outline, part in OBJECT_DRAWERS[label](rng):
        points = (rotate_points(outline * stretch, angle) + centre) * side
        pen.polygon(points.ravel().tolist(), colours[part])
    draw_bubbles(rng.integers(0, 5), 0.17)

    blur = ImageFilter.GaussianBlur(rng.uniform(0, 1) ** 2 * size / SIZE)
    pixels = np.asarray(image.reduce(2).filter(blur), np.float32)
    pixels += rng.uniform(0, 1) ** 2 * 10 * rng.standard_normal(pixels.shape, np.float32)
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)), label


def draw_many(numbers: range) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels, as uint8 N×96×96×3, and the classes of the images `numbers`."""
    images, labels = zip(*map(draw, numbers), strict=True)
    return np.stack(images), np.array(labels)
