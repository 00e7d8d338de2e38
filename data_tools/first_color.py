"""Draw first_color, a video task: four coloured shapes are shown one after another. Which colour comes first?

python data_tools/first_color.py --output_dir data/first_color

Every clip shows the same four colours for a second each, so only the order of its frames holds the answer, and a
model that ignores it scores 25%. Each row has an MP4 file, four options, and a worked answer for supervised training.
"""

import argparse
import json
import os
import random
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import av
from PIL import Image
from prepare import run_tool, whole_number

from vlm_grpo.data.store.parquet import new_output
from vlm_grpo.demo.shapes import KINDS, SIDE, Shape, draw
from vlm_grpo.errors import ConfigError

QUESTION = "Which color is shown first?"
COLORS = ("red", "green", "blue", "yellow")
FPS = 4
RADII = (60, 90)  # in pixels of a picture of side SIDE


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output_dir", type=Path, required=True, help="A new folder, for train.jsonl, validation.jsonl and clips/.")
    add("--train_size", type=whole_number(1), default=1000, help="Rows to train on (default: 1000).")
    add("--validation_size", type=whole_number(1), default=200, help="Rows to hold out (default: 200).")
    add("--side", type=whole_number(16, 1024), default=112, help="A frame's width and height (default: 112).")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.side % 2:
        raise ConfigError(f"--side is {args.side}, and H.264 needs an even one. Give {args.side + 1}.")
    sizes = {"train": args.train_size, "validation": args.validation_size}
    with new_output(args.output_dir) as folder:
        (folder / "clips").mkdir(parents=True)
        for split, rows in sizes.items():
            write_split(folder, split, rows, args.side, args.seed)
    for split, rows in sizes.items():
        print(f"{args.output_dir / split}.jsonl: {rows:,} rows")


def write_split(folder: Path, split: str, rows: int, side: int, seed: int) -> None:
    """The colours take turns to be first, so no one answer is a good guess."""
    rng, lines = random.Random(f"{split} {seed}"), []
    for index in range(rows):
        first, clip = COLORS[index % len(COLORS)], f"clips/{split}-{index:05}.mp4"
        order = [first, *rng.sample([color for color in COLORS if color != first], len(COLORS) - 1)]
        write_video(folder / clip, (frame for color in order for frame in one_second(color, side, rng)), FPS)
        letter = "ABCD"[COLORS.index(first)]
        worked = f"<think>In order: {', '.join(order)}.</think><answer>{letter}</answer>"
        row = {"video": clip, "problem": QUESTION, "options": COLORS, "solution": letter, "worked_answer": worked}
        lines.append(json.dumps(row) + "\n")
    (folder / f"{split}.jsonl").write_text("".join(lines))


def one_second(color: str, side: int, rng: random.Random) -> list[Image.Image]:
    radius = rng.uniform(*RADII)
    x, y = (rng.uniform(radius, SIDE - radius) for _ in "xy")
    picture = draw([Shape(rng.choice(KINDS), color, x, y, radius)])
    return [picture.resize((side, side), Image.Resampling.LANCZOS)] * FPS


def write_video(target: str | os.PathLike[str] | BinaryIO, frames: Iterable[Image.Image], fps: float = 2) -> None:
    """In H.264, which needs an even width and height, with a keyframe every second or every 8 frames."""
    with av.open(os.fspath(target) if isinstance(target, os.PathLike) else target, "w", "mp4") as container:
        options = {"crf": "18", "preset": "veryfast", "g": str(max(round(fps), 8)), "threads": "1"}
        options["mbtree"] = "0"  # with it, equal frames can give different files
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        for number, frame in enumerate(frames):
            if not number:
                stream.width, stream.height = frame.size
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


if __name__ == "__main__":
    run_tool(main)
