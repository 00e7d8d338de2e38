"""Draws a spreadsheet of bar charts, for a run with no tuned flags: python -m benchmarks.bar_charts data/bars"""

import argparse
import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw

from vlm_grpo.demo.shapes import COLORS, SIDE

QUESTION = "What color is the shortest bar?"
HEIGHTS, BAR_WIDTH, GAP = (50, 105, 160, 215), 40, 19  # pixels


def chart(heights: dict[str, int]) -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    pen, floor = ImageDraw.Draw(picture), SIDE - GAP
    for place, (color, height) in enumerate(heights.items()):
        left = GAP + place * (BAR_WIDTH + GAP)
        pen.rectangle((left, floor - height, left + BAR_WIDTH, floor), COLORS[color])
    pen.line((0, floor, SIDE, floor), "black", 2)
    return picture


def write_sheet(folder: Path, rows: int, seed: int) -> None:
    rng = random.Random(seed)
    (folder / "charts").mkdir(parents=True)
    with (folder / "questions.csv").open("w", newline="") as file:
        sheet = csv.writer(file)
        sheet.writerow(["image", "question", "answer"])
        for row in range(rows):
            bars = zip(rng.sample(list(COLORS), len(HEIGHTS)), rng.sample(HEIGHTS, len(HEIGHTS)), strict=True)
            heights = {color: height + rng.randint(-12, 12) for color, height in bars}
            chart(heights).save(folder / (image := f"charts/{row:04}.png"))
            sheet.writerow([image, QUESTION, min(heights, key=heights.__getitem__)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A new folder, for questions.csv and its charts.")
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    write_sheet(**vars(parser.parse_args()))
