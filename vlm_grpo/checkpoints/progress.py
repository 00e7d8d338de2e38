"""What a checkpoint holds beyond the Trainer's own: the data order, and rollouts that are not yet used up.

One file per rank, of plain values and tensors. A prompt is stored as its row number and token ids, and encoded again.
A tool's image is stored as the pixels that the model saw, since the vision encoder's inputs are eight times the size.
"""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vlm_grpo.checkpoints.comparison import Resume
from vlm_grpo.checkpoints.folders import VERSION
from vlm_grpo.engines.function import with_ids
from vlm_grpo.errors import CheckpointError
from vlm_grpo.families import Family
from vlm_grpo.grpo.batches import Trajectories, Trajectory, Update
from vlm_grpo.grpo.feed import PendingRow, PromptFeed
from vlm_grpo.grpo.step import Step
from vlm_grpo.records import Completion, Crop, Example, Group, Media, Prompt, Span, ToolCall, Turn

ENTROPY_FILE = "entropy_ctrl_state.json"  # as TRL writes it
State = dict[str, Any]
TOKEN_FIELDS = ("ids", "engine_ids", "positions")


def save_progress(folder: Path, step: Step, reference: Sequence[Tensor]) -> None:
    """`reference` is this rank's share of a reference model that moves."""
    rank, objective, rows = step.ranks.rank, step.learner.objective, list(step.rollouts.rows)
    # A `rollout_func`'s own columns can hold anything, so such a row is sampled again.
    sampled = list(takewhile(lambda row: row.group and not row.group.columns, rows))
    distinct = list({id(update): update for update in step.updates}.values())  # with num_iterations, they repeat
    state = {
        "version": VERSION,
        **step.rollouts.feed.position(),
        "ahead": [_dump_rows(sampled, with_groups=True), _dump_rows(rows[len(sampled) :], with_groups=False)],
        "updates": [vars(update) | {"groups": list(map(_dump_trajectories, update.groups))} for update in distinct],
        "order": [next(n for n, other in enumerate(distinct) if other is update) for update in step.updates],
    }
    torch.save(state, folder / f"progress_{rank}.pt")
    if reference:
        torch.save(list(reference), folder / f"reference_{rank}.pt")
    if step.args.use_adaptive_entropy and rank == 0:
        entropy = {"entropy_coef": objective.entropy_coef, "last_world_entropy": objective.last_entropy}
        (folder / ENTROPY_FILE).write_text(json.dumps(entropy))


def load_progress(resume: Resume, step: Step, reference: Sequence[Tensor]) -> str | None:
    """Returns a line that says what became of the updates that were still to come."""
    folder, objective = resume.checkpoint, step.learner.objective
    if reference:
        shards = torch.load(folder / f"reference_{step.ranks.rank}.pt", "cpu", weights_only=True)
        for shard, saved in zip(reference, shards, strict=True):
            shard.copy_(saved)
    if step.args.use_adaptive_entropy and (folder / ENTROPY_FILE).exists():
        entropy = json.loads((folder / ENTROPY_FILE).read_text())
        objective.entropy_coef, objective.last_entropy = entropy["entropy_coef"], entropy["last_world_entropy"]
    return None if step.args.ignore_data_skip else _load_rollouts(resume, step)


def _load_rollouts(resume: Resume, step: Step) -> str | None:
    feed, ranks, rows = step.rollouts.feed, step.ranks, resume.rows
    with ranks.together():
        state = torch.load(resume.checkpoint / f"progress_{ranks.rank}.pt", weights_only=True)
        feed.go_to(state, rows.kept)
    ahead, updates, order = state["ahead"], state["updates"], state["order"]

    def has_new_prompt(group: State) -> bool:
        number = rows.number(group["index"])
        return number is None or ("observed" not in group and feed.encode(number).text != group["text"])

    def is_stale(indices: list[int], groups: list[State]) -> bool:
        with ranks.together():
            changed = bool(resume.stale) or not all(map(rows.is_unchanged, indices)) or any(map(has_new_prompt, groups))
        return any(ranks.gather(changed))

    news = f"Updates still to be made from the last rollout: {len(order)}." if order else None
    unused = [group for update in updates for group in update["groups"]]
    if is_stale([group["index"] for group in unused], unused):
        cause = ", ".join(resume.stale) or "their rows or prompts"
        news, updates, order = news and f"{news} They are dropped, because of the change to {cause}.", [], []
    sampled = [group for part in ahead for group in part["rollouts"] or ()]
    if is_stale([index for part in ahead for index in part["indices"]], sampled):
        ahead = [part | {"rollouts": None} for part in ahead]  # the same rows are sampled again
    for group in unused + sampled:
        group["index"] = rows.number(group["index"])
    for part in ahead:
        part["indices"] = _filled_up([rows.number(index) for index in part["indices"]], feed)
    with ranks.together():
        step.rollouts.rows = deque(row for part in ahead for row in _load_rows(part, feed))
        for update in updates:
            update["groups"] = [list(_load_trajectories(group, feed)) for group in update["groups"]]
        loaded = [Update(**update) for update in updates]
    step.updates = deque(loaded[number] for number in order)
    return news


def _filled_up(indices: list[int | None], feed: PromptFeed) -> list[int]:
    """The sampler's next rows take the places of dropped ones. Every rank draws them all, so the samplers agree."""
    gaps = feed.ranks.gather(indices.count(None))
    fresh = feed.sampler.draw(sum(gaps))[sum(gaps[: feed.ranks.rank]) :] if any(gaps) else []
    return [index for index in indices if index is not None] + fresh[: gaps[feed.ranks.rank]]


def _dump_rows(rows: list[PendingRow], with_groups: bool) -> State:
    groups = [_dump_group(row.group) for row in rows if row.group] if with_groups else None
    return {"indices": [row.index for row in rows], "seeds": [row.seed for row in rows], "rollouts": groups}


def _load_rows(state: State, feed: PromptFeed) -> list[PendingRow]:
    rows = list(map(feed.prepare, state["indices"], state["seeds"]))
    for row, group in zip(rows, state["rollouts"] or (), strict=False):
        prompt = load_prompt(group, row.prompt.result())
        completions = [load_completion(each, feed.family, prompt.example) for each in group["completions"]]
        row.group = Group(prompt, completions, group["version"])
    return rows


def _dump_group(group: Group) -> State:
    completions = list(map(dump_completion, group.completions))
    return dump_prompt(group.prompt) | {"completions": completions, "version": group.version}


def _dump_trajectories(rows: Trajectories) -> State:
    dumped = [vars(row) | {"prompt": None, "completion": dump_completion(row.completion)} for row in rows]
    return dump_prompt(rows[0].prompt) | {"rows": dumped}


def _load_trajectories(state: State, feed: PromptFeed) -> Iterator[Trajectory]:
    prompt = load_prompt(state, feed.encode(state["index"]))
    for row in state["rows"]:
        completion = load_completion(row["completion"], feed.family, prompt.example)
        yield Trajectory(**row | {"prompt": prompt, "completion": completion})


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


def _dump_media(media: Media) -> State:
    pixels = torch.from_numpy(np.array(media.image))
    return {"pixels": pixels, "original_size": media.original_size, "crop": media.crop and asdict(media.crop)}


def _span_fields(state: State) -> State:
    media = [
        Media(Image.fromarray(each["pixels"].numpy()), each["original_size"], each["crop"] and Crop(**each["crop"]))
        for each in state["media"]
    ]
    return state | {"media": media}
