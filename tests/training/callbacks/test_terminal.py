"""What the callbacks print, under a plain Trainer: one with a loss and no rollouts, as in supervised training."""

import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tests.runlog.groups import make_group
from vlm_grpo.errors import DataError
from vlm_grpo.runlog import has_run, read_events
from vlm_grpo.runlog.facts import RunFacts, TaskFacts
from vlm_grpo.training.callbacks.reporting import add_reporting

ROWS = [{"labels": torch.ones(1)}] * 8


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.zeros(1))

    def forward(self, labels):
        return {"loss": (self.value - labels).square().mean()}


class Unreadable:
    def encode(self, example):
        raise DataError("Row 0 cannot be read.")


def plain_trainer(folder, **flags):
    flags = {"max_steps": 6, "logging_steps": 1, "save_steps": 3, "learning_rate": 0, "use_cpu": True, **flags}
    trainer = Trainer(Constant(), TrainingArguments(str(folder), **flags), train_dataset=ROWS, eval_dataset=ROWS)
    facts = RunFacts(examples=ROWS, tasks=[TaskFacts(examples=ROWS)], family=Unreadable(), flags={"extra": 1})
    add_reporting(trainer.callback_handler, lambda: facts)
    return trainer


@pytest.mark.parametrize(("terminal", "disable_tqdm"), [(False, False), (True, True)])
def test_without_a_bar_a_quick_run_prints_its_first_and_last_step(
    tmp_path, capsys, monkeypatch, terminal, disable_tqdm
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    plain_trainer(tmp_path, disable_tqdm=disable_tqdm, eval_strategy="steps", eval_steps=6).train()
    out, err = capsys.readouterr()
    summary, (first, *rest) = err.splitlines()[:5], err.splitlines()[5:]
    assert summary == [
        "Rows:      8 for training",
        "Batch:     8 rows per step, on 1 rank",
        "Steps:     6 (about 6 × the training rows)",
        "Trainable: 1 of 1 parameters (100%)",
        "Prompt:    Row 0 cannot be read.",
    ]
    assert "loss" not in out and first.startswith("step 1/6, ")
    assert rest == ["step 6/6, 00:00 left, loss 1.0000", "validation at step 6: loss 1.000"]


def test_a_terminal_gets_one_bar_that_goes_on_from_a_checkpoint(tmp_path, capsys, monkeypatch):
    plain_trainer(tmp_path).train()
    capsys.readouterr()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    plain_trainer(tmp_path, disable_tqdm=False).train(str(tmp_path / "checkpoint-3"))
    out, err = capsys.readouterr()
    assert "going on from step 3" in err
    err = err.partition("cannot be read.")[2]
    first, *_, last = err.strip().split("\r")
    assert out == "" and "\n" not in err.strip()
    assert first.startswith("step 3/6 |") and last.startswith("step 6/6 |")
    assert last.endswith("00:00 left, loss 1.0000")


def test_a_long_validation_is_not_silent_and_counts_towards_the_time_left_only_as_often_as_it_runs(
    tmp_path, capsys, monkeypatch
):
    class Clock(TrainerCallback):
        now = 0

        def on_step_begin(self, *_, **__):
            self.now += 30

        def on_prediction_step(self, *_, **__):
            self.now += 600

    clock, trainer = Clock(), plain_trainer(tmp_path, eval_on_start=True, eval_strategy="steps", eval_steps=6)
    monkeypatch.setattr("vlm_grpo.training.callbacks.progress.time", SimpleNamespace(monotonic=lambda: clock.now))
    trainer.callback_handler.callbacks.insert(0, clock)
    trainer.train()
    printed = capsys.readouterr().err
    assert "step 0/6, validating, 10:00 so far" in printed and "step 1/6, 12:30 left" in printed


def test_other_ranks_print_and_write_nothing(tmp_path, capsys):
    trainer = plain_trainer(tmp_path)
    state = TrainerState(global_step=1, max_steps=1, is_world_process_zero=False)
    events = {"on_train_begin": {"model": None}, "on_rollouts": {"groups": [make_group()]}, "on_step_end": {}}
    events |= {"on_validation_samples": {"groups": [make_group()], "name": "val", "rows": 1}}
    events |= {"on_log": {"logs": {"reward": 1.0, "kl": 9.0}}, "on_train_end": {}}
    for event, details in events.items():
        for callback in trainer.callback_handler.callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(trainer.args, state, TrainerControl(), **details)
    assert capsys.readouterr() == ("", "") and list(tmp_path.iterdir()) == []


def test_evaluating_alone_leaves_a_folders_log_as_it_is(tmp_path):
    plain_trainer(tmp_path).evaluate()
    assert not has_run(tmp_path)
    plain_trainer(tmp_path).train()
    events = read_events(tmp_path)
    plain_trainer(tmp_path).evaluate()
    assert read_events(tmp_path) == events
    assert events[0].data["config"]["extra"] == 1 and events[-1].data["train_loss"] == 1


def test_a_page_that_cannot_be_written_does_not_end_the_run(tmp_path, caplog):
    (tmp_path / "report.html").mkdir()
    assert plain_trainer(tmp_path).train().global_step == 6
    assert "The report was not written. Cannot write" in caplog.text


@pytest.mark.parametrize(
    ("crash_at", "shown"), [(1, "No step has been logged yet"), (2, "Step 1 of 6"), (5, "Step 3 of 6")]
)
def test_a_run_that_crashes_leaves_its_own_page(tmp_path, crash_at, shown):
    class Crash(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == crash_at:
                raise MemoryError

    (tmp_path / "report.html").write_text("An earlier run")
    trainer = plain_trainer(tmp_path)
    trainer.add_callback(Crash())
    with pytest.raises(MemoryError):
        trainer.train()
    assert shown in (tmp_path / "report.html").read_text()
