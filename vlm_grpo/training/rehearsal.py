"""A run's largest micro-batch, run once before the first rollout so that a lack of memory shows at once."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator

from vlm_grpo.grpo.batches import Trajectories, Trajectory
from vlm_grpo.grpo.passes import Passes
from vlm_grpo.planning.activations import BatchSize
from vlm_grpo.random_state import random_state_kept
from vlm_grpo.records import Completion, Prompt
from vlm_grpo.training.overrides import overridden


def made_up_groups(batch: BatchSize, prompt: Prompt, token: int, packed: bool) -> list[Trajectories]:
    """Groups of the batch's size, on a real prompt. Padded rows each have a copy of it, so they are one group."""
    count = batch.prompts if packed else 1
    prompts = [replace(prompt, cache={}) for _ in range(count)]
    groups: list[Trajectories] = [[] for _ in range(count)]
    for number in range(batch.completions):
        length = (batch.completion_tokens + number) // batch.completions
        completion = Completion.of([token] * length, None, truncated=True)
        groups[number % count].append(Trajectory(prompts[number % count], completion, completion.loss_mask))
    return groups


def rehearse(
    model: Any, groups: list[Trajectories], passes: Passes, accelerator: Accelerator, accumulates: bool
) -> None:
    """Forwards and backwards with a loss of zero, which leaves the weights, the gradients and the run's results alone.

    `model` is as the Trainer has wrapped it. With `accumulates`, the pass finds gradients already there.
    """
    with_deepspeed = accelerator.state.deepspeed_plugin is not None
    was_training = model.training
    model.train()
    if with_deepspeed:
        model.set_gradient_accumulation_boundary(False)
    elif accumulates:
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.grad = torch.zeros_like(weight)
    with random_state_kept():  # dropout draws random numbers
        with accelerator.autocast():
            passes.cache_features(groups)
        with overridden(passes, merges=False, copies=1):  # the made-up completions are equal, and fill the budget
            batches = passes.micro_batches(groups)
        for batch in batches:
            unreduced = nullcontext() if with_deepspeed else accelerator.no_sync(model)
            with unreduced, passes.scores(model, passes.policy, batch) as scores:
                loss = scores.logps.sum() * 0
                model.backward(loss) if with_deepspeed else loss.backward()
    if not with_deepspeed:  # which adds the first update's gradients to these zeros
        model.zero_grad()
    model.train(was_training)
