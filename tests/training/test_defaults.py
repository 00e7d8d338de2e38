import json

import pytest

from tests.toy_rewards import varied
from tests.training.fixtures import history
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.config import defaults
from vlm_grpo.errors import DataError

ROWS = [{"problem": f"Question {number}?", "solution": str(number)} for number in range(120)]


def chosen_for(folder, parameters, has_adapter=False, fits=lambda args: True, **flags):
    args = VLMGRPOConfig(str(folder), **flags)
    defaults.choose_for_model(args, parameters, has_adapter, {}, lambda: fits(args))
    return args


@pytest.mark.parametrize(
    ("parameters", "has_adapter", "wanted"),
    [(7e9, False, (32, 1e-6, 2048, False)), (7e9, True, (32, 1e-5, 2048, False)), (2.6e8, False, (8, 2e-5, 512, True))],
)
def test_the_defaults_follow_published_runs_but_for_a_small_model(tmp_path, parameters, has_adapter, wanted):
    args = chosen_for(tmp_path, parameters, has_adapter)
    assert (
        args.prompts_per_rollout,
        args.learning_rate,
        args.max_completion_length,
        args.freeze_vision_tower,
    ) == wanted
    assert (args.lr_scheduler_type, args.max_tokens_per_micro_batch, args.updates_per_rollout) == (
        "constant",
        "auto",
        1,
    )


def test_the_completion_limit_is_the_longest_that_fits(tmp_path):
    assert chosen_for(tmp_path, 7e9, fits=lambda args: args.max_completion_length < 2000).max_completion_length == 1024
    assert chosen_for(tmp_path, 7e9, use_vllm=True, vllm_max_model_length=4800).max_completion_length == 704


def test_a_given_flag_wins_and_one_batch_flag_leaves_the_others_as_in_trl(tmp_path):
    args = chosen_for(tmp_path, 2.6e8, gradient_accumulation_steps=2, learning_rate=1e-6, warmup_steps=3)
    assert (args.generation_batch_size, args.max_tokens_per_micro_batch, args.freeze_vision_tower) == (16, None, False)
    assert (args.learning_rate, args.lr_scheduler_type) == (1e-6, "constant_with_warmup")
    args = VLMGRPOConfig(str(tmp_path), num_generations=64)
    args.learning_rate = 0.5
    defaults.choose_for_model(args, 2.6e8, False, {}, bool)
    assert (args.learning_rate, args.generation_batch_size) == (0.5, 8 * 64)


@pytest.fixture
def build(tiny_model, tmp_path):
    def make(rows=ROWS, eval_dataset=None, reward=varied, **flags):
        args = VLMGRPOConfig(
            str(tmp_path), **{"max_steps": 2, "max_completion_length": 3, "num_generations": 2} | flags
        )
        return VLMGRPOTrainer(tiny_model("text"), reward, args, rows, eval_dataset)

    return make


def questions(trainer):
    held_out = [example.problem for vset in trainer.tasks.validation for example in vset.examples]
    return [example.problem for example in trainer.tasks.rows], held_out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ({}, (96, 24)),
        ({"validation_size": 0}, (120, 0)),
        ({"eval_strategy": "no"}, (120, 0)),
        ({"rows": ROWS[:99]}, (99, 0)),
        ({"rows": ROWS[:10], "validation_size": 0.3}, (7, 3)),
        ({"rows": ROWS[:110], "eval_dataset": ROWS[108:]}, (108, 12)),
    ],
)
def test_rows_are_held_out_unless_some_are_given_or_the_set_is_tiny_and_none_is_trained_on(build, given, sizes):
    training, held_out = questions(build(**given))
    assert (len(training), len(held_out)) == sizes and not set(training) & set(held_out)


@pytest.mark.slow
def test_a_validation_set_that_is_mostly_a_copy_is_refused(build):
    with pytest.raises(DataError):
        build(eval_dataset=ROWS[:10])


@pytest.mark.slow
def test_a_run_validates_greedily_from_the_start_and_ends_with_its_best_weights(build, tmp_path, capsys):
    def peaks_at_step_6(completion_ids, trainer_state, **_):
        is_validation = len(completion_ids) != 16
        return (
            [float(trainer_state.global_step == 6)] * len(completion_ids) if is_validation else varied(completion_ids)
        )

    trainer = build(reward=peaks_at_step_6, max_steps=20)
    trainer.train()
    trainer.save_model()
    assert history(trainer, "eval_mean") == [0, 1, 0, 0, 0] and next(iter(trainer.tasks.validation)).temperature == 0
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-20", "checkpoint-6"]
    assert (tmp_path / "model.safetensors").read_bytes() == (tmp_path / "checkpoint-6/model.safetensors").read_bytes()
    assert "learning_rate=2e-05" in capsys.readouterr().err


@pytest.mark.slow
def test_a_resume_keeps_its_runs_values_and_its_held_out_rows(build, tmp_path, monkeypatch):
    first = build(learning_rate=0.003, gradient_accumulation_steps=2)
    first.train()
    training, held_out = questions(first)
    monkeypatch.setattr(defaults, "HELD_OUT_SHARE", 0.5)
    fewer = [row for row in ROWS if row["problem"] not in (training[0], held_out[0])]
    resumed = build(fewer, max_steps=3)
    resumed.train("auto")
    assert questions(resumed) == (training[1:], held_out[1:])
    settings = json.loads((tmp_path / "checkpoint-3/vlm_grpo.json").read_text())["settings"]
    assert (settings["learning_rate"], settings["update_size"], settings["max_tokens_per_micro_batch"]) == (
        0.003,
        16,
        None,
    )
