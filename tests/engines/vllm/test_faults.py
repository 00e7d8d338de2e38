"""Real engines that are killed, frozen or orphaned."""

import copy
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests import tiny
from tests.engines.vllm.rig import Rig, drawn_ids, engine_processes, is_alive, needs_vllm, wait_until
from vlm_grpo.errors import EngineError

pytestmark = [needs_vllm, pytest.mark.slow]


def test_a_long_rollout_is_no_stall_and_a_frozen_engine_is_replaced_with_the_current_weights(tmp_path, caplog):
    rig = Rig(*tiny.build("text"), tmp_path, timeout=4, max_restarts=1, max_model_length=4096)
    with closing(rig.engine):
        rig.sync()
        before, [engine] = drawn_ids(rig.generate()), engine_processes()
        first_weights = copy.deepcopy(rig.model.state_dict())
        rig.update()
        rig.sync()

        # Slowed to a crawl for longer than the timeout, but never without progress for that long.
        tickets = rig.engine.submit(rig.prompts, replace(rig.sampling, max_tokens=600, stop_ids=()), range(4))
        crawl = threading.Thread(target=interrupt, args=(engine, 6))
        crawl.start()
        started = time.monotonic()
        rig.engine.collect(tickets)
        assert time.monotonic() - started > 4 and engine_processes() == [engine]
        crawl.join()

        engine.suspend()
        tickets = rig.engine.submit(rig.prompts, rig.sampling, range(4))
        # The trainer moves on, as it does with overlap, and to weights whose completions we know.
        rig.model.load_state_dict(first_weights)
        rig.version += 1
        rollouts = rig.engine.collect(tickets)
        assert "made no progress for 4 s" in caplog.text and not is_alive(engine)
        assert rollouts[0].version == 2 and drawn_ids(rollouts) == before and rig.gap(rollouts) < 1e-4


def interrupt(process, times):
    for _ in range(times):
        process.suspend()
        time.sleep(1)
        process.resume()
        time.sleep(0.05)


def test_an_engine_that_keeps_dying_ends_in_an_error_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    rig = Rig(*tiny.build("text"), tmp_path / "logs", max_restarts=2)
    me, killed, done = psutil.Process(), set(), threading.Event()
    children, files = me.children(), me.num_fds()

    def kill_engines():
        while not done.wait(0.05):
            for engine in engine_processes():
                killed.add(engine.pid)
                engine.kill()

    killer = threading.Thread(target=kill_engines)
    killer.start()
    try:
        with pytest.raises(EngineError, match=r"killed by SIGKILL.*vllm\.log.*vllm_max_restarts=2"):
            rig.sync()
    finally:
        done.set()
        killer.join()
    assert len(killed) == 3 and set(me.children()) <= set(children) and me.num_fds() <= files
    assert not list(tmp_path.glob("vlm-grpo-*"))


def test_an_engine_that_cannot_start_is_not_retried(tmp_path, caplog):
    rig = Rig(*tiny.build("text"), tmp_path, engine_kwargs={"no_such_option": 1})
    with pytest.raises(EngineError, match="no_such_option"):
        rig.sync()
    assert "Restarting" not in caplog.text and engine_processes() == []


TRAINER = """
import os, sys, time
from pathlib import Path
from vlm_grpo.engines.vllm.process import EngineProcess
from vlm_grpo.engines.vllm.settings import VLLMSettings

engine = EngineProcess(VLLMSettings(), [], Path(sys.argv[1]))
worker = os.fork()  # as a data loader does: it holds copies of all the trainer's files
if worker:
    print(worker, engine.folder.path, flush=True)
time.sleep(120)
"""


def test_even_a_frozen_engine_goes_when_its_trainer_is_killed(tmp_path):
    command = [sys.executable, "-c", TRAINER, tmp_path / "vllm.log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[3]) as trainer:
        worker, folder = trainer.stdout.readline().split()
        try:
            children = [child for child in psutil.Process(trainer.pid).children() if child.pid != int(worker)]
            [engine] = engine_processes(trainer.pid)
            engine.suspend()
            assert Path(folder).exists()
            trainer.kill()
            wait_until(lambda: not any(map(is_alive, children)) and not Path(folder).exists())
        finally:
            trainer.kill()
            os.kill(int(worker), signal.SIGKILL)
