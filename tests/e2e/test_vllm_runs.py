"""`vlm-grpo train` with real ZeRO-3 ranks and real vLLM engines."""

import json
from contextlib import ExitStack
from itertools import count

import pytest
import trl.trainer.grpo_trainer

from tests import tiny
from tests.engines.vllm.rig import SMALL_CACHE, engine_processes, needs_vllm
from tests.launching import AS_INSTALLED, flags, free_port, launch, logged, write_held_out, write_rows
from tests.methods.test_teacher import save_teacher
from vlm_grpo.cli import main
from vlm_grpo.engines.vllm.weights import PolicyWeights
from vlm_grpo.runlog import read_events

pytestmark = [needs_vllm, pytest.mark.slow]
VARIED, OBSERVE, HARM = "tests.toy_rewards:varied", "tests.e2e.vllm_probes:observe", "tests.e2e.vllm_probes:harm"
INTERRUPT = "tests.e2e.vllm_probes:interrupt"
LORA = {"use_peft": True, "lora_r": 4, "lora_target_modules": ["q_proj", "v_proj", "qkv"], "learning_rate": 1e-2}


class Job:
    def __init__(self, model, folder):
        self.model, self.folder, self.out = model, folder, folder / "out"
        self.rows = write_rows(folder)
        (folder / "tmp").mkdir()
        self.env = {"PROBE_FOLDER": str(folder), "TMPDIR": str(folder / "tmp")}

    def command(self, **changes):
        settings = {
            "model_name_or_path": self.model,
            "dataset_name": self.rows,
            "reward_funcs": ["math", "format", VARIED, OBSERVE],
            "use_vllm": True,
            "output_dir": self.out,
            "shuffle_dataset": False,
            "max_steps": 4,
            "learning_rate": 1e-3,
            "temperature": 0.7,
            "num_generations": 4,
            "per_device_train_batch_size": 8,
            "max_completion_length": 8,
            "vllm_bucket_mb": 0.2,
            "vllm_engine_kwargs": json.dumps(SMALL_CACHE),
        }
        return ["train", *flags(**settings | changes)]

    def launch(self, log="log", launcher_flags=(), **changes):
        command = ["-m", "vlm_grpo", *self.command(**changes)]
        return launch(command, self.folder / log, launcher_flags=launcher_flags, env=self.env)

    def gaps(self):
        lines = [event.data for event in read_events(self.out) if event.kind == "metrics"]
        return [line["rollout/logp_gap"] for line in lines if "rollout/logp_gap" in line]

    def seen(self, rank, fact):
        return [json.loads(line)[fact] for line in (self.folder / f"rank{rank}.jsonl").read_text().splitlines()]

    def assert_fresh(self, steps):
        assert [gap < 1e-4 for gap in self.gaps()] == [True] * steps, self.gaps()

    def assert_left_nothing(self, run):
        assert run.leftovers() == [] and list((self.folder / "tmp").glob("vlm-grpo-*")) == []


@pytest.fixture
def job(tiny_model, tmp_path):
    return Job(tiny_model(), tmp_path)


def test_the_real_parts_run_together(job):
    job.env |= AS_INSTALLED
    with job.launch() as run:
        run.succeed()
        job.assert_left_nothing(run)
    job.assert_fresh(4)
    assert all(0.49 < share < 0.55 for rank in range(2) for share in job.seen(rank, "share_held"))
    assert all(job.seen(0, "images")) and not any(job.seen(1, "images"))
    before, after = tiny.load(job.model).state_dict(), tiny.load(job.out).state_dict()
    assert [name for name in before if before[name].equal(after[name])] == []
    assert run.output.count(str(job.out / "vllm.log")) == 1 and "Initializing a V1" not in run.output


def test_a_4_bit_policy_starts_its_engine_early_and_the_gap_grows_when_the_sync_is_withheld(job, monkeypatch):
    pytest.importorskip("bitsandbytes")
    load, trained, running, syncs = trl.trainer.grpo_trainer.create_model_from_path, PolicyWeights.trained, [], count()
    # What was trained at one sync goes once more at the next, so the fifth is the first to carry nothing.
    monkeypatch.setattr(PolicyWeights, "trained", lambda self: trained(self) if next(syncs) < 3 else set())

    def look_and_load(*arguments, **keywords):
        running.extend(engine_processes())
        return load(*arguments, **keywords)

    monkeypatch.setattr(trl.trainer.grpo_trainer, "create_model_from_path", look_and_load)
    assert main(job.command(reward_funcs=VARIED, load_in_4bit=True, max_steps=5, max_staleness=0, **LORA)) == 0
    [engine] = running  # it started before the model was loaded, and was the one that was used
    log = (job.out / "vllm.log").read_text()
    assert f"pid={engine.pid}" in log and "'enable_lora': True" in log
    *fresh, stale = job.gaps()
    assert len(fresh) == 4 and max(fresh) < 1e-4 and stale > 1e-3


