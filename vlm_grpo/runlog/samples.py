"""A scored group as people read it: thumbnails, the question, and each completion with its rewards and its turns."""

import base64
import io
import json
import math
from collections.abc import Callable
from itertools import islice
from typing import Any

from PIL.Image import Image

from vlm_grpo.records import Clip, Completion, Media, Prompt, ScoredGroup, ToolCall, Turn
from vlm_grpo.rewards import find_answer
from vlm_grpo.rewards.attempts import question_text
from vlm_grpo.runlog.events import finite
from vlm_grpo.terminal import shorten

Record = dict[str, Any]
"""JSON, with the fields that docs/formats.md lists. The page's scripts read it as it is."""
Redact = Callable[[Any], Any]
"""Takes credentials out of a text or a dict. It comes before any cut, which could leave part of one."""

MAX_IMAGES, MAX_CLIPS, STRIP_FRAMES = 8, 4, 8
IMAGE_SIDE, SMALL_SIDE = 448, 224  # the second is for frames and tools' images
TOOL_PIXELS = 24 * SMALL_SIDE**2  # a group with more of those images keeps them all, but smaller
MAX_CHARACTERS, RESULT_CHARACTERS = 16_000, 2000
DISPUTED_TOKENS, CONTEXT_CHARACTERS = 6, 30


def asked(group: ScoredGroup, redact: Redact) -> tuple[str, str, str | None]:
    """The row's origin, its question and its reference answer."""
    example = group.example
    parts = example.problem or question_text({"prompt": example.prompt}), group.prompt.observation
    gold = None if example.solution is None else shorten(redact(str(example.solution)), MAX_CHARACTERS)
    return example.origin, shorten(redact("\n".join(filter(None, parts))), MAX_CHARACTERS), gold


def calls_with_images(turn: Turn) -> list[tuple[ToolCall, list[Media]]]:
    media = iter(turn.reply.media if turn.reply else [])
    return [(call, list(islice(media, call.images))) for call in turn.calls]


def sample_group(group: ScoredGroup, redact: Redact = lambda text: text) -> Record:
    prompt, (origin, question, gold) = group.prompt, asked(group, redact)
    tool_images = sum(len(completion.media) for completion in group.completions)
    side = min(SMALL_SIDE, math.isqrt(TOOL_PIXELS // max(tool_images, 1)))
    return {
        "origin": origin,
        "question": question,
        "gold": gold,
        "task": group.example.task,
        "thumbnails": [_thumbnail(image, IMAGE_SIDE) for image in prompt.images[:MAX_IMAGES]],
        "image_count": len(prompt.media),
        "clips": [_clip(clip) for clip in prompt.clips[:MAX_CLIPS]],
        "clip_count": len(prompt.clips),
        "completions": [_completion(group, index, side, redact) for index in range(len(group.texts))],
    }


def _completion(group: ScoredGroup, index: int, side: int, redact: Redact) -> Record:
    completion, text = group.completions[index], redact(group.texts[index])
    answer = find_answer(text)
    return {
        "text": shorten(text, MAX_CHARACTERS),  # of an episode, the last turn
        "answer": answer and shorten(answer, 240),
        "right": group.right[index],
        "rewards": {name: finite(values[index]) for name, values in group.rewards.items()},
        "total": finite(group.totals[index]),
        "advantage": finite(group.advantages[index]) if group.advantages else None,
        "tokens": len(completion.ids),
        "tool_tokens": completion.loss_mask.count(0),  # those of `tokens` that the model did not write
        "truncated": bool(completion.truncated),
        "turns": _turns(completion, group.prompt, side, redact) if completion.ending else [],
        "ending": completion.ending,
        "disputed": _disputed(group.disagreement[index], redact) if group.disagreement else [],
    }


def _turns(episode: Completion, prompt: Prompt, side: int, redact: Redact) -> list[Record]:
    """What the model wrote in each turn, and what came back. An environment's opening has no text and no tool."""

    def result(text: str, media: list[Media], call: ToolCall | None = None) -> Record:
        arguments = json.dumps(redact(call.arguments), ensure_ascii=False, default=str) if call else ""
        return {
            "tool": call and shorten(redact(call.name), 200),
            "arguments": shorten(redact(arguments), 400),  # again, for the keys of a dict
            "failed": bool(call and call.failed),
            "text": shorten(redact(text), RESULT_CHARACTERS),
            "images": [_tool_image(each, prompt, side) for each in media],
        }

    def sampled(turn: Turn) -> Record:
        if not turn.ids and turn.reply:
            return {"text": None, "results": [result(turn.text, turn.reply.media)]}
        text = shorten(redact(turn.text), max(RESULT_CHARACTERS, MAX_CHARACTERS // len(episode.turns)))
        return {"text": text, "results": [result(call.result, media, call) for call, media in calls_with_images(turn)]}

    return [sampled(turn) for turn in episode.turns]


def _tool_image(media: Media, prompt: Prompt, side: int) -> Record:
    """A crop says which of the prompt's images it was cut from, and its box as fractions of that."""
    jpeg, crop = _thumbnail(media.image, side), media.crop
    if crop is None or not 0 <= crop.source < len(prompt.media):
        return {"thumbnail": jpeg, "source": None, "box": None}
    edges = zip(crop.box, prompt.media[crop.source].original_size * 2, strict=True)
    return {"thumbnail": jpeg, "source": crop.source, "box": [round(edge / whole, 4) for edge, whole in edges]}


def _disputed(pieces: list[tuple[str, float]], redact: Redact) -> list[tuple[str, str, float]]:
    """The tokens that the teacher finds least likely beside the student, the worst first, each after its context."""
    if redact(whole := "".join(text for text, _ in pieces)) != whole:
        return []
    gaps = sorted((gap, at) for at, (_, gap) in enumerate(pieces) if -math.inf < gap <= -0.05)
    return [
        ("".join(text for text, _ in pieces[:at])[-CONTEXT_CHARACTERS:], pieces[at][0], round(gap, 2))
        for gap, at in gaps[:DISPUTED_TOKENS]
    ]


def _clip(clip: Clip) -> Record:
    """Evenly spread frames, the first and the last among them."""
    count = len(clip.frames)
    kept = sorted({round(place * (count - 1) / (STRIP_FRAMES - 1)) for place in range(STRIP_FRAMES)})
    thumbnails = [_thumbnail(clip.frames[at], SMALL_SIDE) for at in kept]
    times = [round(float(clip.timestamps[at]), 2) for at in kept]
    return {"thumbnails": thumbnails, "times": times, "frame_count": count}


def _thumbnail(image: Image, side: int) -> str:
    """A JPEG of at most `side` pixels per side, in base64."""
    if max(image.size) > side:
        scale = side / max(image.size)
        image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), reducing_gap=2)
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=75)
    return base64.b64encode(buffer.getvalue()).decode()
