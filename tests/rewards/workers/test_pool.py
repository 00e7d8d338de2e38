import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from vlm_grpo.errors import ConfigError, RewardError
from vlm_grpo.rewards import count_reward, math_reward
from vlm_grpo.rewards.graders.table import Task
from vlm_grpo.rewards.registry import REWARDS
from vlm_grpo.rewards.workers.pool import Failure, Pool, shared_pool

ROOT = Path(__file__).parents[3]
ENDLESS = "((9^{99999})^{99999})^{99999}"  # each exponent is small enough to be tried

HOSTILE = [
    "<answer>9^{9^{9^9}}</answer>",
    "<answer>(10^{10})!</answer>",
    "<answer>1e999999999</answer>",
    "<answer>" + "{" * 100_000 + "1" + "}" * 100_000 + "</answer>",
    "\\boxed" + "{" * 100_000 + "1" + "}" * 100_000,
    "\\boxed{" * 100_000,
    "\\boxed{1}" * 50_000,
    "<think>" * 150_000,
    "<answer>" * 130_000,
    "<answer>1</answer>" * 50_000,
    "<think>a</think>" + " " * 1_000_000 + "x",
    "<answer>" + "9" * 1_000_000 + "</answer>",
    "<answer>\ud800\0</answer>",
    *(
        f"<answer>{piece * (size // len(piece))}</answer>"
        for piece in ("*", "1,", "A. ", "(", "-")
        for size in (500, 3900)
    ),
]


def rewards_and_failures(name, completions, gold):
    metrics = {}
    found = REWARDS[name](completions, solution=[gold] * len(completions), log_metric=metrics.__setitem__)
    return found, (metrics.get(f"grading/{name}/timeouts", 0), metrics.get(f"grading/{name}/crashes", 0))


def test_hostile_completions_get_zero_from_any_thread_without_reaching_the_deadline():
    golds = dict.fromkeys(["math", "count", "text", "numeric", "boxed_math", "format"], "7")
    golds |= {"choice": "C", "iou": "[0, 0, 5, 5]", "trance": "change_size(1, small)"}
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda name: rewards_and_failures(name, HOSTILE, golds[name]), golds)
    assert dict(zip(golds, results, strict=True)) == dict.fromkeys(golds, ([0] * len(HOSTILE), (0, 0)))


def test_an_answer_is_never_run_as_code(tmp_path):
    code = f"open('{tmp_path}/x','w')"
    answers = [f"<answer>{form}</answer>" for form in (code, rf"\{{\text{{{code}}}, 1\}}", f"x_{{{code}}}")]
    assert math_reward(answers, ["x+1"] * 3) == [0] * 3 and not list(tmp_path.iterdir())


def test_a_time_out_costs_that_one_reward(monkeypatch):
    monkeypatch.setenv("VLM_GRPO_REWARD_TIMEOUT", "1")
    assert rewards_and_failures("math", ["7", ENDLESS, "7.0"], "7") == ([1, 0, 1], (1, 0))
    close(shared_pool())


def test_a_crash_costs_that_one_reward():
    pool = Pool(size=1, deadline=60)
    right = Task("grade", "math", "7", ("7",))
    pool.run([right])
    worker = psutil.Process(pool.idle[0].process.pid)
    assert worker.rlimit(psutil.RLIMIT_AS)[0] <= 1 << 30
    with ThreadPoolExecutor() as threads:
        running = threads.submit(pool.run, [right, right._replace(texts=(ENDLESS,)), right._replace(texts=("7.0",))])
        wait_until_busy(worker)
        worker.kill()
        assert running.result() == [1, Failure.CRASH, 1]
    close(pool)


def test_a_worker_that_died_while_idle_costs_nothing():
    pool, task = Pool(size=1, deadline=60), Task("grade", "count", "7", ("seven",))
    pool.run([task])
    pool.idle[0].process.kill()
    pool.idle[0].process.wait()
    assert pool.run([task]) == [1]
    close(pool)


def test_a_worker_that_cannot_start_is_an_error_and_not_a_zero(tmp_path, monkeypatch):
    (tmp_path / "sympy.py").write_text("raise ImportError('broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RewardError, match="cannot start.*broken install"):
        Pool(size=1, deadline=60).run([Task("gold", "math", "7")])


def test_many_workers_keep_the_order():
    pool = Pool(size=2, deadline=60)
    tasks = [Task("grade", "count", str(at), (str(at - at % 3),)) for at in range(200)]
    assert pool.run(tasks) == [at % 3 == 0 for at in range(200)]
    close(pool)


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_bad_setting_is_refused(monkeypatch, value):
    monkeypatch.setenv("VLM_GRPO_REWARD_TIMEOUT", value)
    with pytest.raises(ConfigError, match="VLM_GRPO_REWARD_TIMEOUT"):
        count_reward(["1"], ["1"])


SCRIPT = f"""
import os, sys, psutil
from vlm_grpo.rewards import count_reward, math_reward
print("started with", len(psutil.Process().children()), flush=True)
rewards = math_reward(["7"], ["7"])
if os.fork() == 0:
    os._exit(count_reward(["2"], ["2"]) != [1])
print(rewards, os.wait()[1], {{"torch", "sympy"}} & set(sys.modules), flush=True)
math_reward(["{ENDLESS}"], ["7"])
"""


def test_a_script_needs_no_main_guard_and_its_busy_worker_does_not_outlive_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    env = os.environ | {"PYTHONPATH": str(ROOT), "VLM_GRPO_REWARD_TIMEOUT": "3"}
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True, env=env
    ) as script:
        assert [script.stdout.readline() for _ in range(2)] == ["started with 0\n", "[1.0] 0 set()\n"]
        (worker,) = psutil.Process(script.pid).children()
        wait_until_busy(worker)
        script.send_signal(signal.SIGKILL)
    wait_until(lambda: has_ended(worker))


def close(pool):
    while pool.idle:
        pool.idle.pop().stop()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_busy(process):
    start = process.cpu_times().user
    wait_until(lambda: process.cpu_times().user > start + 0.2)


def wait_until(condition):
    give_up = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)
