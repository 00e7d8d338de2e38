"""The log-probs of completions, from one packed row or from its slow twin, padded rows.

The model has TRL's fused head, which takes `fused_lm_head=True` and never holds tokens × vocabulary logits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from vlm_grpo.families import Family
from vlm_grpo.families.base import IGNORED
from vlm_grpo.packing.hooks import shared_prompt
from vlm_grpo.packing.layout import PackedLayout, Piece, labels_of, pack, spans_of, token_weights, with_last_tokens
from vlm_grpo.records import Completion, Prompt

MOST_LISTED = 1024  # banned or allowed tokens, each of which costs a value per token of the micro-batch


@dataclass(frozen=True)
class TokenScores:
    """One value for each completion token of the pieces, in order. A reply's tokens have 0."""

    logps: Tensor
    entropies: Tensor | None
    allowed_logps: Tensor  # renormalised without the banned tokens, as an engine reports them; no gradient
    aux_loss: Tensor | None = None
    has_label: Tensor = field(default_factory=torch.Tensor)  # [rows, positions], of the states that reach the head
    extras: dict[str, Tensor] = field(default_factory=dict)  # what a method adds, by name

    def at(self, tokens: Tensor | slice) -> "TokenScores":
        return replace(
            self,
            logps=self.logps[tokens],
            entropies=None if self.entropies is None else self.entropies[tokens],
            allowed_logps=self.allowed_logps[tokens],
            extras={name: values[tokens] for name, values in self.extras.items()},
        )


@contextmanager
def packed_scores(
    model: Any, bare: Any, family: Family, pieces: Sequence[Piece], **options: Any
) -> Iterator[TokenScores]:
    """Run `model`, which may wrap the Transformers model `bare`. A backward pass belongs inside the block."""
    balances = bool(options.get("output_router_logits"))
    computed = with_last_tokens(pieces) if balances else pieces
    if balances:
        options["attention_mask"] = token_weights(computed, bare.device)
    row, layout = pack(computed, bare.device), PackedLayout.of(computed, family.whole_image_ids)
    head = _Head(family, row.targets, pieces, options)
    with shared_prompt(bare, layout, family.layers(bare), balances, row.scored) as attender:
        output = model(
            input_ids=family.model_ids(row.input_ids),
            position_ids=family.position_ids(row.positions),
            **family.image_inputs(spans_of(pieces), bare.device),
            attender=attender,
            shift_labels=row.targets,
            **head.options,
        )
        yield head.scores(output)


@contextmanager
def padded_scores(
    model: Any, bare: Any, family: Family, pieces: Sequence[Piece], **options: Any
) -> Iterator[TokenScores]:
    """The same with a row, and a copy of the prompt and its images, for each completion."""
    inputs = padded_rows(family, [(piece.prompt, row) for piece in pieces for row in piece.rows], device=bare.device)
    head = _Head(family, inputs["labels"], pieces, options)
    yield head.scores(model(**inputs, **head.options))


def padded_rows(family: Family, rows: Sequence[tuple[Prompt, Completion]], **options: Any) -> dict[str, Any]:
    """As `Family.collate`, with a completion after each prompt. Only what the model wrote gets a label."""
    inputs = family.collate([prompt.continued(completion.turns) for prompt, completion in rows], **options)
    inputs["labels"] = torch.full_like(inputs["input_ids"], IGNORED)
    for labels, (prompt, completion) in zip(inputs["labels"], rows, strict=False):  # a filler's row may follow
        labels[len(prompt.ids) : len(prompt.ids) + len(completion.ids)] = labels.new_tensor(labels_of(completion))
    return inputs


class _Head:
    """What to ask of the fused head, so that its log-probs can be compared with an engine's."""

    def __init__(self, family: Family, labels: Tensor, pieces: Sequence[Piece], options: dict[str, Any]) -> None:
        """`options` go to the model, but for `suppressed` ids and `support_ids`, [tokens, K] without a filler's."""
        self.options: dict[str, Any] = options | {"fused_lm_head": True}
        suppressed, support_ids = self.options.pop("suppressed", ()), self.options.pop("support_ids", None)
        written = torch.tensor([own for piece in pieces for row in piece.rows for own in row.loss_mask]).bool()
        self.written = None if written.all() else written.to(labels.device)
        self.lists_allowed = self.comparable = False
        if support_ids is not None:  # no banned token is among them
            own = nn.functional.pad(labels[labels != IGNORED, None], (0, support_ids.size(1) - 1), value=-1)
            support_ids = support_ids[written[: len(support_ids)]]
            own[: len(support_ids)] = support_ids.to(own)
            self.options["support_ids"] = own.new_zeros(*labels.shape, own.size(1)).index_put((labels != IGNORED,), own)
            self.comparable = True
            return
        listed, vocabulary = {*family.banned_ids, *suppressed}, range(family.config.get_text_config().vocab_size)
        if 2 * len(listed) > len(vocabulary):
            listed, self.lists_allowed = set(vocabulary) - listed, True
        self.comparable = len(listed) <= MOST_LISTED
        if listed and self.comparable:
            self.options["score_ids"] = torch.tensor(sorted(listed), device=labels.device).expand(*labels.shape, -1)

    def scores(self, output: Any) -> TokenScores:
        scored = output.label_mask
        logps = output.log_probs[scored]
        allowed_logps = logps.detach() if self.comparable else torch.full_like(logps, torch.nan)
        if output.score_log_probs is not None:
            listed = output.score_log_probs.detach()[scored].logsumexp(-1)
            allowed_logps = allowed_logps - (listed if self.lists_allowed else torch.log1p(-listed.exp()))
        entropies = None if output.entropy is None else self._spread(output.entropy[scored])
        return TokenScores(self._spread(logps), entropies, self._spread(allowed_logps), output.aux_loss, scored)

    def _spread(self, values: Tensor) -> Tensor:
        written = self.written
        return values if written is None else values.new_zeros(len(written)).masked_scatter(written, values)
