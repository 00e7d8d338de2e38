"""A validation that a stop or an error cuts short is made up, and the best checkpoint is one of today's scores."""

import json
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from tests import tiny
from tests.launching import flags, launch, write_held_out, write_rows
from tests.training.fixtures import GROUP, held_out_rows, make_trainer
from vlm_grpo.cli import main
from vlm_grpo.errors import ConfigError, RewardError
from vlm_grpo.runlog import read_events
from vlm_grpo.training.sft.batches import Collator

pytestmark = pytest.mark.slow

RUN = {"max_steps": 4, "save_strategy": "steps", "save_steps": 99, "eval_strategy": "steps", "eval_steps": 2}
RUN |= {"eval_on_start": False, "load_best_model_at_end": False, "eval_temperature": 0.7}
RUN |= {"per_device_train_batch_size": GROUP, "per_device_eval_batch_size": 1, "resume_from_checkpoint": "auto"}
TROUBLE = {}  # by step: what happens in its validation
VALIDATED = []


def peaks_at_step_2(completion_ids, trainer_state, row, **_):
    step = trainer_state.global_step
    if row[0] < 10:
        return [sum(ids) % 7 + torch.rand(()).item() for ids in completion_ids]
    VALIDATED.append(step)
    TROUBLE.get(step, lambda: None)()
    return [float(step == 2)] * len(row)


@pytest.fixture
def train(tiny_model, tmp_path):
    def run(name="run", reward=peaks_at_step_2, callbacks=None, **changes):
        held_out = held_out_rows(False).map(lambda row: {"row": row["row"] + 10})
        keywords = {"eval_dataset": held_out, "callbacks": callbacks, "rollout_func": None}
        trainer = make_trainer(tiny_model("text"), tmp_path / name, reward=reward, keywords=keywords, **RUN | changes)
        VALIDATED.clear()
        try:
            trainer.train()
        finally:
            TROUBLE.clear()
        return trainer

    return run


def validated_steps(folder):
    return [event.step for event in read_events(folder) if event.kind == "validation"]


def terminate():
    signal.raise_signal(signal.SIGTERM)


class TerminateInStep2(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            terminate()


@pytest.mark.parametrize("cause", ["a signal in the step", "a signal in validation", "an error in validation"])
def test_a_resume_makes_up_a_validation_and_equals_an_uninterrupted_run(train, tmp_path, cause):
    whole = train("whole")
    if cause == "an error in validation":
        TROUBLE[2] = lambda: 1 / 0
        with pytest.raises(RewardError):
            train()
    else:
        TROUBLE[2] = terminate
        stopped = train(callbacks=[TerminateInStep2()] if "step" in cause else None)
        assert stopped.stopping.terminated and stopped.state.global_step == 2
        assert len(VALIDATED) == ("validation" in cause)  # of four batches
    resumed = train()
    assert Path(resumed.state.best_model_checkpoint) == tmp_path / "run" / "checkpoint-2"
    assert validated_steps(tmp_path / "run") == [2, 4]
    assert all(map(torch.equal, resumed.model.parameters(), whole.model.parameters()))
    again = train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-2"), overwrite_output_dir=True)
    assert set(VALIDATED) == {4} and again.state.best_global_step == 2


def test_the_last_steps_validation_is_made_up_too(train):
    TROUBLE[2] = terminate
    assert train(max_steps=2).stopping.terminated
    assert train(max_steps=2).state.best_metric == 1


def test_a_signal_in_the_first_validation_takes_no_step(train):
    TROUBLE[0] = terminate
    stopped = train(eval_on_start=True)
    assert stopped.stopping.terminated and stopped.state.global_step == 0 and VALIDATED == [0]
    assert train(eval_on_start=True).state.global_step == 4


@pytest.mark.parametrize("schedule", ["linear", "reduce_lr_on_plateau"])
def test_an_unknown_metric_is_refused_at_the_first_validation_and_costs_no_step(train, schedule):
    train = partial(train, lr_scheduler_type=schedule)
    with pytest.raises(ConfigError, match="'accuracy', which validation does not give. Use one of: eval_mean"):
        train("early", metric_for_best_model="accuracy", eval_on_start=True)
    assert set(VALIDATED) == {0}
    with pytest.raises(ConfigError, match="does not give"):
        train(metric_for_best_model="accuracy")
    resumed = train(metric_for_best_model="eval_mean")
    assert resumed.checkpoints.resumed_from.name == "checkpoint-2" and resumed.state.best_global_step == 2


def test_a_score_from_a_reward_that_was_since_corrected_does_not_stay_the_best(train):
    def graded(completions, **_):
        return [1.0] * len(completions)

    assert train(reward=graded, max_steps=2).state.best_metric == 1

    def graded(completions, **_):  # noqa: F811
        return [0.5] * len(completions)

    assert train(reward=graded).state.best_global_step == 4
    kept = train(reward=graded, max_steps=6, reward_weights=[2.0], accuracy_reward="graded")
    assert kept.state.best_global_step == 4 and kept.checkpoints.resume.stale == ["reward_weights"]


def test_a_signal_cuts_sfts_validation_short_and_a_resume_makes_it_up(tiny_model, tmp_path, monkeypatch):
    rows, collate = write_rows(tmp_path), Collator.__call__
    command = flags(
        model_name_or_path=tiny_model(),
        dataset_name=rows,
        eval_dataset_name=write_held_out(rows),
        output_dir=tmp_path / "o",
    )
    command += flags(max_steps=2, eval_steps=1, eval_on_start=False, resume_from_checkpoint="auto", use_cpu=True)
    command += flags(per_device_train_batch_size=2, per_device_eval_batch_size=1, question_template="")

    def signalling(self, examples):
        if len(examples) == 1:  # a batch of validation
            terminate()
        return collate(self, examples)

    with monkeypatch.context() as patch:
        patch.setattr(Collator, "__call__", signalling)
        assert main(["sft", *command]) == 143
    assert validated_steps(tmp_path / "o") == []
    assert main(["sft", *command]) == 0 and validated_steps(tmp_path / "o") == [1, 2]


def test_a_signal_to_one_zero3_rank_in_validation_stops_both_and_is_made_up(tmp_path):
    model = tiny.save("qwen2_vl", tmp_path / "tied", text={"tie_word_embeddings": True})
    (held_out := tmp_path / "held_out.json").write_text(json.dumps([{"problem": "Held out?", "solution": "1"}] * 5))
    command = flags(model_name_or_path=model, dataset_name=write_rows(tmp_path), eval_dataset_name=held_out)
    command += flags(
        output_dir=tmp_path / "out", resume_from_checkpoint="auto", reward_funcs="tests.toy_rewards:stopping"
    )
    command += flags(max_steps=4, eval_steps=2, per_device_eval_batch_size=1, max_completion_length=4, beta=0.1)
    command += flags(per_device_train_batch_size=2, num_generations=2, cast_lm_head_to_fp32=True)
    with launch(["-m", "vlm_grpo", "train", *command], tmp_path / "log", env={"STOP_RANK": "1"}) as run:
        assert run.wait() and "SIGTERM stopped the run at step 2" in run.output, run.output[-6000:]
    assert validated_steps(tmp_path / "out") == [0]
    with launch(["-m", "vlm_grpo", "train", *command], tmp_path / "log") as run:
        run.succeed()
    state = json.loads((tmp_path / "out" / "checkpoint-4" / "trainer_state.json").read_text())
    assert validated_steps(tmp_path / "out") == [0, 2, 4] and state["best_global_step"] == 2
