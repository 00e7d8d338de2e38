"""Drawn tasks on the demo's pictures, for the benchmarks of learning."""

import json
import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vlm_grpo.demo.shapes import COLORS, COUNTS, KINDS, QUESTION, Shape, draw, random_scene, write_split

Drawn = tuple[list[Shape], str, str]  # a scene, a question and its answer


def mixed(index: int, rng: random.Random) -> Drawn:
    """An easy question, the demo's and a hard one take turns."""
    turn, kind = divmod(index, 3)
    if kind == 0:
        scene = random_scene(1, rng)
        return scene, "What color is the shape?", scene[0].color
    count = COUNTS[turn % len(COUNTS)]
    if kind == 1:
        return random_scene(count, rng), QUESTION, str(count)
    asked, *others = rng.sample(KINDS, len(KINDS))
    scene = [
        replace(shape, kind=asked if at < count else rng.choice(others), color=rng.choice(list(COLORS)))
        for at, shape in enumerate(random_scene(5, rng))
    ]
    return scene, f"How many {asked}s are there?", str(count)


def hinted(index: int, rng: random.Random) -> Drawn:
    """The question leaves two of six answers, so a model that ignores the picture can reach 50%."""
    count = 1 + index % 6
    low = count - (count + 1) % 2
    return random_scene(count, rng), f"How many shapes are there, {low} or {low + 1}?", str(count)


DRAWERS: dict[str, Callable[[int, random.Random], Drawn]] = {"mixed": mixed, "hinted": hinted}


def write_task(task: str, folder: Path, split: str, rows: int, seed: int) -> Path:
    """Write `SPLIT.jsonl` and its pictures. The task `shapes` is the demo's."""
    if task == "shapes":
        return write_split(folder, split, rows, seed)
    rng, path = random.Random(f"{split} {seed}"), folder / f"{split}.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lines:
        for index in range(rows):
            (scene, question, answer), image = DRAWERS[task](index, rng), f"{split}-{index:05}.png"
            draw(scene).save(folder / image)
            print(json.dumps({"image": image, "problem": question, "solution": answer}), file=lines)
    return path
