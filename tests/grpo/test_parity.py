"""On the same rollouts, our gradient is stock GRPOTrainer's."""

from itertools import cycle

import pytest
import torch
from peft import LoraConfig

from tests import tiny
from tests.training.fixtures import GROUP, assert_close, distance, gradients, history, make_trainer, stock_rows

pytestmark = pytest.mark.slow

LOSSES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6}  # every group spans micro-batches


@pytest.fixture
def compare(tiny_model, tmp_path):
    """Train stock once and ours in each of `ways`. Returns stock's trainer and our last."""

    def run(kind="qwen2_vl", ways=({},), prepare=lambda trainer: None, **flags):
        stock = make_trainer(tiny_model(kind), tmp_path / "stock", stock=True, **flags)
        prepare(stock)
        wanted = gradients(stock)
        for way in ways:
            ours = make_trainer(tiny_model(kind), tmp_path / "ours", overwrite_output_dir=True, **flags | way)
            found = gradients(ours)
            assert_close(found, wanted)
            assert max(map(distance, found, wanted)) < 1e-5
        return stock, ours

    return run


@pytest.mark.parametrize(("kind", "beta"), list(zip(tiny.FAMILIES, cycle([0.3, 0.0]))))
def test_each_family_shared_split_and_padded(compare, kind, beta):
    ways = [ACCUMULATED, {"share_prompt": False}, {"max_tokens_per_micro_batch": 60}, {}]
    stock, ours = compare(kind, ways, beta=beta)
    assert ours.passes.packed and history(ours, "perf/shared_token_share")[0] > 0.5
    for key in ["loss", "reward", "reward_std", "entropy", "completions/clipped_ratio", "num_tokens"] + ["kl"] * (
        beta > 0
    ):
        assert history(ours, key) == pytest.approx(history(stock, key), rel=1e-4, abs=1e-6), key
    assert set(stock.state.log_history[0]) <= set(ours.state.log_history[0])


@pytest.mark.parametrize("kind", ["smolvlm2", "llama", "qwen3"])
def test_the_other_packable_types(compare, kind):
    assert compare(kind)[1].passes.packed


def test_an_unknown_family_on_padded_rows(compare, caplog):
    assert not compare("llava", rows=stock_rows(rows=[0, 3, 0, 3]))[1].passes.packed
    assert caplog.text.count("padded rows, with no shared prompt: packing is not known to be exact for llava") == 1


@pytest.mark.parametrize("beta", [0.0, 0.3])
@pytest.mark.parametrize("loss_type", LOSSES)
def test_each_loss_type_whatever_the_micro_batches(compare, loss_type, beta):
    """The second iteration is off-policy, so the ratio and its clipping count. The entropy bonus comes with the KL."""
    ways = [ACCUMULATED, {"max_tokens_per_micro_batch": 45}, {"max_tokens_per_micro_batch": 130, "share_prompt": False}]
    rate = 0.002 if loss_type == "luspo" else 0.02
    compare(
        ways=ways, loss_type=loss_type, beta=beta, entropy_coef=beta, num_iterations=2, max_steps=2, learning_rate=rate
    )


@pytest.mark.parametrize("loss_type", ["grpo", "dapo"])
def test_against_stock_with_accumulation_on_both_sides(compare, loss_type):
    with_images = stock_rows(rows=[0, 1, 3, 1])  # stock cannot run a micro-batch of text rows from a mixed batch
    compare(loss_type=loss_type, beta=0.3, rows=with_images, **ACCUMULATED)


