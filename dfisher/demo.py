"""A small synthetic corpus, generated on demand, with three sources of different quality.

``field`` is cluttered like the test set. ``studio`` is clean, and unlike it. ``web`` has many wrong
labels, no boats, some copies of test images and one corrupt file.
"""

import colorsys
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from numpy.typing import ArrayLike

WIDTH, HEIGHT = 192, 144
WRONG_LABEL_RATE = 0.4
PLANTED_COPIES = 4

Colour = tuple[float, ...]
Points = Sequence[tuple[float, float]] | np.ndarray

_INK, _WHITE = (45, 40, 50), (248, 246, 238)
_SUBPIXEL_BITS = 3


@dataclass(frozen=True)
class DemoCorpus:
    """The paths of the generated sources: ``train`` by name, ``val`` and ``test``."""

    train: dict[str, str]
    val: str
    test: str


def draw_corpus(directory: str | os.PathLike[str]) -> DemoCorpus:
    """Draw the same corpus every time into ``directory``. Up-to-date files are not rewritten."""
    root, rng = Path(directory).absolute(), np.random.default_rng(0)
    names = list(_SUBJECTS)
    files: dict[str, bytes] = {}
    for source, per_class in {"field": 40, "studio": 30, "val": 24, "test": 40}.items():
        render = _render_studio_image if source == "studio" else _render_field_image
        for name in names:
            for n in range(per_class):
                files[f"{source}/{name}/{n:03}.jpg"] = _encode_jpeg(render(name, rng))

    for name in (name for name in names if name != "boat"):
        for n in range(30):
            shown = str(rng.choice(names)) if rng.random() < WRONG_LABEL_RATE else name
            render = _render_field_image if rng.random() < 0.6 else _render_studio_image
            files[f"web/{name}/{n:03}.jpg"] = _encode_jpeg(render(shown, rng), quality=70)
    for name in names[-PLANTED_COPIES:]:
        original = simplejpeg.decode_jpeg(files[f"test/{name}/000.jpg"])
        copy = cv2.resize(original, None, fx=0.75, fy=0.75, interpolation=cv2.INTER_AREA)
        files[f"web/{name}/repost.jpg"] = _encode_jpeg(copy, quality=70)
    files["web/fish/interrupted.jpg"] = _encode_jpeg(_render_field_image("fish", rng))[:2000]

    for name, content in files.items():
        path = root / name
        # Writing again would change the modification time, and invalidate cached vectors.
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    train = {source: str(root / source) for source in ("field", "studio", "web")}
    return DemoCorpus(train, str(root / "val"), str(root / "test"))


def _encode_jpeg(rgb: np.ndarray, quality: int = 88) -> bytes:
    return simplejpeg.encode_jpeg(rgb, quality, colorsubsampling="420")


def _pick_colour(
    rng: np.random.Generator, hues: tuple[int, int] = (0, 360), pale: bool = False
) -> Colour:
    saturation, value = ((0.12, 0.4), (0.85, 1)) if pale else ((0.5, 0.85), (0.55, 0.98))
    hue, s, v = rng.uniform(*hues) % 360, rng.uniform(*saturation), rng.uniform(*value)
    return tuple(255 * channel for channel in colorsys.hsv_to_rgb(hue / 360, s, v))


class _Pen:
    """Draws in a subject's own coordinates, where it spans about -1 to 1 and y points down."""

    def __init__(
        self,
        canvas: np.ndarray,
        centre: ArrayLike,
        radius: float,
        angle: float,
        rng: np.random.Generator,
    ) -> None:
        stretch = radius * np.array([rng.choice([-1, 1]), 1]) * rng.uniform(0.85, 1.15, 2)
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        self.canvas, self.centre = canvas, np.asarray(centre)
        self.transform = stretch[:, None] * rotation

    def _to_pixels(self, points: Points) -> list[np.ndarray]:
        pixels = np.asarray(points) @ self.transform + self.centre
        return [(pixels * 2**_SUBPIXEL_BITS).astype(np.int32)]

    def draw_line(self, points: Points, colour: Colour = _INK, width: int = 1) -> None:
        pixels = self._to_pixels(points)
        cv2.polylines(self.canvas, pixels, False, colour, width, cv2.LINE_AA, _SUBPIXEL_BITS)

    def draw_shape(self, points: Points, colour: Colour) -> None:
        pixels, edge = self._to_pixels(points), tuple(0.6 * channel for channel in colour)
        cv2.fillPoly(self.canvas, pixels, colour, cv2.LINE_AA, _SUBPIXEL_BITS)
        cv2.polylines(self.canvas, pixels, True, edge, 1, cv2.LINE_AA, _SUBPIXEL_BITS)

    def draw_box(self, x: float, y: float, right: float, bottom: float, colour: Colour) -> None:
        self.draw_shape([(x, y), (right, y), (right, bottom), (x, bottom)], colour)

    def draw_oval(
        self, x: float, y: float, a: float, b: float, colour: Colour, angle: float = 0
    ) -> None:
        rim = (a * _CIRCLE.real + 1j * b * _CIRCLE.imag) * np.exp(1j * angle) + complex(x, y)
        self.draw_shape(np.column_stack([rim.real, rim.imag]), colour)


