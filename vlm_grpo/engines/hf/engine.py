"""The Transformers engine: the policy itself generates, on the ranks that train it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from vlm_grpo.engines.base import Job, LocalEngine, Ticket
from vlm_grpo.engines.hf.batch import Batch
from vlm_grpo.engines.hf.episodes import EpisodeDecoder
from vlm_grpo.engines.hf.memory import CachedState, prefix_of, read
from vlm_grpo.engines.hf.sampler import Row, Sampler
from vlm_grpo.families import Family
from vlm_grpo.packing.attention import ragged_sdpa
from vlm_grpo.packing.cpu_linear import fast_cpu_linear
from vlm_grpo.packing.features import FeatureMemory
from vlm_grpo.packing.hooks import segmented_tower
from vlm_grpo.records import Completion, Continued, Group, Prompt, Sampling

MAX_ROWS = 256  # completions decoded together, unless a run's plan finds room for fewer


class TransformersEngine(LocalEngine):
    def __init__(
        self, model: PreTrainedModel, family: Family, *, frozen_tower: bool = False, share_prompt: bool = True
    ) -> None:
        super().__init__()
        self.model, self.family, self.frozen_tower = model, family, frozen_tower
        self.shared = share_prompt and not family.why_not_packable()
        self.episodes: EpisodeDecoder | None = None
        self.features = FeatureMemory()
        self.max_rows = MAX_ROWS

    def poll(self) -> dict[Ticket, Group]:
        """Plain prompts are sampled to their end. Turns of episodes go on for a few steps, so that others can join."""
        turns = {ticket: job for ticket, job in self.jobs.items() if self.shared and isinstance(job.prompt, Continued)}
        self.jobs = {ticket: job for ticket, job in self.jobs.items() if ticket not in turns}
        groups = super().poll()
        self.jobs |= turns
        if not turns:
            return groups
        if self.episodes is None or self.episodes.version != self.version:
            self.episodes = EpisodeDecoder(self.model, self.family, self.frozen_tower, self.max_rows, self.version)
        with self._running():
            finished = self.episodes.advance(turns)
        return groups | {t: Group(self.jobs.pop(t).prompt, found, self.version) for t, found in finished.items()}

    def release(self, prompt: Prompt) -> None:
        if self.episodes:
            self.episodes.release(prompt)

    def close(self) -> None:
        self.jobs, self.episodes, self.features = {}, None, FeatureMemory()

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> list[Group]:
        jobs = [Job(prompt, sampling, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        size = max(1, self.max_rows // sampling.n)
        with self._running():
            if self.shared:
                groups = [each for at in range(0, len(jobs), size) for each in self._decode(jobs[at : at + size])]
            else:
                groups = generate_plainly(self.model, self.family, prompts, sampling, seeds)
        return [Group(*pair, self.version) for pair in zip(prompts, groups, strict=True)]

    def _decode(self, jobs: Sequence[Job]) -> list[list[Completion]]:
        batch, prefixes = Batch(self.model, self.family), [prefix_of(job.prompt, CachedState()) for job in jobs]
        if self.frozen_tower:
            self.features.cache_features(self.model, self.family, [span for job in jobs for span in job.prompt.spans])
        read(self.model, self.family, prefixes, self.frozen_tower)
        batch.join([(place, job, prefixes[place].memory, CachedState()) for place, job in enumerate(jobs)])
        ended: dict[tuple[int, int], Completion] = {}
        while batch.rows:
            for row, completion, _ in batch.step():
                ended |= {(row.ticket, member): replace(completion) for member in row.members}
        return [[ended[place, member] for member in range(job.sampling.n)] for place, job in enumerate(jobs)]

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.no_grad(), ragged_sdpa(), fast_cpu_linear(self.model), ExitStack() as stack:
            if self.shared:
                stack.enter_context(segmented_tower(self.model, self.family))
            stack.callback(self.model.train, self.model.training)
            self.model.eval()
            yield


def generate_plainly(
    model: PreTrainedModel, family: Family, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]
) -> list[list[Completion]]:
    """The slow twin, for models that cannot be packed: `generate` on a copy of the prompt for each completion."""
    config = GenerationConfig(
        max_new_tokens=sampling.max_tokens,
        eos_token_id=list(sampling.stop_ids) or None,
        pad_token_id=family.tokenizer.eos_token_id,
        do_sample=False,
        repetition_penalty=1.0,
        use_cache=True,
        disable_compile=True,
    )
    groups = []
    for prompt, seed in zip(prompts, seeds, strict=True):
        whole = Row.of(0, Job(prompt, sampling, seed))
        rows = [whole.fork([member]) for member in whole.members]
        inputs = family.collate([prompt] * sampling.n, device=model.device)
        choose = LogitsProcessorList([partial(_force, Sampler(sampling, model.device), rows)])
        model.generate(**inputs, generation_config=config, logits_processor=choose)
        groups.append([completion for row in rows if (completion := row.completion)])
    return groups


def _force(sampler: Sampler, rows: list[Row], input_ids: Tensor, logits: Tensor) -> Tensor:
    """A logits processor that leaves greedy search only the sampler's choice."""
    for row, draws in zip(rows, sampler.draw(logits, rows), strict=True):
        if not row.completion:
            row.extend(draws)
    tokens = input_ids.new_tensor([row.token for row in rows])
    return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)