def test_a_lora_run_outlives_a_killed_and_a_frozen_engine_and_stops_when_restarts_run_out(job):
    rewards = [VARIED, OBSERVE, HARM]
    with job.launch(reward_funcs=rewards, max_steps=9, vllm_timeout=8, vllm_max_restarts=1, **LORA) as run:
        assert run.wait() != 0
        job.assert_left_nothing(run)
    for told in ("was killed by SIGKILL", "made no progress for 8 s", "vllm_max_restarts=1"):
        assert told in run.output, run.output[-6000:]
    job.assert_fresh(6)
    assert len({engine for [engine] in job.seen(0, "engines")}) == 3
    assert all(len(set(job.seen(rank, "frozen"))) == 1 for rank in range(2))
    assert main(["export", str(job.out / "checkpoint-6"), "--output", str(job.folder / "export")]) == 0


def test_colocated_engines_sleep_once_per_step_and_wake_with_the_current_lora_weights(job):
    """With top-k and top-p too, under which the gap is small only if the policy is normalised as the engine is."""
    asleep = {"vllm_mode": "colocate", "vllm_enable_sleep_mode": True}
    validation = {
        "eval_dataset_name": write_held_out(job.rows),
        "eval_steps": 2,
        "per_device_eval_batch_size": 2,
        "eval_temperature": 0,
    }
    with job.launch(**asleep, **validation, top_k=50, top_p=0.9, beta=0.1, **LORA) as run:
        run.succeed()
        job.assert_left_nothing(run)
    job.assert_fresh(4)
    [*_, last] = (event.data["kl"] for event in read_events(job.out) if event.kind == "metrics" and "kl" in event.data)
    assert last > 1e-4  # the adapter has moved the policy
    for rank, log in enumerate(["vllm.log", "vllm-rank1.log"]):
        assert (job.out / log).read_text().count("to fall asleep") == 4
        assert len(set(job.seen(rank, "frozen"))) == 1


def test_two_machines_run_ahead_with_an_engine_each_until_a_rank_is_killed(job):
    port, ahead = free_port(), {"max_staleness": 2, "max_steps": 400, "save_steps": 4, "rank_timeout": 60}
    validation = {"eval_dataset_name": write_held_out(job.rows), "eval_steps": 2, "eval_temperature": 0}
    with ExitStack() as stack:
        places = [flags(num_machines=2, machine_rank=machine, main_process_port=port) for machine in range(2)]
        runs = [
            stack.enter_context(job.launch(f"log{machine}", place, **ahead, **validation, **LORA))
            for machine, place in enumerate(places)
        ]
        runs[0].wait_until((job.out / "checkpoint-4").exists)
        runs[1].rank(1).kill()
        for run in runs:
            assert run.wait(120) != 0
            job.assert_left_nothing(run)
    lags = logged(job.out / "checkpoint-4", "rollout/version_lag")
    assert lags[0] == 0 < max(lags) <= 2 and job.gaps()[0] < 1e-4
    assert len(logged(job.out / "checkpoint-4", "eval_mean")) == 3
    assert len({engine for rank in range(2) for [engine] in job.seen(rank, "engines")}) == 2
    assert all("weights of version 4" in (job.out / log).read_text() for log in ("vllm.log", "vllm-rank1.log"))


def test_a_run_that_is_ahead_outlives_its_engine_saves_on_sigterm_and_resumes_on_two_engines(job, monkeypatch, caplog):
    monkeypatch.setenv("PROBE_FOLDER", str(job.folder))
    ahead = {"max_staleness": 3, "max_steps": 9, "max_completion_length": 24, "reward_funcs": [VARIED, INTERRUPT]}
    ahead |= LORA
    main(job.command(**ahead))
    assert "killed by SIGKILL" in caplog.text and engine_processes() == []
    assert [path.name for path in job.out.glob("checkpoint-*")] == ["checkpoint-5"]
    assert main(job.command(**ahead, resume_from_checkpoint="auto", vllm_data_parallel_size=2)) == 0
    assert (job.folder / "rows").read_text().split() == [str(row % 8) for row in range(18)]
    lags = logged(job.out / "checkpoint-9", "rollout/version_lag")
    assert len(lags) == 9 and lags[5] == 0 < max(lags) <= 3 and job.gaps()[5] < 1e-4
    for side in ("trainer", "engine"):
        assert [0 <= share <= 1 for share in logged(job.out / "checkpoint-9", f"perf/{side}_wait_share")] == [True] * 9
    assert all("weights of version 8" in (job.out / log).read_text() for log in ("vllm.log", "vllm-engine1.log"))


def test_a_teacher_alone_trains_a_run_whose_engine_is_ahead(job):
    teacher = save_teacher(job.model, job.folder / "teacher")
    assert main(job.command(teacher_model_name_or_path=teacher, reward_funcs="none", max_staleness=2)) == 0
    checkpoint = job.out / "checkpoint-4"
    assert 0 < max(logged(checkpoint, "rollout/version_lag")) <= 2
    assert [0 < abs(kl) < 10 for kl in logged(checkpoint, "teacher/kl")] == [True] * 4
    assert [norm > 0 for norm in logged(checkpoint, "grad_norm")] == [True] * 4  # there is no reward to give one