_CIRCLE = np.exp(2j * np.pi * np.arange(20) / 20)


def _draw_boat(pen: _Pen, rng: np.random.Generator) -> None:
    top, beam = -rng.uniform(0.8, 1.1), rng.uniform(0.75, 1)
    pen.draw_line([(0, top), (0, 0.55)], width=2)
    pen.draw_shape([(0.06, top), (0.8 * beam, 0.4), (0.06, 0.4)], _WHITE)
    pen.draw_shape([(-0.06, 0.7 * top), (-0.7 * beam, 0.4), (-0.06, 0.4)], _pick_colour(rng))
    pen.draw_shape(
        [(-beam, 0.5), (beam, 0.5), (0.6 * beam, 0.88), (-0.7 * beam, 0.88)], _pick_colour(rng)
    )
    for x in (-0.35, 0, 0.35)[: rng.integers(4)]:
        pen.draw_oval(x, 0.68, 0.06, 0.06, _WHITE)


def _draw_fish(pen: _Pen, rng: np.random.Generator) -> None:
    depth, fins = rng.uniform(0.35, 0.6), _pick_colour(rng)
    pen.draw_shape([(0.45, 0), (1.1, -depth), (0.95, 0), (1.1, depth)], fins)
    pen.draw_shape([(-0.4, 0), (0.1, -depth - 0.3), (0.35, 0), (0.05, depth + 0.2)], fins)
    pen.draw_oval(-0.15, 0, 0.8, depth, _pick_colour(rng))
    for x in np.linspace(-0.3, 0.3, rng.integers(2, 5)):
        pen.draw_line([(x - 0.08, -0.7 * depth), (x, 0), (x - 0.08, 0.7 * depth)], fins, 2)
    pen.draw_oval(-0.62, -0.1, 0.11, 0.11, _WHITE)
    pen.draw_oval(-0.64, -0.1, 0.04, 0.04, _INK)


def _draw_flower(pen: _Pen, rng: np.random.Generator) -> None:
    green, petals = _pick_colour(rng, (90, 140)), _pick_colour(rng, (260, 420))
    n_petals = rng.integers(5, 11)
    pen.draw_line([(0, -0.2), (0.08, 0.5), (0, 1.1)], green, 3)
    pen.draw_oval(0.32, 0.65, 0.3, 0.11, green, -0.6)
    for angle in 2 * np.pi * (np.arange(n_petals) + rng.random()) / n_petals:
        x, y = 0.42 * np.cos(angle), 0.42 * np.sin(angle) - 0.3
        pen.draw_oval(x, y, 0.3, 1.1 / n_petals, petals, angle)
    pen.draw_oval(0, -0.3, 0.2, 0.2, _pick_colour(rng, (35, 55)))


def _draw_house(pen: _Pen, rng: np.random.Generator) -> None:
    half, roof = rng.uniform(0.6, 0.9), _pick_colour(rng, (-20, 30))
    pen.draw_box(0.3, -0.85, 0.48, -0.3, roof)
    pen.draw_box(-half, -0.2, half, 0.85, _pick_colour(rng, pale=True))
    pen.draw_shape([(-half - 0.15, -0.2), (0, -rng.uniform(0.7, 1.05)), (half + 0.15, -0.2)], roof)
    pen.draw_box(-0.45, 0.25, -0.12, 0.85, _pick_colour(rng))
    for y in (-0.05, 0.4)[: rng.integers(1, 3)]:
        pen.draw_box(0.1, y, 0.46, y + 0.32, _pick_colour(rng, (190, 220)))
        pen.draw_line([(0.28, y), (0.28, y + 0.32)])


