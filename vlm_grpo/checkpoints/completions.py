"""Completions and their prompts as plain values and tensors, which `torch.load` reads with `weights_only`.

No row gives a tool's image again, so it is stored: as the pixels that the model saw, and not as the tower's inputs,
which are eight times the size.
"""

from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlm_grpo.engines.function import with_ids
from vlm_grpo.errors import CheckpointError
from vlm_grpo.families import Family
from vlm_grpo.records import Completion, Crop, Example, Media, Prompt, Span, ToolCall, Turn

State = dict[str, Any]
TOKEN_FIELDS = ("ids", "engine_ids", "positions")


def dump_completion(completion: Completion) -> State:
    state = {field.name: getattr(completion, field.name) for field in fields(completion) if field.compare}
    return state | {"turns": [_dump_turn(turn) for turn in completion.turns]}


def load_completion(state: State, family: Family, example: Example) -> Completion:
    if "turns" not in state:  # flat lists, from before episodes
        return Completion.of(**state)
    return replace(Completion(**state), turns=[_load_turn(turn, family, example) for turn in state["turns"]])


def dump_prompt(prompt: Prompt) -> State:
    """Its row number and ids. What an environment has added cannot be encoded again, so such a prompt goes whole."""
    state = {"index": prompt.example.index, "text": prompt.text, "ids": prompt.ids}
    if prompt.observed:
        state["observed"] = _dump_span(prompt) | {"vision": prompt.vision, "observation": prompt.observation}
    return state


def load_prompt(state: State, encoded: Prompt) -> Prompt:
    """`encoded` is what the prompt's row gives now."""
    if observed := state.get("observed"):
        return replace(encoded, **_span_fields(observed), text=state["text"], cache={}, observed=True)
    ids = state["ids"]
    is_start = encoded.ids[: len(ids)] == ids
    if encoded.vision and not is_start:
        raise CheckpointError(
            f"{encoded.example.origin} no longer gives the prompt that the checkpoint's unused rollouts were sampled "
            "for. Resume with the same data and chat template, or pass --ignore_data_skip to drop them."
        )
    return encoded.shortened(len(encoded.ids) - len(ids)) if is_start else with_ids(encoded, [ids])


def _dump_turn(turn: Turn) -> State:
    return vars(turn) | {"reply": turn.reply and _dump_span(turn.reply), "calls": list(map(asdict, turn.calls))}


def _load_turn(state: State, family: Family, example: Example) -> Turn:
    reply = state["reply"] and Span(**_span_fields(state["reply"]))
    if reply and reply.media:
        reply = replace(reply, vision=family.vision_of(example, reply.images))
    return replace(Turn(**state), reply=reply, calls=tuple(ToolCall(**call) for call in state["calls"]))


def _dump_span(span: Span) -> State:
    return {name: getattr(span, name) for name in TOKEN_FIELDS} | {"media": list(map(_dump_media, span.media))}


def _span_fields(state: State) -> State:
    return state | {"media": list(map(_load_media, state["media"]))}


def _dump_media(media: Media) -> State:
    pixels = torch.from_numpy(np.array(media.image))
    return {"pixels": pixels, "original_size": media.original_size, "crop": media.crop and asdict(media.crop)}


def _load_media(state: State) -> Media:
    image = Image.fromarray(state["pixels"].numpy())
    return Media(image, state["original_size"], state["crop"] and Crop(**state["crop"]))
