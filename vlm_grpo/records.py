"""The records that pass between the parts of the package.

Shapes, here and everywhere: P is a prompt's length, G the completions of a group, C a completion's length,
T the tokens of a packed row, H heads, D a head's size, and A position axes (3 for Qwen's M-RoPE, otherwise 1).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


WHOLE_IMAGES = {"do_resize": False, "do_image_splitting": False}  # for an image processor that is given frames

Message = dict[str, Any]
"""A chat turn: `role`, and as `content` a list of `{"type": "text", "text": ...}` and `{"type": "image"}` parts."""

Ending = Literal["answer", "length", "turns", "images"]
"""Why an episode ended: the model called no tool, or it reached the limit on tokens, on turns or on images."""


@dataclass(frozen=True, eq=False)
class Clip:
    """The sampled frames of a video, decoded and resized once, as both the trainer and the engine get them."""

    frames: list[Image]
    timestamps: list[float]  # of each frame, in seconds
    metadata: dict[str, Any]  # for the video processor
    images_before: int | None = None  # in its prompt; set if an engine takes the frames as images


@dataclass(frozen=True, eq=False)
class Example:
    """One row of a data set."""

    index: int  # position in the data set
    origin: str  # how a message names the row: "Row 412 of train.jsonl (scenes/0412.png)"
    prompt: list[Message] | str  # one image part per image, in order; a plain string gets no chat template
    images: Sequence[Image] = field(default_factory=list)  # RGB, upright, full size; decoded when first used
    problem: str = ""  # the bare question
    solution: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # what rewards get as keywords, `solution` included
    videos: Sequence[Any] = ()  # one per video part, in order; not yet decoded
    episode: Sequence[Message] = ()  # recorded assistant and tool turns, for `sft`; an image part holds its `image`
    task: str = ""  # its name, in a mixture


class Rows(Protocol):
    """Examples by number."""

    def __getitem__(self, index: int, /) -> Example: ...


@dataclass(frozen=True)
class Crop:
    """Where a tool cut an image from."""

    source: int  # which of the example's images
    box: tuple[int, int, int, int]  # left, top, right and bottom, in pixels of that image at full size


@dataclass(frozen=True, eq=False)
class Media:
    """An image, resized once, as both the trainer and the engine get it."""

    image: Image
    original_size: tuple[int, int]  # width and height
    crop: Crop | None = None


@dataclass(frozen=True, eq=False)
class Span:
    """Tokens that the model reads and did not write."""

    ids: list[int]  # image placeholders expanded
    media: list[Media] = field(default_factory=list)
    vision: dict[str, Tensor] = field(default_factory=dict)  # the vision tower's inputs; empty with no image
    clips: list[Clip] = field(default_factory=list)
    _: KW_ONLY
    engine_ids: list[int] | None = None  # with one placeholder per image, for an engine that expands them itself
    positions: Tensor | None = None  # [A, length], counted from 0; None if they are consecutive
    cache: dict[str, Tensor] = field(default_factory=dict)  # a frozen tower's features, once they are computed

    @property
    def images(self) -> list[Image]:
        return [media.image for media in self.media]

    @property
    def advance(self) -> int:
        """How far it moves the position on. Under M-RoPE an image does so by its longer side, not by its tokens."""
        return len(self.ids) if self.positions is None else int(self.positions.max()) + 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Prompt(Span):
    """An example as a model takes it. Prompts compare by identity: equal ids can stand for different images."""

    example: Example
    text: str  # the rendered chat template
    engine_ids: list[int] = field()  # `field()` drops the default that it would inherit
    positions: Tensor = field()  # [A, P]
    observed: bool = False  # it holds what an environment's `reset` gave, so the row alone does not give it again
    observation: str = ""  # the text of that, for people to read

    @property
    def spans(self) -> list[Span]:
        """What holds the tower's inputs, in the order of the tokens."""
        return [self]

    def continued(self, turns: Sequence[Turn]) -> Continued:
        """The prompt of an episode's next turn. `turns` is all of the episode so far, and may be empty."""
        import torch

        past = Completion(list(turns), truncated=False)
        replied = [turn.ids + ((turn.reply.engine_ids or turn.reply.ids) if turn.reply else []) for turn in turns]
        return Continued(
            self.ids + past.ids,
            self.media + past.media,
            self.vision,
            self.clips,
            engine_ids=self.engine_ids + [token for ids in replied for token in ids],
            positions=torch.cat([self.positions, self.positions[:, -1:] + 1 + past.offsets], dim=1),
            cache=self.cache,
            example=self.example,
            text=self.text,
            base=self,
            past=past,
        )

    def shortened(self, tokens: int) -> Prompt:
        """Less its last `tokens`, which are text: what a group shares if its episodes open in different ways."""
        end = -tokens or None
        return replace(self, ids=self.ids[:end], engine_ids=self.engine_ids[:end], positions=self.positions[:, :end])


