import math
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from PIL import Image
from transformers import AutoModelForSequenceClassification, TrainerCallback

from tests import tiny
from tests.toy_rewards import varied
from tests.training.fixtures import (
    GROUP,
    assert_close,
    fixed_rollouts,
    gradients,
    held_out_rows,
    history,
    make_trainer,
    stock_rows,
)
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.errors import EngineError, TrainingError
from vlm_grpo.training.callbacks.meter import STAGES

pytestmark = pytest.mark.slow

SAMPLED = {"rollout_func": None}


class Rollouts(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_rollouts(self, args, state, control, groups, **_):
        self.seen.append(groups)


def train_watching(trainer):
    watcher = Rollouts()
    trainer.add_callback(watcher)
    trainer.train()
    return watcher.seen


def weights(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])


@pytest.mark.parametrize(
    ("kind", "overlap"), [("qwen3_5", False), ("qwen2_vl", True)], ids=["qwen3_5", "overlapped_vllm"]
)
def test_a_tiny_model_learns_an_answer_that_only_the_image_gives(tiny_model, tmp_path, kind, overlap):
    def colours(count, seed):
        images = [
            Image.blend(
                Image.new("RGB", (56, 56), "red" if n % 2 else "blue"), tiny.noise_image(seed + n, (56, 56)), 0.4
            )
            for n in range(count)
        ]
        prompt = [{"role": "user", "content": "Colour?"}]
        return Dataset.from_dict({"prompt": [prompt] * count, "image": images, "solution": list("xy" * count)[:count]})

    folder = tiny_model(kind)
    tokenizer = tiny.byte_tokenizer(tiny.QWEN_TOKENS)
    others = sorted(set(range(len(tokenizer))) - set(tokenizer("vwxyz")["input_ids"]))
    args = VLMGRPOConfig(
        str(tmp_path),
        max_steps=20,
        learning_rate=2e-4,
        per_device_train_batch_size=64,
        max_completion_length=1,
        generation_kwargs={"suppress_tokens": others},
        gradient_checkpointing=False,
        eval_temperature=0.0,
        eval_strategy="steps",
        eval_steps=10,
        eval_on_start=True,
        save_strategy="no",
        use_vllm=overlap,
        overlap_rollouts=overlap,
        max_prompt_length=64,
    )
    trainer = VLMGRPOTrainer(folder, "text", args, colours(32, 0), colours(20, 100))
    trainer.train()
    before, _, after = history(trainer, "eval_mean")
    assert before <= 0.5 and after >= 0.95  # a constant answer gets 0.5
    assert history(trainer, "rollout/version_lag") == [0] + [overlap] * 19


@pytest.mark.parametrize("kind", ["qwen2_vl", "smolvlm", "llava"])
def test_every_step_logs_the_gap_and_its_stages_and_no_placeholder_is_sampled(tiny_model, tmp_path, kind):
    trainer = make_trainer(tiny_model(kind), tmp_path, keywords=SAMPLED, max_steps=4, steps_per_generation=2, top_k=200)
    trainer.model.lm_head.weight.data[list(trainer.family.banned_ids)] *= 10
    drawn = [c.ids for groups in train_watching(trainer) for group in groups for c in group.completions]
    assert len(drawn) == 2 * 8 * GROUP and not {*trainer.family.banned_ids} & {token for ids in drawn for token in ids}
    assert len(history(trainer, "rollout/logp_gap")) == 4 and max(history(trainer, "rollout/logp_gap")) < 1e-4
    assert [seconds > 0 for seconds in history(trainer, "time/old")] == [True, False, True, False]
    line = trainer.state.log_history[0]
    assert 0 < sum(line[f"time/{stage}"] for stage in STAGES) <= line["step_time"]
    assert line["perf/tokens_per_second"] > 0 and line["perf/peak_memory_gb"] > 0


def test_the_second_update_of_a_rollout_is_measured_against_the_policy_that_drew_it(tiny_model, tmp_path):
    trainer = make_trainer(
        tiny_model("text"),
        tmp_path,
        per_device_train_batch_size=2 * GROUP,
        steps_per_generation=2,
        max_steps=2,
        epsilon=0.01,
    )
    trainer.train()
    first, second = history(trainer, "clip_ratio/region_mean")
    assert first == 0 < second


