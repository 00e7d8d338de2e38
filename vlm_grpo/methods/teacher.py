"""On-policy distillation: a teacher scores the student's own tokens, with each prompt computed once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.trainer.utils import maybe_gather_lm_head_ctx

from vlm_grpo.families import Family
from vlm_grpo.grpo.batches import MicroBatch, Trajectories, Trajectory
from vlm_grpo.grpo.learner import Scoring
from vlm_grpo.grpo.loss import LossFunc, TokenBatch
from vlm_grpo.grpo.passes import Passes
from vlm_grpo.methods.retelling import retold
from vlm_grpo.packing.logps import TokenScores
from vlm_grpo.records import Completion, ScoredGroup

LARGEST_GAP = 10.0  # between the two models' log-probs of a sampled token


@dataclass
class Teacher:
    model: nn.Module  # as DeepSpeed has wrapped it
    passes: Passes  # its own
    student: Passes
    _rows: dict[Trajectory, Trajectory] = field(default_factory=dict)  # the student's, as the teacher reads them
    _gaps: dict[int, Tensor] = field(default_factory=dict)  # [C], by the id of each completion of the last update

    def prepare(self, groups: Sequence[Trajectories], step: int) -> None:
        with self.passes.ranks.together():
            own = [retold(rows, self.student.family, self.passes.family) for rows in groups]
        self.passes.cache_features(own)
        self._rows = {row: its for pair in zip(groups, own, strict=True) for row, its in zip(*pair, strict=True)}
        self._gaps = {}

    @contextmanager
    def scores(self, run: Scoring, batch: MicroBatch) -> Iterator[TokenScores]:
        """The teacher runs first, so that its activations are gone before the student's are there."""
        parts = [[[self._rows[row] for row in equal] for equal in part] for part in batch.parts]
        own, teacher = MicroBatch(parts, self.passes.needs_tower()), self.passes.policy
        scoring = self.passes.scores(self.model, teacher, own)
        with torch.no_grad(), self.passes.autocast(), _last_states(teacher) as teacher_states, scoring as taught:
            self.passes.meter.tokens["teacher"] += self.passes.tokens(own)
        with _last_states(self.student.policy) as student_states, run(batch) as scores:
            device = scores.logps.device
            logps = _spread(taught.logps[_written(own.rows).to(device)], batch.rows)
            extras = {"teacher_logps": logps}
            if self.passes.args.teacher_kl == "full":
                computed = [row for rows in batch.computed for row in rows]
                count = max(1, int(_written(computed).sum()))  # with none, the filler's: every rank gathers the heads
                states = _scored(student_states[0], scores)[:count], _scored(teacher_states[0], taught)[:count]
                kl = self._reverse_kl(*states)
                extras["teacher_kl"] = _spread(kl, computed)[batch.sources().to(device)] if computed else kl[:0]
            self._gaps |= {id(row.completion): gap for row, gap in batch.split(logps - scores.logps)}
            yield replace(scores, extras=scores.extras | extras)

    def loss(self, inner: LossFunc, batch: TokenBatch) -> Tensor:
        coef, teacher_logps = batch.args.teacher_coef, batch.extras["teacher_logps"]
        if (kl := batch.extras.get("teacher_kl")) is not None:
            batch.log("teacher/kl", kl)
            return inner(batch) + coef * kl
        batch.log("teacher/kl", batch.policy_logps - teacher_logps)
        gap = (teacher_logps - batch.old_logps).clamp(-LARGEST_GAP, LARGEST_GAP)
        return inner(replace(batch, advantages=batch.advantages + coef * gap))

    def with_disagreement(self, group: ScoredGroup) -> ScoredGroup:
        """For the report, if this rank has just trained on the group."""
        if not all(id(completion) in self._gaps for completion in group.completions):
            return group
        pieces = [_pieces(each, self._gaps[id(each)].tolist(), self.student.family) for each in group.completions]
        return replace(group, disagreement=pieces)

    def _reverse_kl(self, student_states: Tensor, teacher_states: Tensor) -> Tensor:
        """[tokens], over the whole vocabulary, a tile at a time."""
        student, teacher = self.student.policy, self.passes.policy
        heads = [
            (head.weight, head.bias) for head in (student.get_output_embeddings(), teacher.get_output_embeddings())
        ]
        shaping = (*_logit_shaping(student), *_logit_shaping(teacher))
        with self.passes.autocast(), maybe_gather_lm_head_ctx(*heads[0]):
            arguments = (student_states, *heads[0], teacher_states, *heads[1], 1.0, self.passes.args.temperature)
            return ChunkedDivergenceFunction.apply(*arguments, *shaping)[0]


@contextmanager
def _last_states(model: Any) -> Iterator[list[Tensor]]:
    """What the model hands its head."""
    states: list[Tensor] = []
    with model.base_model.register_forward_hook(lambda _, __, output: states.append(output.last_hidden_state)):
        yield states


def _scored(states: Tensor, scores: TokenScores) -> Tensor:
    return states[:, : scores.has_label.size(1)][scores.has_label]


def _written(rows: Trajectories) -> Tensor:
    return torch.tensor([own for row in rows for own in row.completion.loss_mask], dtype=torch.bool)


def _spread(values: Tensor, rows: Trajectories) -> Tensor:
    """From one value per token that the model wrote to one per token. Tools' replies get 0."""
    written = _written(rows).to(values.device)
    return values.new_zeros(len(written)).masked_scatter(written, values)


def _logit_shaping(model: Any) -> tuple[float, float | None]:
    config = model.config.get_text_config()
    scale = getattr(config, "logit_scale", None) or 1 / getattr(config, "logits_scaling", 1.0)
    return scale, getattr(config, "final_logit_softcapping", None)


def _pieces(completion: Completion, gaps: list[float], family: Family) -> list[tuple[str, float]]:
    """The written text, cut where a token ends on a whole character, each piece with its tokens' summed gap."""
    pieces, pending, total = [], list[int](), 0.0
    for token, is_written, gap in zip(completion.ids, completion.loss_mask, gaps, strict=True):
        if is_written:
            pending, total = [*pending, token], total + gap
            if not (text := family.tokenizer.decode(pending)).endswith("\ufffd") or len(pending) > 3:
                pieces.append((text, total))
                pending, total = [], 0.0
    return pieces