@dataclass(frozen=True, eq=False, kw_only=True)
class Continued(Prompt):
    """A group's prompt and an episode so far. `text`, `vision` and `cache` are those of `base` alone."""

    base: Prompt
    past: Completion

    @property
    def spans(self) -> list[Span]:
        return [self.base, *self.past.replies]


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
    with_support: bool = False  # report `Turn.support_ids`
    blank_tool_images: bool = False  # a control: tools' images keep their size and show nothing


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]  # as the model wrote them: plain values
    failed: bool = False
    result: str = ""  # its text
    images: int = 0  # how many of the reply's images are its own; the calls' images follow each other


@dataclass(frozen=True)
class Turn:
    """Tokens that the model wrote, and what it read next. What an environment opens with is a turn of no tokens."""

    ids: list[int]
    rollout_logps: list[float] | None  # under the distribution that was sampled from
    reply: Span | None = None
    support_ids: Tensor | None = None  # [C, K], the tokens that top-k and top-p left to choose from, padded with -1
    versions: list[int] | None = None  # [C], the weights that drew each token, if they could change meanwhile
    calls: tuple[ToolCall, ...] = ()  # those that were run
    text: str = ""  # in an episode, `ids` decoded, with the markup of its calls


@dataclass(frozen=True)
class Completion:
    """One turn, or an episode: several, with the tokens of tools or of a `rollout_func` in between."""

    turns: list[Turn]
    truncated: bool  # it reached the length limit without a stop token
    # The rest is set for an episode with tools or an environment.
    messages: list[Message] | None = None  # assistant and tool turns, of plain values; image parts stand for `media`
    ending: Ending | None = None
    environment_reward: float | None = None  # from the environment's `get_reward`
    environment_name: str | None = None  # its class, which names that reward
    environment_state: dict[str, Any] | None = None  # its plain attributes, which stand in for it after a resume
    environment: Any = field(default=None, compare=False)  # a lease on the live one; never stored or sent

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"environment": None}

    @classmethod
    def of(
        cls,
        ids: list[int],
        rollout_logps: list[float] | None,
        truncated: bool,
        loss_mask: list[int] | None = None,
        support_ids: Tensor | None = None,
    ) -> Completion:
        """From flat lists, in which a mask of 0 marks the tokens that the model did not write."""
        if not loss_mask or all(loss_mask):
            return cls([Turn(ids, rollout_logps, None, support_ids)], truncated)
        turns, start = [Turn([], rollout_logps and [])], 0
        for written, run in groupby(loss_mask, bool):
            part = slice(start, start := start + len(list(run)))
            if written:
                support = None if support_ids is None else support_ids[part]
                turns.append(Turn(ids[part], rollout_logps and rollout_logps[part], None, support))
            else:
                turns[-1] = replace(turns[-1], reply=Span(ids[part]))
        return cls([turn for turn in turns if turn.ids or turn.reply], truncated)

    @cached_property
    def ids(self) -> list[int]:
        """[C], the stop token included."""
        return [token for turn in self.turns for token in turn.ids + _replied(turn)]

    @cached_property
    def loss_mask(self) -> list[int]:
        """[C], 1 where the model wrote the token."""
        return [flag for turn in self.turns for flag in [1] * len(turn.ids) + [0] * len(_replied(turn))]

    @cached_property
    def rollout_logps(self) -> list[float] | None:
        """[C], 0 in a reply."""
        if any(turn.rollout_logps is None for turn in self.turns):
            return None
        return [value for turn in self.turns for value in (turn.rollout_logps or []) + [0.0] * len(_replied(turn))]

    @property
    def support_ids(self) -> Tensor | None:
        """[C, K], padded with -1. A reply's token has itself alone. Only vLLM reports them."""
        supports = [turn.support_ids for turn in self.turns if turn.support_ids is not None]
        if not supports or (len(self.turns) == 1 and not self.replies):
            return supports[0] if supports else None
        joined = supports[0].new_full((len(self.ids), max(support.size(1) for support in supports)), -1)
        joined[:, 0], start = joined.new_tensor(self.ids), 0
        for turn in self.turns:
            if turn.support_ids is not None:
                joined[start : start + len(turn.ids), : turn.support_ids.size(1)] = turn.support_ids
            start += len(turn.ids) + len(_replied(turn))
        return joined

    @property
    def offsets(self) -> Tensor:
        """[A, C] or [1, C], each token's position, counted from that of the first."""
        import torch

        parts, start = [torch.zeros(1, 0, dtype=torch.long)], 0
        for span in (span for turn in self.turns for span in (Span(turn.ids), turn.reply) if span):
            parts.append(start + (torch.arange(len(span.ids))[None] if span.positions is None else span.positions))
            start += span.advance
        axes = max(map(len, parts))
        return torch.cat([part.expand(axes, -1) for part in parts], dim=1)

    @property
    def replies(self) -> list[Span]:
        return [turn.reply for turn in self.turns if turn.reply]

    @property
    def media(self) -> list[Media]:
        """The images in the replies."""
        return [media for reply in self.replies for media in reply.media]

    @property
    def calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.calls]

    @property
    def reached_limit(self) -> bool:
        """Whether a limit ended it, and not the model."""
        return self.truncated or self.ending not in (None, "answer")


