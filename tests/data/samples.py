"""Small data files for the tests."""

import io
import json
from pathlib import Path

import pytest
from PIL import Image

from vlm_grpo.data import Examples, PromptStyle, load_rows

SAMPLES = Path(__file__).parents[2].parent / "shared"
BARE = PromptStyle("", "")


def samples(good):
    """Each sample set's source and expectation; pytest skips a test that gets none."""
    files = (file for kind in ("datasets", "layouts", "misread") for file in SAMPLES.glob(f"{kind}/*/expected.json"))
    found = [(file.parent, json.loads(file.read_text())) for file in sorted(files)]
    return [
        pytest.param(str(folder / expected["dataset_name"]), expected, id=folder.name)
        for folder, expected in found
        if ("error_mentions" not in expected) == good
    ]


def encoded(size=(8, 6), colour="red", kind="PNG"):
    buffer = io.BytesIO()
    Image.new("RGB", size, colour).save(buffer, kind)
    return buffer.getvalue()


def picture(path, size=(8, 6), colour="red"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(size, colour))
    return path


def truncated_jpeg(path):
    Image.effect_noise((64, 64), 80).save(path, "JPEG")
    path.write_bytes(path.read_bytes()[:1200])
    return path


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def questions(*golds):
    return [{"problem": f"Question {gold}", "solution": gold} for gold in golds]


def read(source, style=BARE, **options):
    return list(Examples(load_rows(source, **options), style))


def brief(source, **options):
    return [(row.problem, row.solution, [image.size for image in row.images]) for row in read(source, **options)]


def shown(example):
    """The prompt as (role, text) pairs, with @ for an image."""
    return [(turn["role"], "".join(part.get("text", "@") for part in turn["content"])) for turn in example.prompt]