def _draw_tree(pen: _Pen, rng: np.random.Generator) -> None:
    pen.draw_box(-0.1, 0, 0.1, 1, (120, 82, 55))
    if rng.random() < 0.5:
        green = _pick_colour(rng, (110, 160))
        for y, half in ((0.6, 0.75), (0.15, 0.58), (-0.3, 0.42)):
            pen.draw_shape([(-half, y), (0, y - 0.75), (half, y)], green)
    else:
        for x, y in rng.uniform((-0.45, -0.7), (0.45, 0.1), (7, 2)):
            pen.draw_oval(x, y, 0.36, 0.32, _pick_colour(rng, (70, 130)))


_SUBJECTS: dict[str, Callable[[_Pen, np.random.Generator], None]] = {
    "boat": _draw_boat,
    "fish": _draw_fish,
    "flower": _draw_flower,
    "house": _draw_house,
    "tree": _draw_tree,
}


def _render_gradient(top: Colour, bottom: Colour) -> np.ndarray:
    return cv2.resize(np.array([[top], [bottom]], np.uint8), (WIDTH, HEIGHT))


def _render_studio_image(name: str, rng: np.random.Generator) -> np.ndarray:
    """Render a large, nearly upright subject on a plain background."""
    canvas = _render_gradient(_WHITE, _pick_colour(rng, pale=True))
    centre = rng.uniform((0.36, 0.45), (0.64, 0.55)) * (WIDTH, HEIGHT)
    _SUBJECTS[name](_Pen(canvas, centre, rng.uniform(48, 62), rng.normal(0, 0.1), rng), rng)
    return canvas


def _render_field_image(name: str, rng: np.random.Generator) -> np.ndarray:
    """Render a smaller, rotated subject at a random position, with clutter and occlusion."""
    sky, horizon = (_pick_colour(rng, hues, pale=True) for hues in ((185, 235), (0, 60)))
    canvas = _render_gradient(sky, horizon)
    scene = _Pen(canvas, (WIDTH / 2, HEIGHT / 2), WIDTH / 2, 0, rng)
    scene.draw_oval(rng.uniform(-0.9, 0.9), rng.uniform(-0.65, -0.3), 0.12, 0.12, (255, 226, 130))
    for x, y in rng.uniform((-1, -0.7), (1, -0.2), (rng.integers(1, 4), 2)):
        scene.draw_oval(x, y, rng.uniform(0.15, 0.3), 0.07, _WHITE)
    xs = np.linspace(-1.3, 1.3, 24)
    for level in (rng.uniform(-0.2, 0.2), rng.uniform(0.3, 0.5)):
        ridge = level + rng.uniform(0.03, 0.18) * np.sin(rng.uniform(1, 6) * xs + rng.uniform(0, 7))
        outline = [*zip(xs, ridge, strict=True), (1.3, 1), (-1.3, 1)]
        scene.draw_shape(outline, _pick_colour(rng, (50, 210), pale=level < 0.25))

    _draw_clutter(scene, int(rng.integers(2, 6)), rng)
    centre = rng.uniform((0.25, 0.36), (0.75, 0.64)) * (WIDTH, HEIGHT)
    _SUBJECTS[name](_Pen(canvas, centre, rng.uniform(32, 52), rng.normal(0, 0.2), rng), rng)
    _draw_clutter(scene, int(rng.integers(1, 3)), rng)
    return canvas


def _draw_clutter(scene: _Pen, count: int, rng: np.random.Generator) -> None:
    """Draw rocks, fences and reeds."""
    for x, y in rng.uniform((-0.9, 0.1), (0.9, 0.7), (count, 2)):
        kind = rng.integers(3)
        if kind == 0:
            scene.draw_oval(x, y, rng.uniform(0.06, 0.16), 0.07, (rng.uniform(130, 200),) * 3)
        elif kind == 1:
            scene.draw_line([(x - 0.05, y - 0.1), (x + 0.3, y - 0.1)], _WHITE, 2)
            for post in x + np.array([0, 0.12, 0.24]):
                scene.draw_box(post, y - 0.18, post + 0.035, y, _WHITE)
        else:
            for lean in rng.normal(0, 0.07, 4):
                scene.draw_line([(x, y), (x + lean, y - rng.uniform(0.12, 0.3))], (50, 105, 60))
