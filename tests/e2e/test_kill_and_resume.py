"""A run that is killed twice and resumed ends bit for bit where an uninterrupted one does."""

import random
import signal
import sys
import time

import pytest
from safetensors.torch import load_file

from tests.launching import Launch, flags, launch, write_rows
from vlm_grpo.runlog import read_events

STEPS = 10
SETUPS = {
    "one_process": {},
    "zero3_vllm_overlap": {"use_vllm": True, "overlap_rollouts": True, "max_prompt_length": 256},
}


def logged(folder, key):
    return [(event.step, event.data[key]) for event in read_events(folder) if event.kind == "metrics"]


@pytest.mark.parametrize("setup", SETUPS)
def test_killed_during_a_save_and_at_a_random_moment(tiny_model, tmp_path, setup):
    settings = flags(model_name_or_path=tiny_model(), dataset_name=write_rows(tmp_path), **SETUPS[setup])
    settings += flags(reward_funcs="tests/toy_rewards.py:stalling", max_steps=STEPS, learning_rate=1e-3, beta=0.1)
    settings += flags(num_generations=4, max_completion_length=8, save_steps=2, save_total_limit=1)
    whole, parts = tmp_path / "whole", tmp_path / "parts"

    def start(folder, **env):
        command = ["-m", "vlm_grpo", "train", *settings, *flags(output_dir=folder, resume_from_checkpoint="auto")]
        log = tmp_path / "log"
        return Launch([sys.executable, *command], log, env) if setup == "one_process" else launch(command, log, env=env)

    with start(whole) as run:
        run.succeed()
    with start(parts, STALL_SAVE_IN=str(parts)) as run:
        run.wait_until((parts / ".saving" / "checkpoint-4" / "model.safetensors").exists)
        victims = [run.process] if setup == "one_process" else [run.rank(0), run.rank(1)]
        for blow in (signal.SIGSTOP, signal.SIGKILL):  # a rank that saw the other die would clear the half-written save
            for victim in victims:
                victim.send_signal(blow)
        assert run.wait(120) != 0 and not run.leftovers()
    assert any(parts.glob(".saving/checkpoint-*"))
    assert [path.name for path in parts.glob("checkpoint-*")] == ["checkpoint-2"]
    with start(parts) as run:
        run.wait_until(lambda: not (parts / "checkpoint-2").exists())
        time.sleep(random.Random(setup).uniform(0, 0.1))
        (run.process if setup == "one_process" else run.rank(1)).kill()
        assert run.wait(120) != 0 and not run.leftovers()
    with start(parts) as run:
        run.succeed()

    found, wanted = (load_file(folder / "model.safetensors") for folder in (parts, whole))
    assert found.keys() == wanted.keys() and all(found[name].equal(wanted[name]) for name in wanted)
    for key in ("reward", "kl", "rollout/logp_gap"):
        assert logged(parts, key) == logged(whole, key) and len(logged(whole, key)) == STEPS
    lags = [lag for _, lag in logged(parts, "rollout/version_lag")]
    assert lags == [0] + [setup != "one_process"] * (STEPS - 1)
