"""The records that pass between the rooms of the package.

Shapes, here and everywhere: P is a prompt's length, G the completions of a group, C a completion's length,
T the tokens of a packed row, H heads, D a head's size, and A position axes (3 for Qwen's M-RoPE, otherwise 1).
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

Message = dict[str, Any]
"""A chat turn: `role`, and as `content` a list of `{"type": "text", "text": ...}` and `{"type": "image"}` parts."""


@dataclass(frozen=True, eq=False)
class Example:
    """One row of a data set, with its images decoded."""

    index: int  # position in the data set
    origin: str  # how a message names the row: "Row 412 of train.jsonl (scenes/0412.png)"
    prompt: list[Message] | str  # one image part an image, in order; a plain string gets no chat template
    images: list[Image] = field(default_factory=list)  # RGB, upright, at their original size
    problem: str = ""  # the bare question
    solution: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # what rewards get as keywords, `solution` included


@dataclass(frozen=True, eq=False)
class Prompt:
    """An example as a model takes it. Prompts compare by identity: equal ids can stand for different images."""

    example: Example
    text: str  # the rendered chat template
    ids: list[int]  # [P], image placeholders expanded
    engine_ids: list[int]  # the same with one placeholder an image, for an engine that expands them itself
    images: list[Image]  # resized, as the engine gets them
    vision: dict[str, Tensor]  # the vision tower's inputs; empty with no image
    positions: Tensor  # [A, P]
    cache: dict[str, Tensor] = field(default_factory=dict)  # a frozen tower's features, once they are computed


@dataclass(frozen=True)
class Sampling:
    """How an engine draws completions."""

    n: int
    max_tokens: int
    stop_ids: tuple[int, ...]
    banned_ids: tuple[int, ...] = ()  # never sampled
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # [C], the stop token included
    rollout_logps: list[float] | None  # [C], under the distribution that was sampled from
    truncated: bool  # it reached the length limit without a stop token
    loss_mask: list[int] | None = None  # [C], 0 where a `rollout_func` wrote the token and the model did not


@dataclass(frozen=True, eq=False)
class Rollout:
    """A prompt and the completions that an engine drew for it."""

    prompt: Prompt
    completions: list[Completion]  # [G]
    version: int  # the weights that drew them, counted in optimiser steps
    columns: dict[str, list[Any]] = field(default_factory=dict)  # a `rollout_func`'s own fields, [G] each


@dataclass(frozen=True, eq=False)
class Group:
    """A scored rollout."""

    rollout: Rollout
    texts: list[str]  # [G], decoded
    rewards: dict[str, list[float | None]]  # [G] for each reward's name; None where it does not apply
    totals: list[float | None]  # [G], the weighted sum; None where no reward applies
    accuracy: list[float | None]  # [G], the reward that says whether the answer is right (1 or more is right)
    advantages: list[float] = field(default_factory=list)  # [G]; empty in validation

    @property
    def example(self) -> Example:
        return self.rollout.prompt.example
