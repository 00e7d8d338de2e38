"""A user's `rollout_func`, as an engine."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from vlm_grpo.engines.base import LocalEngine
from vlm_grpo.errors import EngineError
from vlm_grpo.records import Clip, Completion, Group, Prompt, Sampling


class FunctionEngine(LocalEngine):
    """As in TRL, the function gets each prompt once for each completion that it must return."""

    def __init__(self, function: Callable[[list[Any]], dict[str, Any]]) -> None:
        super().__init__()
        self.function = function

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> list[Group]:
        repeated = [turns for prompt in prompts for turns in _copies(prompt, sampling.n)]
        return _groups(dict(self.function(repeated)), prompts, sampling, self.version)


def _copies(prompt: Prompt, count: int) -> list[Any]:
    images = list(prompt.example.images)
    return [_with_media(copy.deepcopy(prompt.example.prompt), images, prompt.clips) for _ in range(count)]


def _with_media(prompt: Any, originals: list[Any], clips: list[Clip]) -> Any:
    """An image part gets the original, and a video part the sampled frames."""
    fillings = {
        "image": iter([{"image": image} for image in originals]),
        "video": iter([{"video": clip.frames, "video_metadata": clip.metadata} for clip in clips]),
    }
    for turn in [] if isinstance(prompt, str) else prompt:
        if all(part["type"] == "text" for part in turn["content"]) and not (originals or clips):
            turn["content"] = "".join(part["text"] for part in turn["content"])
        else:
            turn["content"] = [p | next(fillings[p["type"]]) if p["type"] in fillings else p for p in turn["content"]]
    return prompt


def _groups(output: dict[str, Any], prompts: Sequence[Prompt], sampling: Sampling, version: int) -> list[Group]:
    count = len(prompts) * sampling.n
    if missing := sorted({"prompt_ids", "completion_ids", "logprobs"} - output.keys()):
        raise EngineError(f"rollout_func must also return {', '.join(missing)}.")
    prompt_ids, ids = output.pop("prompt_ids"), output.pop("completion_ids")
    logps, masks = (output.pop(name, None) or [None] * count for name in ("logprobs", "env_mask"))
    if not len(prompt_ids) == len(ids) == len(logps) == count or not all(map(len, ids)):
        raise EngineError(f"rollout_func got {count} prompts, and must return a non-empty completion for each.")
    if any(token in sampling.banned_ids for completion in ids for token in completion):
        raise EngineError(f"rollout_func sampled an image or video placeholder. Ban the ids {sampling.banned_ids}.")
    groups = []
    for number, prompt in enumerate(prompts):
        rows = range(number * sampling.n, (number + 1) * sampling.n)
        completions = [
            Completion.of(list(ids[r]), logps[r], ids[r][-1] not in sampling.stop_ids, masks[r]) for r in rows
        ]
        columns = {name: [v[r] if isinstance(v, list) else v for r in rows] for name, v in output.items()}
        groups.append(Group(with_ids(prompt, [list(prompt_ids[r]) for r in rows]), completions, version, columns))
    return groups


def with_ids(prompt: Prompt, versions: list[list[int]]) -> Prompt:
    """A text prompt is trained as the function tokenised it."""
    ids = versions[0]
    if any(other != ids for other in versions) or (prompt.vision and ids != prompt.ids):
        raise EngineError(
            f"{prompt.example.origin}: rollout_func's prompt_ids differ within the group, or from the processor's for "
            "a prompt with images. Tokenise it with `trainer.processing_class`, after the same resizing."
        )
    if ids == prompt.ids:
        return prompt
    return replace(prompt, ids=ids, positions=torch.arange(len(ids)).expand(len(prompt.positions), -1))
