"""Our sampling settings as vLLM takes them, and its outputs as our completions."""

import math
import random

import torch
from torch import Tensor
from vllm import CompletionOutput, RequestOutput, SamplingParams
from vllm.sampling_params import RequestOutputKind

from vlm_grpo.engines.vllm.messages import Request
from vlm_grpo.records import Completion, Sampling, Turn


def sampling_params(request: Request, has_mask: bool) -> SamplingParams:
    """An engine that returns sampling masks refuses a temperature of 0, so there greedy means top_k=1."""
    sampling = request.sampling
    as_top_1 = has_mask and not sampling.temperature
    return SamplingParams(
        n=sampling.n if sampling.temperature else 1,  # vLLM refuses several greedy completions
        # Completion i is seeded with seed + i, so nearby seeds would share random numbers.
        seed=random.Random(request.seed).getrandbits(62),
        max_tokens=sampling.max_tokens,
        temperature=1.0 if as_top_1 else sampling.temperature,
        top_p=sampling.top_p,
        top_k=1 if as_top_1 else sampling.top_k,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        ignore_eos=True,  # the trainer's stop tokens are the only ones
        stop_token_ids=list(sampling.stop_ids),
        logit_bias=dict.fromkeys(sampling.banned_ids, -math.inf) or None,
        logprobs=sampling.top_k if sampling.with_support and not has_mask else 0,
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def completions_of(output: RequestOutput, sampling: Sampling) -> list[Completion]:
    completions = []
    for sampled in sorted(output.outputs, key=lambda sampled: sampled.index):
        ids = list(sampled.token_ids)
        rollout_logps = [sampled.logprobs.logprobs[start] for start in sampled.logprobs.start_indices]
        support_ids = _support_ids(sampled) if sampling.with_support else None
        versions = [int(span.version) for span in sampled.weight_versions for _ in range(span.start, span.end)]
        turn = Turn(ids, rollout_logps, support_ids=support_ids, versions=versions)
        completions.append(Completion([turn], truncated=ids[-1] not in sampling.stop_ids))
    return completions if sampling.temperature else completions * sampling.n


def _support_ids(sampled: CompletionOutput) -> Tensor:
    """[C, K]: the sampling mask, or without one the top log-probs' tokens that the filters left a chance."""
    if sampled.sampling_mask is not None:
        rows = sampled.sampling_mask.token_ids
    else:
        rows = [[token for token, entry in top.items() if entry.logprob > -math.inf] for top in sampled.logprobs]
    width = max(map(len, rows))
    return torch.tensor([row + [-1] * (width - len(row)) for row in rows], dtype=torch.int32)
