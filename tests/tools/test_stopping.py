"""A tool or an environment that fails, waits or freezes, in a run."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.evaluation.parrot import parrot
from tests.launching import ROOT, flags, launch, write_held_out, write_rows
from tests.tools.scripted import call
from vlm_grpo.cli import main
from vlm_grpo.grpo.rollouts import RolloutQueue
from vlm_grpo.tools import workers
from vlm_grpo.tools.environments import ToolError

pytestmark = pytest.mark.slow


class Troubled:
    """TROUBLE is the method that fails, how, and the file after whose making it does."""

    def __init__(self):
        self._maybe_fail("__init__")

    def reset(self, **row):
        self._maybe_fail("reset")

    def act(self) -> None:
        """Act."""
        self._maybe_fail("act")

    def get_reward(self):
        self._maybe_fail("get_reward")
        return id(self) % 7

    def _maybe_fail(self, method):
        where, how, mark = json.loads(os.environ["TROUBLE"])
        if where == method and Path(mark).exists() and os.environ.get("RANK", "1") == "1":
            if how == "wait":
                os.kill(os.getpid(), signal.SIGTERM)
                threading.Event().wait(100)
            raise {"connection": ConnectionError, "exit": SystemExit, "base": GeneratorExit}[how]("gone")


def marking(completions, **_):
    Path(json.loads(os.environ["TROUBLE"])[2]).touch()
    return [0.0] * len(completions)


def command(folder, validates, **changes):
    """The first step is sound. What follows it is a validation, or the second step, which needs more environments."""
    model, rows = parrot("text", folder, [call("act")]), write_rows(folder, [0], repeats=8)
    settings = flags(model_name_or_path=model, dataset_name=rows, output_dir=folder / "out", bf16=False, max_steps=3)
    settings += flags(environment=f"{__name__}:Troubled", reward_funcs=f"{__name__}:marking", num_generations=2)
    settings += flags(per_device_train_batch_size=2, max_tool_calling_iterations=1, tool_timeout=0)
    if validates:
        settings += flags(
            eval_dataset_name=write_held_out(rows), eval_steps=1, eval_on_start=False, accuracy_reward="Troubled"
        )
    return ["train", *settings, *flags(**changes)]


@pytest.mark.parametrize(
    ("method", "how", "validates"),
    [("reset", "connection", False), ("get_reward", "exit", True), ("__init__", "base", True)]
    + [("act", "wait", False), ("reset", "wait", True)],
)
def test_the_last_step_is_saved(tmp_path, monkeypatch, capsys, method, how, validates):
    monkeypatch.setenv("TROUBLE", json.dumps([method, how, str(tmp_path / "mark")]))
    monkeypatch.setattr(workers, "TICK", 0.1)
    assert main(command(tmp_path, validates)) == (143 if how == "wait" else 1)
    assert ("an environment was interrupted" if how == "wait" else "gone") in "".join(capsys.readouterr())
    assert [path.name for path in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-1"]


def test_a_second_failure_in_the_rollout_ahead_does_not_prevent_the_save(tmp_path, monkeypatch):
    def settle(queue):
        if (tmp_path / "failed").exists():
            raise ToolError("gone too")

    def fail(self, method):
        if method == "reset" and (tmp_path / "mark").exists():
            (tmp_path / "failed").touch()
            raise ConnectionError

    monkeypatch.setenv("TROUBLE", json.dumps(["", "", str(tmp_path / "mark")]))
    monkeypatch.setattr(RolloutQueue, "settle", settle)
    monkeypatch.setattr(Troubled, "_maybe_fail", fail)
    assert main(command(tmp_path, False)) == 1 and (tmp_path / "out/checkpoint-1").is_dir()


@pytest.mark.parametrize(("method", "validates"), [("reset", False), ("get_reward", True)])
def test_two_ranks_save_when_one_ranks_environment_fails(tmp_path, method, validates):
    trouble = {"TROUBLE": json.dumps([method, "connection", str(tmp_path / "mark")])}
    with launch(["-m", "vlm_grpo", *command(tmp_path, validates)], tmp_path / "log", env=trouble) as run:
        assert run.wait() != 0 and "raised ConnectionError: gone" in run.output
        assert [path.name for path in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-1"], run.output[-3000:]


FROZEN = """
import asyncio, contextlib, re, sys, threading, time
from vlm_grpo import alarms
from vlm_grpo.rewards.deadline import deadline
from vlm_grpo.tools import workers
alarms.PATIENCE, workers.TICK = 1.5, 0.1

def backtracks():
    re.match(r"(a+)+$", "a" * 40 + "b")

async def backtracks_async():
    backtracks()

def after_a_reward():
    with deadline(100):
        pass
    backtracks()

async def main(tool):
    with contextlib.suppress(workers.ToolTimeout):
        await workers.ToolThread().call(tool, 0.2)
    await asyncio.sleep(2.5)

late, waits = lambda: (time.sleep(0.5), backtracks()), threading.Event().wait
asyncio.run(main(eval(sys.argv[1])))
"""


def test_only_a_call_that_keeps_the_gil_ends_the_process_and_its_stack_is_shown():
    frozen, healthy = ["backtracks", "backtracks_async", "late", "after_a_reward"], ["waits", "int"]
    start = {"cwd": ROOT, "stderr": subprocess.PIPE, "text": True}
    runs = {tool: subprocess.Popen([sys.executable, "-c", FROZEN, tool], **start) for tool in frozen + healthy}
    try:
        ends = {
            tool: ("in backtracks" in run.communicate(timeout=120)[1], run.returncode) for tool, run in runs.items()
        }
    finally:
        for run in runs.values():
            run.kill()
    assert ends == dict.fromkeys(frozen, (True, 1)) | dict.fromkeys(healthy, (False, 0))
