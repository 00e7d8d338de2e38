"""Scored groups, made by hand, for the tests of the run log and the report."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

from PIL import Image

from vlm_grpo.records import Clip, Completion, Crop, Example, Media, Prompt, ScoredGroup, Span, ToolCall, Turn
from vlm_grpo.runlog.store import read_snapshots


def dotted(records):
    """With their fields as attributes, as the page's scripts read them."""
    return json.loads(json.dumps(records), object_hook=lambda fields: SimpleNamespace(**fields))


def snapshots_of(folder):
    return dotted(read_snapshots(folder))


def noise_image(size, seed=0):
    """Noise, which no JPEG can make small."""
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))


def make_group(texts=("<answer>3</answer>", "<answer>4</answer>"), accuracy=(1.0, 0.0), validation=False, **example):
    fields = {
        "prompt": "Count.",
        "images": [Image.new("RGB", (64, 48), "red")],
        "problem": "How many?",
        "solution": "3",
        "origin": "Row 7 of train.jsonl",
    }
    row = Example(index=7, **{**fields, **example})
    prompt = Prompt(
        [1], [Media(image, image.size) for image in row.images], example=row, text="", engine_ids=[1], positions=None
    )
    completions = [Completion.of([5] * 12, None, truncated="</answer>" not in text) for text in texts]
    return ScoredGroup(
        prompt,
        completions,
        version=0,
        texts=list(texts),
        rewards={"math": list(accuracy), "format": [0.5] * len(texts)},
        totals=[(value or 0) + 0.5 for value in accuracy],
        accuracy=list(accuracy),
        advantages=[] if validation else [(value or 0) - 0.5 for value in accuracy],
    )


def zoom_turn(image, boxes, text="Closer.", result=""):
    """One call per box, each of which returns that part of the row's first image."""
    crops = [image.crop(box) for box in boxes]
    media = [Media(crop, crop.size, Crop(0, box)) for crop, box in zip(crops, boxes, strict=True)]
    calls = tuple(ToolCall("zoom", {"box": list(box)}, result=result, images=1) for box in boxes)
    return Turn([5], None, Span([6], media), calls=calls, text=text)


def with_episodes(group, *episodes, ending="answer"):
    """Each completion becomes its episode's turns, and then its own text as the last."""
    completions = [
        Completion([*turns, Turn([5], None, text=text)], truncated=False, ending=ending)
        for turns, text in zip(episodes, group.texts, strict=True)
    ]
    return replace(group, completions=completions)


def with_clips(group, *frame_counts, size=(64, 48)):
    """Frame i comes at i / 2 seconds, and has the shade 10 × i."""
    clips = [
        Clip([Image.new("RGB", size, (10 * at,) * 3) for at in range(count)], [at / 2 for at in range(count)], {})
        for count in frame_counts
    ]
    return replace(group, prompt=replace(group.prompt, clips=clips))
