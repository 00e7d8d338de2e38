"""Log-probs under the distribution that was really sampled from: top-k's candidates, or all but the suppressed."""

from dataclasses import replace

import pytest
import torch

from tests.training.fixtures import assert_close, fixed_rollouts, gradients, history, make_trainer
from vlm_grpo.records import Completion

pytestmark = pytest.mark.slow


def candidates(token):
    return [token, *((token + 7 * n) % 200 for n in range(1, 1 + token % 5))]


def with_logps(prompts, trainer):
    output = fixed_rollouts(prompts, trainer)
    return output | {"logprobs": [[-(token % 5) / 3 for token in ids] for ids in output["completion_ids"]]}


def with_support(completion):
    rows = [(candidates(token) + [-1] * 5)[:5] for token in completion.ids]
    return Completion([replace(completion.turns[0], support_ids=torch.tensor(rows).int())], completion.truncated)


@pytest.mark.parametrize("share_prompt", [True, False])
def test_with_sampling_masks_the_gradient_equals_stocks(tiny_model, tmp_path, share_prompt):
    def trainer(name, **flags):
        flags |= {"keywords": {"rollout_func": with_logps}, "vllm_importance_sampling_mode": "token_truncate"}
        made = make_trainer(tiny_model(), tmp_path / name, beta=0.1, **flags)
        made.use_vllm = made.args.use_vllm = True  # the correction alone, with no engine
        made._last_loaded_step = 0
        return made

    ours, stock = trainer("ours", share_prompt=share_prompt), trainer("stock", stock=True)
    collect, generate = ours.engine.collect, stock._generate
    ours.engine.collect = lambda tickets: [
        replace(g, completions=list(map(with_support, g.completions))) for g in collect(tickets)
    ]

    def generate_with_masks(*arguments):
        found = list(generate(*arguments))
        found[5] = [list(map(candidates, ids)) for ids in found[1]]
        return found

    stock._generate = generate_with_masks
    wanted = gradients(stock)
    assert_close(gradients(ours), wanted)
    with pytest.raises(AssertionError):
        assert_close(gradients(trainer("unmasked")), wanted)


@pytest.mark.parametrize("suppressed", [60, 250])
def test_suppressed_tokens_leave_the_gap_at_zero(tiny_model, tmp_path, suppressed):
    flags = {"keywords": {"rollout_func": None}, "generation_kwargs": {"suppress_tokens": list(range(suppressed))}}
    trainer = make_trainer(tiny_model(), tmp_path, **flags)
    trainer.train()
    assert history(trainer, "rollout/logp_gap")[0] < 1e-4
