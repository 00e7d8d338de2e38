"""The log-probs of completions, from one packed row or from its slow twin, padded rows.

The model has TRL's fused head, which takes `fused_lm_head=True` and never holds tokens × vocabulary logits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.families import Family
from vlm_grpo.packing.hooks import shared_prompt
from vlm_grpo.packing.layout import Layout, Piece, pack


@dataclass(frozen=True)
class TokenScores:
    """One value for each completion token of the pieces, in order."""

    logps: Tensor
    entropies: Tensor | None
    allowed_logps: Tensor  # renormalised without the banned tokens, as an engine reports them; no gradient
    aux_loss: Tensor | None = None

    def first(self, tokens: int) -> "TokenScores":
        entropies = None if self.entropies is None else self.entropies[:tokens]
        return TokenScores(self.logps[:tokens], entropies, self.allowed_logps[:tokens], self.aux_loss)


@contextmanager
def packed_scores(
    model: Any, bare: Any, family: Family, pieces: Sequence[Piece], **options: Any
) -> Iterator[TokenScores]:
    """Run `model`, which may wrap the Transformers model `bare`. A backward pass belongs inside the block."""
    row = pack(pieces, bare.device)
    with shared_prompt(bare, Layout.of(pieces)) as attender:
        output = model(
            input_ids=row.input_ids,
            position_ids=family.position_ids(row.positions),
            **family.image_inputs([piece.prompt for piece in pieces], bare.device),
            attender=attender,
            shift_labels=row.targets,
            **_head_options(family, row.targets),
            **options,
        )
        yield _scores(output)


@contextmanager
def padded_scores(
    model: Any, bare: Any, family: Family, pieces: Sequence[Piece], **options: Any
) -> Iterator[TokenScores]:
    """The same with a row, and a copy of the prompt and its images, for each completion."""
    prompts = [piece.prompt for piece in pieces for _ in piece.completions]
    inputs = family.collate(prompts, [ids for piece in pieces for ids in piece.completions], device=bare.device)
    yield _scores(model(**inputs, **_head_options(family, inputs["labels"]), **options))


def _head_options(family: Family, labels: Tensor) -> dict[str, Any]:
    banned = torch.tensor(family.banned_ids, device=labels.device).expand(*labels.shape, -1)
    return {"fused_lm_head": True, "score_ids": banned if family.banned_ids else None}


def _scores(output: Any) -> TokenScores:
    scored = output.label_mask
    logps = output.log_probs[scored]
    allowed_logps = logps.detach()
    if output.score_log_probs is not None:
        allowed_logps = allowed_logps - torch.log1p(-output.score_log_probs.detach()[scored].exp().sum(-1))
    return TokenScores(
        logps, None if output.entropy is None else output.entropy[scored], allowed_logps, output.aux_loss
    )
