"""Draws tokens so that a completion depends on its own seed, and not on what else is in the batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from vlm_grpo.engines.base import Job, Ticket
from vlm_grpo.records import Completion, Sampling

Draw = tuple[int, float]  # a token and its log-prob


@dataclass(eq=False)
class Row:
    """Completions of one job that are equal so far, and so are computed once."""

    ticket: Ticket
    job: Job
    uniforms: np.ndarray  # [G, C], the job's random numbers: one for each token of each completion
    members: list[int]  # which of the job's completions these are
    ids: list[int] = field(default_factory=list)
    rollout_logps: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, ticket: Ticket, job: Job) -> "Row":
        shape, generator = (job.sampling.n, job.sampling.max_tokens), torch.Generator().manual_seed(job.seed)
        return cls(ticket, job, torch.rand(shape, generator=generator).numpy(), list(range(job.sampling.n)))

    @property
    def token(self) -> int:
        """The one that the model reads next."""
        return (self.ids or self.job.prompt.ids)[-1]

    @property
    def completion(self) -> Completion | None:
        """Once it has ended."""
        has_stopped = bool(self.ids) and self.ids[-1] in self.job.sampling.stop_ids
        has_ended = has_stopped or len(self.ids) == self.job.sampling.max_tokens
        return Completion.of(self.ids, self.rollout_logps, not has_stopped) if has_ended else None

    def fork(self, members: list[int]) -> "Row":
        return replace(self, members=members, ids=self.ids.copy(), rollout_logps=self.rollout_logps.copy())

    def extend(self, draws: Sequence[Draw]) -> list["Row"]:
        """With a draw for each member. The first of the rows returned is this one, and the others have forked off."""
        members: dict[int, list[int]] = {}
        for member, (token, _) in zip(self.members, draws, strict=True):
            members.setdefault(token, []).append(member)
        (self.members, *others), logps = members.values(), dict(draws)
        rows = [self, *map(self.fork, others)]
        for row, token in zip(rows, members, strict=True):
            row.ids.append(token)
            row.rollout_logps.append(logps[token])
        return rows


class Sampler:
    def __init__(self, sampling: Sampling, device: torch.device) -> None:
        self.sampling = sampling
        self.banned_ids = torch.tensor(sampling.banned_ids, dtype=torch.long, device=device)
        self.seen: Tensor | None = None  # [B, vocabulary], for the repetition penalty. New rows come last
        self.filters = LogitsProcessorList(
            warper(setting)
            for warper, setting, off in [
                (TopKLogitsWarper, sampling.top_k, 0),
                (TopPLogitsWarper, sampling.top_p, 1.0),
                (MinPLogitsWarper, sampling.min_p, 0.0),
            ]
            if setting != off
        )

    def draw(self, logits: Tensor, rows: Sequence[Row]) -> list[list[Draw]]:
        """For each member of each row, independently. The log-prob is from before top-k, top-p and the penalty."""
        # Weights that have overflowed must reach the trainer's own check, not index outside the vocabulary here.
        logits = logits.float().nan_to_num(0.0, 1e30, -1e30).index_fill_(1, self.banned_ids, -torch.inf)
        logits /= self.sampling.temperature or 1.0
        scores = self.filters(None, self._penalised(logits, rows))
        uniforms = np.zeros((len(rows), max(len(row.members) for row in rows)), np.float32)
        tokens = scores.argmax(-1, keepdim=True).expand(uniforms.shape)
        if self.sampling.temperature > 0:
            for own, row in zip(uniforms, rows, strict=True):
                own[: len(row.members)] = row.uniforms[row.members, len(row.ids)]
            probabilities = scores.softmax(-1)
            totals = probabilities.cumsum(-1)
            points = torch.from_numpy(uniforms).to(logits.device, non_blocking=True) * totals[:, -1:]
            drawn = torch.searchsorted(totals, points, right=True).clamp_(max=totals.size(1) - 1)
            tokens = torch.where(probabilities.gather(1, drawn) > 0, drawn, tokens)  # rounding never picks a banned one
        logps = logits.gather(1, tokens) - logits.logsumexp(-1, keepdim=True)
        padded = torch.stack([tokens.float(), logps], -1).tolist()  # the one wait for the device in a step
        draws = (own[: len(row.members)] for own, row in zip(padded, rows, strict=True))
        return [[(int(token), logp) for token, logp in own] for own in draws]

    def keep(self, places: Tensor) -> None:
        self.seen = None if self.seen is None else self.seen[places]

    def _penalised(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        if (penalty := self.sampling.repetition_penalty) == 1.0:
            return logits
        known = 0 if self.seen is None else len(self.seen)
        new = torch.zeros_like(logits[known:], dtype=torch.bool)
        for own, row in zip(new, rows[known:], strict=True):
            own[row.job.prompt.ids] = True
        self.seen = seen = new if self.seen is None else torch.cat([self.seen, new])
        seen[range(len(rows)), [row.token for row in rows]] = True
        return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
