"""Where each token of a micro-batch stands in its one packed row.

    [ prefix 1 | prefix 2 | last token of prompt 1 + completion 1a[:-1] | ... 1b[:-1] | ... 2a[:-1] | ... ]

A prefix is a prompt less its last token. That token opens each completion's segment, so that every position after the
prefixes predicts exactly one completion token. A prefix sees itself; a completion sees its prefix and itself.
An episode is one completion. Its replies, images included, stand in its segment, and are nobody's target.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlm_grpo.families.base import FILLER, IGNORED
from vlm_grpo.records import Completion, Prompt, Span, Turn

Spans = tuple[tuple[int, int], ...]  # starts and ends


@dataclass(frozen=True)
class Piece:
    """A prompt with some or all of its group's completions."""

    prompt: Prompt
    rows: Sequence[Completion]


def spans_of(pieces: Sequence[Piece]) -> list[Span]:
    """What may hold images, in the order of the packed row, which is the order that the model hands features out in."""
    prompts = [span for piece in pieces for span in piece.prompt.spans]
    return prompts + [reply for piece in pieces for row in piece.rows for reply in row.replies]


def labels_of(completion: Completion) -> list[int]:
    return [token if own else IGNORED for token, own in zip(completion.ids, completion.loss_mask, strict=True)]


@dataclass(frozen=True)
class PackedLayout:
    prefix_lengths: tuple[int, ...]  # one per piece
    completion_lengths: tuple[tuple[int, ...], ...]  # for each piece, one per completion
    images: tuple[Spans, ...] = ()  # for each piece, if the model needs to know where they are
    row_images: tuple[Spans, ...] = ()  # the same for each completion, counted from the start of its segment

    @classmethod
    def of(cls, pieces: Sequence[Piece], image_ids: Collection[int] = ()) -> "PackedLayout":
        segments = (_segment(piece.prompt, row) for piece in pieces for row in piece.rows)
        return cls(
            tuple(len(piece.prompt.ids) - 1 for piece in pieces),
            tuple(tuple(len(row.ids) for row in piece.rows) for piece in pieces),
            tuple(runs_of(piece.prompt.ids[:-1], image_ids) for piece in pieces) if image_ids else (),
            tuple(runs_of(segment, image_ids) for segment in segments) if image_ids else (),
        )

    @cached_property
    def prefix_tokens(self) -> int:
        return sum(self.prefix_lengths)

    @cached_property
    def row_lengths(self) -> tuple[int, ...]:
        """Every completion's length, in order."""
        return tuple(length for lengths in self.completion_lengths for length in lengths)

    @cached_property
    def owners(self) -> tuple[int, ...]:
        """Every completion's piece."""
        return tuple(piece for piece, lengths in enumerate(self.completion_lengths) for _ in lengths)

    @cached_property
    def longest(self) -> int:
        """The most tokens in a prefix with one of its completions."""
        pairs = zip(self.prefix_lengths, self.completion_lengths, strict=True)
        return max(prefix + max(lengths, default=0) for prefix, lengths in pairs)


def _segment(prompt: Prompt, completion: Completion) -> list[int]:
    return [prompt.ids[-1], *completion.ids[:-1]]


def runs_of(ids: Sequence[int], wanted: Collection[int]) -> Spans:
    runs = (list(run) for found, run in groupby(range(len(ids)), lambda at: ids[at] in wanted) if found)
    return tuple((run[0], run[-1] + 1) for run in runs)


@dataclass(frozen=True)
class PackedRow:
    input_ids: Tensor  # [1, T]
    positions: Tensor  # [A, 1, T]
    targets: Tensor  # [1, scored tokens]
    scored: Tensor | None  # where in the row those are predicted; None if everywhere after the prefixes


def pack(pieces: Sequence[Piece], device: torch.device) -> PackedRow:
    ids = [token for piece in pieces for token in piece.prompt.ids[:-1]]
    positions = [piece.prompt.positions[:, :-1] for piece in pieces]
    prefix_tokens, labels = len(ids), list[int]()
    for piece in pieces:
        for row in piece.rows:
            ids += _segment(piece.prompt, row)
            positions.append(piece.prompt.positions[:, -1:] + pad(row.offsets[:, :-1] + 1, (1, 0)))
            labels += labels_of(row)
    targets, scored = torch.tensor(labels, dtype=torch.long), None
    if IGNORED in labels:
        places = (targets != IGNORED).nonzero()[:, 0]
        targets, scored = targets[places], (prefix_tokens + places).to(device)
    return PackedRow(
        torch.tensor([ids], device=device),
        torch.cat(positions, dim=1)[:, None].to(device),
        targets[None].to(device),
        scored,
    )


# A mixture of experts routes each token by itself, so sharing a prefix changes only its balancing loss. That counts the
# tokens of padded rows: a prefix once per completion, and each completion's last token, which `pack` leaves out.


def with_last_tokens(pieces: Sequence[Piece]) -> list[Piece]:
    """Each completion gets one more target, which is not scored, and so its last token becomes an input."""
    last = Turn([IGNORED], None)
    return [Piece(piece.prompt, [replace(row, turns=[*row.turns, last]) for row in piece.rows]) for piece in pieces]


def token_weights(pieces: Sequence[Piece], device: torch.device) -> Tensor:
    """[1, T], which the balancing loss takes as the attention mask. A filler counts only where nothing else does."""
    counts = [piece.prompt.example.index != FILLER for piece in pieces]
    counts = counts if any(counts) else [True] * len(pieces)
    weights = [count * len(piece.rows) for count, piece in zip(counts, pieces, strict=True)] + counts
    lengths = [len(piece.prompt.ids) - 1 for piece in pieces]
    lengths += [sum(len(row.ids) for row in piece.rows) for piece in pieces]
    return torch.tensor(weights).repeat_interleave(torch.tensor(lengths))[None].to(device)