def _replied(turn: Turn) -> list[int]:
    return turn.reply.ids if turn.reply else []


@dataclass(frozen=True, eq=False)
class Group:
    """A prompt and the completions that an engine sampled for it. A rollout is the groups of one round of sampling."""

    prompt: Prompt
    completions: list[Completion]  # [G]
    version: int  # the oldest weights that sampled them, counted in optimiser steps
    columns: dict[str, list[Any]] = field(default_factory=dict)  # a `rollout_func`'s own fields, [G] each

    @property
    def example(self) -> Example:
        return self.prompt.example


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoredGroup(Group):
    texts: list[str]  # [G], decoded
    rewards: dict[str, list[float | None]]  # [G] for each reward's name; None where it does not apply
    totals: list[float | None]  # [G], the weighted sum; None where no reward applies
    accuracy: list[float | None]  # [G], the reward that says whether the answer is right
    failed: list[bool] = field(default_factory=list)  # [G] or empty; a reward gave no verdict, so the total is None
    advantages: list[float] = field(default_factory=list)  # [G]; empty in validation
    disagreement: list[list[tuple[str, float]]] = field(default_factory=list)  # text, and teacher less student
    right_threshold: float = 1.0  # the accuracy from which an answer counts as right

    @property
    def right(self) -> list[bool | None]:
        return [None if value is None else value >= self.right_threshold for value in self.accuracy]

    @property
    def rewards_differ(self) -> bool:
        return len(set(self.totals) - {None}) > 1