def test_kl_in_the_reward_by_a_worked_example(tiny_model, tmp_path):
    """The advantage is r − 0.5 × Σ (log π − log π_ref), less its mean over the group."""
    trainer = make_trainer(tiny_model("text"), tmp_path, kl_reward_coef=0.5, scale_rewards="none", learning_rate=0.0)
    [groups] = train_watching(trainer)

    def logp(model, prompt, ids):
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / 0.7
        return logits.log_softmax(-1)[range(len(ids)), ids].sum().item()

    for group in groups:
        prompt, completions = group.prompt.ids, [completion.ids for completion in group.completions]
        kl = torch.tensor(
            [logp(trainer.model, prompt, ids) - logp(trainer.ref_model, prompt, ids) for ids in completions]
        )
        rewards = torch.tensor(varied(completions)) - 0.5 * kl
        assert kl.abs().min() > 1e-3
        assert group.advantages == pytest.approx((rewards - rewards.mean()).tolist(), abs=1e-4)
    assert not history(trainer, "kl") and history(trainer, "rollout/kl_penalty")


@pytest.mark.parametrize("mode", ["token_truncate", "sequence_mask"])
def test_importance_correction_equals_stocks(tiny_model, tmp_path, mode):
    def with_logps(prompts, trainer):
        output = fixed_rollouts(prompts, trainer)
        return output | {
            "logprobs": [[-5.6 - (token % 9 - 4) / 3 for token in ids] for ids in output["completion_ids"]]
        }

    found = []
    for stock in (False, True):
        options = {"keywords": {"rollout_func": with_logps}, "vllm_importance_sampling_mode": mode}
        trainer = make_trainer(tiny_model("text"), tmp_path / str(stock), stock=stock, **options)
        trainer.use_vllm = trainer.args.use_vllm = True  # the correction alone, with no engine
        trainer._last_loaded_step = 0
        found.append(gradients(trainer))
        assert history(trainer, "sampling/frac_modified_importance_sampling_ratio")[0] > 0
    assert_close(*found)


def test_a_rollout_funcs_mask_and_fields_work_as_in_stock(tiny_model, tmp_path):
    def rollouts(prompts, trainer):
        output = fixed_rollouts(prompts, trainer)
        masks = [[int(at != 1) for at in range(len(ids))] for ids in output["completion_ids"]]
        prompt_ids = [[5, *ids] for ids in output["prompt_ids"]]
        return output | {"env_mask": masks, "bonus": list(range(len(prompts))), "prompt_ids": prompt_ids}

    options = {"keywords": {"rollout_func": rollouts}, "reward": lambda bonus, **_: [value**2 for value in bonus]}
    assert_close(*(gradients(make_trainer(tiny_model("text"), tmp_path / str(s), stock=s, **options)) for s in (0, 1)))


def test_a_reward_model_and_plain_string_prompts_work_as_in_stock(tiny_model, tmp_path):
    judge = AutoModelForSequenceClassification.from_pretrained(tiny_model("text"), num_labels=1)

    def rollouts(prompts, trainer):
        output = fixed_rollouts([[{"role": "user", "content": prompt}] for prompt in prompts], trainer)
        return output | {"prompt_ids": trainer.processing_class(prompts)["input_ids"]}

    plain = {
        "rows": Dataset.from_dict({"prompt": ["a", "1 + 1 =", "x", "Once"]}),
        "keywords": {"rollout_func": rollouts},
    }
    for number, options in enumerate([plain, {}]):
        trainers = (
            make_trainer(tiny_model("text"), tmp_path / f"{number}{s}", stock=s, reward=judge, **options)
            for s in (0, 1)
        )
        assert_close(*map(gradients, trainers))


def test_dynamic_sampling_replaces_groups_with_equal_rewards(tiny_model, tmp_path):
    def reward(completion_ids, row, **_):
        return [ids[0] if number == 1 else 0 for ids, number in zip(completion_ids, row, strict=True)]

    flags = {"reward": reward, "per_device_train_batch_size": 2 * GROUP}
    trainer = make_trainer(tiny_model("text"), tmp_path / "a", dynamic_sampling_rounds=5, **flags)
    only_signal = make_trainer(tiny_model("text"), tmp_path / "b", rows=stock_rows(False, [1, 1]), **flags)
    assert_close(gradients(trainer), gradients(only_signal))
    assert [history(trainer, f"sampling/{name}") for name in ("rounds", "groups_tried", "groups_kept")] == [
        [2],
        [6],
        [2],
    ]


def test_when_no_group_has_signal_the_weights_stay(tiny_model, tmp_path):
    flags = {"dynamic_sampling_rounds": 2, "max_steps": 2, "weight_decay": 0.1, "optim": "adamw_torch", "beta": 0.1}
    trainer = make_trainer(tiny_model("text"), tmp_path, reward=lambda row, **_: [1.0] * len(row), **flags)
    before = weights(trainer)
    trainer.train()
    assert torch.equal(before, weights(trainer)) and history(trainer, "sampling/groups_kept") == [0, 0]


def poison(trainer, steps):
    factor = lambda: math.nan if trainer.state.global_step in steps else 1.0  # noqa: E731
    trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * factor())


