"""A drawn image-QA set: how many shapes are there? Only the picture holds the answer."""

import itertools
import json
import math
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "How many shapes are there?"
COUNTS = (1, 2, 3, 4)
KINDS = ("circle", "square", "triangle")
COLORS = {
    "red": (220, 40, 40),
    "green": (40, 160, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 200, 30),
    "purple": (140, 60, 180),
    "orange": (245, 130, 20),
}
SIDE = 256  # pixels
RADII = (24, 32)
MARGIN = 6
OVERSAMPLING = 2  # Pillow draws hard edges, so draw large and shrink


@dataclass(frozen=True)
class Shape:
    kind: str
    color: str
    x: float
    y: float
    radius: float

    def is_clear_of(self, other: "Shape") -> bool:
        # A triangle's corners reach 1.28 radii from its centre.
        return math.dist((self.x, self.y), (other.x, other.y)) > 1.3 * (self.radius + other.radius) + MARGIN


def write_split(folder: Path, split: str, rows: int, seed: int) -> Path:
    """Write `SPLIT.jsonl` and its pictures. The counts take turns, so no one answer is a good guess."""
    rng = random.Random(f"{split} {seed}")
    (folder / "images").mkdir(parents=True, exist_ok=True)
    lines = []
    for index, count in zip(range(rows), itertools.cycle(COUNTS)):
        scene, image = random_scene(count, rng), f"images/{split}-{index:05}.png"
        draw(scene).save(folder / image)
        row = {"image": image, "problem": QUESTION, "solution": str(count), "worked_answer": _worked_answer(scene)}
        lines.append(json.dumps(row) + "\n")
    path = folder / f"{split}.jsonl"
    path.write_text("".join(lines))
    return path


def random_scene(count: int, rng: random.Random) -> list[Shape]:
    """`count` shapes that touch neither each other nor the edge."""
    while True:
        scene = [_random_shape(rng) for _ in range(count)]
        if all(one.is_clear_of(other) for one, other in itertools.combinations(scene, 2)):
            return scene


def draw(scene: list[Shape]) -> Image.Image:
    picture = Image.new("RGB", (SIDE * OVERSAMPLING,) * 2, "white")
    pen = ImageDraw.Draw(picture)
    for shape in scene:
        x, y, r = (OVERSAMPLING * value for value in (shape.x, shape.y, shape.radius))
        if shape.kind == "circle":
            pen.ellipse((x - r, y - r, x + r, y + r), COLORS[shape.color])
        elif shape.kind == "square":
            pen.rectangle((x - 0.85 * r, y - 0.85 * r, x + 0.85 * r, y + 0.85 * r), COLORS[shape.color])
        else:
            pen.polygon([(x, y - r), (x - r, y + 0.8 * r), (x + r, y + 0.8 * r)], COLORS[shape.color])
    return picture.resize((SIDE, SIDE), Image.Resampling.LANCZOS)


def _random_shape(rng: random.Random) -> Shape:
    radius = rng.uniform(*RADII)
    x, y = (rng.uniform(radius + MARGIN, SIDE - radius - MARGIN) for _ in "xy")
    return Shape(rng.choice(KINDS), rng.choice(list(COLORS)), x, y, radius)


def _worked_answer(scene: list[Shape]) -> str:
    seen = ", ".join(f"{shape.color} {shape.kind}" for shape in sorted(scene, key=lambda shape: shape.x))
    return f"<think>From left to right: {seen}.</think><answer>{len(scene)}</answer>"