@pytest.mark.parametrize(
    "flags",
    [
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
        {"delta": 1.05, "epsilon": 0.01, "epsilon_high": 0.03},
        {"mask_truncated_completions": True, "loss_type": "grpo", "beta": 0.3},
        {"scale_rewards": "batch", "off_policy_mask_threshold": 0.01},
        {"scale_rewards": "none", "loss_type": "dr_grpo", "gradient_checkpointing": False},
        {"top_entropy_quantile": 0.5, "entropy_coef": 0.3},
        {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.2},
        {"beta": 0.3, "sync_ref_model": True, "ref_model_sync_steps": 1, "num_iterations": 1},
        {"cast_lm_head_to_fp32": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=lambda flags: "-".join(flags),
)
def test_the_objectives_options(compare, flags):
    compare("text", **{"num_iterations": 2, "max_steps": 2} | flags)


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_weighted_rewards_that_skip_some_completions(compare, aggregation):
    def length(completion_ids, row, **_):
        return [None if number == 1 else len(ids) for ids, number in zip(completion_ids, row, strict=True)]

    def first(completion_ids, **_):
        return [None if at == 4 else ids[0] / 100 for at, ids in enumerate(completion_ids)]

    compare("text", reward=[length, first], reward_weights=[0.3, 2.0], multi_objective_aggregation=aggregation)


@pytest.mark.parametrize("signal", [{2}, {0, 1}])
def test_groups_with_equal_rewards_are_skipped_and_the_gradient_stays(compare, signal):
    def reward(completion_ids, row, **_):
        return [ids[0] / 100 if number in signal else 0.5 for ids, number in zip(completion_ids, row, strict=True)]

    _, ours = compare(reward=reward, loss_type="grpo")
    everything = history(ours, "num_tokens")[0]
    assert ours.meter.tokens["unshared"] < everything * (len(signal) + 0.5) / 4
    _, with_kl = compare(reward=reward, loss_type="grpo", beta=0.3)
    assert with_kl.meter.tokens["unshared"] == everything - 4 * GROUP


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl", "smolvlm"])
def test_a_frozen_tower_runs_once_a_prompt_for_all_passes_and_updates(compare, tiny_model, tmp_path, kind):
    def freeze(stock):
        for name, weight in stock.model.named_parameters():
            weight.requires_grad = not any(part in name for part in ("visual", "vision", "connector"))

    flags = {"beta": 0.3, "num_iterations": 2, "max_steps": 2}
    frozen = {"freeze_vision_tower": True}
    compare(kind, [frozen, frozen | {"share_prompt": False}], prepare=freeze, **flags)
    trainer = make_trainer(tiny_model(kind), tmp_path, keywords={"rollout_func": None}, **flags | frozen | ACCUMULATED)
    calls = []
    for model in (trainer.model, trainer.ref_model):
        trainer.family.tower(model)[0].register_forward_hook(lambda *_: calls.append(1))
    trainer.train()
    assert len(calls) == 3  # the rows with images


def test_lora_with_the_adapter_off_as_the_reference(compare):
    def lora():
        return {"peft_config": LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")}

    _, ours = compare(keywords=lora(), beta=0.3, max_steps=2, learning_rate=0.5)
    assert ours.ref_model is None and history(ours, "kl")[0] == 0 < history(ours, "kl")[1]


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_log_probs_equal_stocks_and_each_prompt_and_image_passes_once(tiny_model, tmp_path, kind):
    stock = make_trainer(tiny_model(kind), tmp_path / "stock", stock=True, beta=0.3, num_iterations=2)
    batch = stock._generate_and_score_completions([row for row in stock.train_dataset for _ in range(GROUP)])
    ours = make_trainer(tiny_model(kind), tmp_path / "ours", beta=0.3, num_iterations=2)
    tokens = []
    for model in (ours.model, ours.ref_model):
        model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].numel()))
    ours.train()
    groups, mask = ours.step.updates[0].groups, batch["completion_mask"].bool()
    for name, key in [("old_logps", "old_per_token_logps"), ("ref_logps", "ref_per_token_logps")]:
        found = torch.cat([getattr(row, name) for rows in groups for row in rows])
        torch.testing.assert_close(found, batch[key][mask], rtol=1e-5, atol=0)
    once = sum(len(rows[0].prompt.ids) - 1 for rows in groups) + int(mask.sum())
    assert tokens == [once, once]  # the reference and the policy: an on-policy update has no old pass