def test_a_non_finite_gradient_skips_the_update(tiny_model, tmp_path):
    once, with_fault = (
        make_trainer(tiny_model("text"), tmp_path / str(n), max_steps=n, optim="adamw_torch") for n in (1, 2)
    )
    poison(with_fault, {1})
    once.train(), with_fault.train()
    assert torch.equal(weights(once), weights(with_fault)) and history(with_fault, "update/skipped") == [0, 1]


def test_repeated_non_finite_gradients_stop_the_run_with_a_checkpoint(tiny_model, tmp_path):
    trainer = make_trainer(tiny_model("text"), tmp_path, max_steps=20)
    poison(trainer, {1, 3, 4, 5})
    with pytest.raises(TrainingError, match="not finite in 3 updates in a row"):
        trainer.train()
    assert all(weight.isfinite().all() for weight in tiny.load(tmp_path / "checkpoint-6").parameters())


def test_a_rollout_from_the_wrong_weights_stops_the_run_with_a_checkpoint(tiny_model, tmp_path):
    trainer = make_trainer(tiny_model("text"), tmp_path, max_steps=5, keywords=SAMPLED)
    collect = trainer.engine.collect
    trainer.engine.collect = lambda tickets: [replace(g, version=min(g.version, 1)) for g in collect(tickets)]
    with pytest.raises(EngineError, match="weights of step 1, but was given those of step 2"):
        trainer.train()
    assert (tmp_path / "checkpoint-2" / "optimizer.pt").exists()


def test_validation_leaves_training_as_it_was_and_the_best_checkpoint_is_kept(tiny_model, tmp_path):
    def reward(completion_ids, trainer_state, row, **_):
        noise = torch.rand(len(row)).tolist()  # validation must put the random state back
        return [float(trainer_state.global_step == 2)] * len(row) if len(row) == 4 else noise

    flags = {"max_steps": 5, "reward": reward, "save_strategy": "steps", "save_steps": 3, "save_total_limit": 2}
    plain = make_trainer(tiny_model("text"), tmp_path / "plain", keywords=SAMPLED, **flags)
    plain.train()
    sets = {"a": held_out_rows(False), "b": held_out_rows(False, [0, 1])}
    flags |= {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "eval_sampling": {"b": {"n": 2}}}
    trainer = make_trainer(
        tiny_model("text"),
        tmp_path,
        keywords=SAMPLED | {"eval_dataset": sets},
        eval_temperature=1.0,
        num_generations_eval=1,
        load_best_model_at_end=False,
        **flags,
    )
    trainer.train()
    assert torch.equal(weights(plain), weights(trainer))
    assert history(trainer, "eval_a/mean") == history(trainer, "eval_b/pass@2") == [0, 1, 0, 0]
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-5"]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")


def test_an_epoch_shows_each_row_once_and_standard_callbacks_fire(tiny_model, tmp_path):
    events = []

    class Counter(TrainerCallback):
        def on_step_end(self, *_, **__):
            events.append("step")

        def on_epoch_end(self, *_, **__):
            events.append("epoch")

    flags = {"max_steps": -1, "num_train_epochs": 2, "shuffle_dataset": True, "log_completions": True}
    flags |= {"per_device_train_batch_size": GROUP, "gradient_accumulation_steps": 2}
    trainer = make_trainer(tiny_model("qwen2_vl"), tmp_path, keywords={"callbacks": [Counter()]}, **flags)
    rows = [group.example.index for groups in train_watching(trainer) for group in groups]
    assert events == ["step", "step", "epoch"] * 2 and sorted(rows[:4]) == sorted(rows[4:]) == [0, 1, 2, 3]
    assert len(Dataset.from_parquet(str(tmp_path / "completions" / "completions_00001.parquet"))) == 2 * GROUP


def test_no_pass_lets_sdpa_use_cudnn(tiny_model, tmp_path):
    trainer, allowed = make_trainer(tiny_model(), tmp_path, keywords=SAMPLED, beta=0.1), []
    for model in (trainer.model, trainer.ref_model):
        block = model.model.visual.blocks[0].attn
        block.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    trainer.train()
    assert allowed == [False] * 4  # generation, the reference, the policy and its recomputation


def test_bf16_autocast_runs_the_shared_path(tiny_model, tmp_path):
    trainer = make_trainer(tiny_model("qwen2_vl"), tmp_path, keywords=SAMPLED, bf16=True, beta=0.1)
    try:
        trainer.train()
    finally:
        trainer.accelerator.state._reset_state(reset_partial_state=True)
    assert 1e-5 < history(trainer, "rollout/logp_gap")[0] < 0.02 and history(trainer, "grad_norm")[0] > 0
