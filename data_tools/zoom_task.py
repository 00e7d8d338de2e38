"""Draw a task that needs zooming: which number is printed, in tiny digits, on the red panel of a large picture?

python data_tools/zoom_task.py --output_dir data/zoom

Every panel has a number, so the model must find the red one and then enlarge it. Train with a max_pixels at which the
digits are 3 pixels high or less. demonstrations.jsonl has episodes for `vlm-grpo sft`, with boxes from 0 to 1000.
"""

import argparse
import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from prepare import run_tool, whole_number
from tqdm import tqdm

from vlm_grpo.data.store.parquet import new_output
from vlm_grpo.errors import ConfigError
from vlm_grpo.tools.zoom import Zoom

QUESTION = "Which number is printed on the red panel?"
RED, OTHERS = (220, 40, 40), [(70, 110, 210), (70, 170, 110), (150, 150, 160), (90, 180, 200)]


@dataclass(frozen=True)
class Design:
    size: int = 2048  # of the picture's side, in pixels
    grid: int = 4  # panels along a side
    digits: int = 3
    font_size: int = 14
    scatter: bool = True  # a label lies anywhere on its panel, and not in the middle

    @property
    def label_side(self) -> int:
        return round(0.6 * self.font_size * (self.digits + 1))


@dataclass(frozen=True)
class Label:
    number: str
    box: list[int]  # from 0 to 1000


@dataclass(frozen=True)
class Scene:
    image: Image.Image
    path: str
    labels: list[Label]
    red: Label


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output_dir", type=Path, required=True, help="A new folder, for the JSON Lines files and images/.")
    add("--train_size", type=whole_number(1), default=2000, help="Rows to train on (default: 2000).")
    add("--validation_size", type=whole_number(1), default=200, help="Rows to hold out (default: 200).")
    add("--demonstrations", type=whole_number(0), default=0, help="Worked episodes (default: 0).")
    add("--size", type=whole_number(64, 8192), default=Design.size, help="A picture's side (default: 2048).")
    add("--grid", type=whole_number(2), default=Design.grid, help="Panels along a side (default: 4).")
    add("--digits", type=whole_number(1, 9), default=Design.digits, help="Digits in a number (default: 3).")
    add("--font_size", type=whole_number(8), default=Design.font_size, help="In pixels (default: 14).")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    design = Design(args.size, args.grid, args.digits, args.font_size)
    if design.label_side > 0.8 * design.size / design.grid:
        raise ConfigError("The numbers do not fit on the panels. Raise --size, or lower --grid or --font_size.")
    sizes = {"train": args.train_size, "validation": args.validation_size, "demonstrations": args.demonstrations}
    sizes = {split: rows for split, rows in sizes.items() if rows}
    with new_output(args.output_dir) as folder:
        for split, rows in sizes.items():
            drawn = scenes(folder, split, rows, design, args.seed)
            made = (demonstration(folder, each, each.red) if split == "demonstrations" else row(each) for each in drawn)
            write_rows(folder / f"{split}.jsonl", made)
    for split, rows in sizes.items():
        print(f"{args.output_dir / split}.jsonl: {rows:,} rows")


def scenes(folder: Path, split: str, count: int, design: Design, seed: int) -> Iterator[Scene]:
    """Each is saved under `folder`."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng = random.Random(f"{split} {seed}")
    for number in tqdm(range(count), split, unit=" pictures", delay=2, leave=False):
        scene = draw(design, f"images/{split}_{number:05}.png", rng)
        scene.image.save(folder / scene.path, compress_level=1)
        yield scene


def draw(design: Design, path: str, rng: random.Random) -> Scene:
    image = Image.new("RGB", (design.size, design.size), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(design.font_size)
    cell, half, red = design.size / design.grid, design.label_side / 2, rng.randrange(design.grid**2)
    labels = []
    for at in range(design.grid**2):
        x, y = (at % design.grid + 0.5) * cell, (at // design.grid + 0.5) * cell
        pen.rectangle(_around(x, y, 0.45 * cell), RED if at == red else rng.choice(OTHERS))
        reach = (0.4 * cell - half) * design.scatter
        x, y = x + rng.uniform(-reach, reach), y + rng.uniform(-reach, reach)
        number = str(rng.randrange(10 ** (design.digits - 1) * (design.digits > 1), 10**design.digits))
        # The shades vary, so that a label's mean colour, which survives shrinking, does not tell its number.
        paper, ink = rng.randint(200, 255), rng.randint(0, 70)
        pen.rectangle(_around(x, y, half), (paper,) * 3)
        pen.text((x + rng.randint(-1, 1), y + rng.randint(-1, 1)), number, (ink,) * 3, font, anchor="mm")
        labels.append(Label(number, [round(1000 * side / design.size) for side in _around(x, y, half)]))
    return Scene(image, path, labels, labels[red])


def row(scene: Scene) -> dict[str, Any]:
    return {"image": scene.path, "problem": QUESTION, "solution": scene.red.number}


def demonstration(folder: Path, scene: Scene, label: Label, pixels: int = 224 * 224) -> dict[str, Any]:
    """An episode that enlarges `label`, with the crop that `zoom` gives, and answers with its number."""
    (zoom := Zoom(pixels)).reset(images=[scene.image])
    path = scene.path.replace(".png", "_crop.png")
    zoom.image_zoom_in_tool(list(label.box))[0]["image"].save(folder / path)
    call = {"type": "function", "function": {"name": "image_zoom_in_tool", "arguments": {"bbox_2d": label.box}}}
    messages = [
        {"role": "user", "content": f"<image>{QUESTION}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "<image>"},
        {"role": "assistant", "content": f"<think>It reads {label.number}.</think><answer>{label.number}</answer>"},
    ]
    return {"messages": messages, "images": [scene.path, path], "box_convention": "thousandths"}


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))


def _around(x: float, y: float, half: float) -> list[float]:
    return [x - half, y - half, x + half, y + half]


if __name__ == "__main__":
    run_tool(main)
