import asyncio
import re
import signal
import subprocess
import sys
import threading
import time

import pytest

from vlm_grpo.errors import RewardError, Stopped
from vlm_grpo.rewards import RewardFlags, Scorer
from vlm_grpo.rewards.deadline import cut_short


def score(func, seconds):
    return Scorer({"mine": func}, flags=RewardFlags(reward_deadline=seconds)).score_rows([{"n": 1}], ["Row 3"])


def retries_for_ever(**_):
    signal.alarm(0)  # as math-verify does
    while True:
        try:
            time.sleep(100)
        except Exception:
            continue


def backtracks(**_):
    re.match(r"(a+)+b", "a" * 60)


async def never_answers(**_):
    await asyncio.Event().wait()


@pytest.mark.parametrize("func", [retries_for_ever, backtracks, never_answers])
def test_a_reward_that_hangs_is_interrupted(func):
    with pytest.raises(RewardError, match=r"Row 3.*`mine` did not return within reward_deadline=0.05"):
        score(func, 0.05)
    assert score(lambda **_: [threading.current_thread() is threading.main_thread()], 5) == {"mine": [1]}
    assert signal.getitimer(signal.ITIMER_VIRTUAL)[0] == 0


@pytest.mark.parametrize("func", [retries_for_ever, backtracks])
def test_a_signal_handler_can_cut_a_reward_short(func):
    def hangs(**_):
        signal.raise_signal(signal.SIGTERM)
        func()

    before = signal.signal(signal.SIGTERM, lambda *_: cut_short(0.05))
    try:
        with pytest.raises(Stopped, match="asked to stop"):
            score(hangs, 0)
    finally:
        signal.signal(signal.SIGTERM, before)
        cut_short(None)


@pytest.mark.slow
def test_a_reward_that_cannot_be_interrupted_ends_the_process_and_shows_where():
    script = """
from vlm_grpo import alarms
from vlm_grpo.rewards import RewardFlags, Scorer
alarms.PATIENCE = 0.2
def stuck(**_): return sum(range(10**15))
Scorer([stuck], flags=RewardFlags(reward_deadline=0.1)).score_rows([{}], ["Row 0"])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "Timeout" in result.stderr and "in stuck" in result.stderr


@pytest.mark.slow
def test_a_reward_that_returns_leaves_a_tools_alarm_set():
    script = """
import time
from vlm_grpo import alarms
from vlm_grpo.rewards import Scorer
alarms.PATIENCE = 0.2
alarms.set_alarm("a tool", 0.1)
Scorer([lambda **_: [1]]).score_rows([{}], ["Row 0"])
time.sleep(30)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "Timeout" in result.stderr
