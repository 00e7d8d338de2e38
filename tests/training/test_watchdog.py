"""Ranks on different machines, with no launcher to end one for the other's sake."""

import sys

import pytest

from tests.launching import Launch, free_port

SCRIPT = """
import os, signal, sys, time
import torch.distributed as dist
from vlm_grpo.ranks import Ranks
from vlm_grpo.training.watchdog import watchdog

dist.init_process_group("gloo")
ranks = Ranks()
with watchdog(ranks, timeout=3):
    ranks.gather(None)
    if ranks.rank == 1:
        exec(sys.argv[1])
    time.sleep(600)  # as in a collective that never returns
"""


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise MemoryError('no room')", "Rank 1 failed. MemoryError: no room"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "Rank 1 has given no sign of life"),
    ],
)
def test_a_blocked_rank_exits_with_the_other_ranks_cause(tmp_path, fault, cause):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    first, second = (Launch([sys.executable, "-c", SCRIPT, fault], tmp_path / r, env | {"RANK": r}) for r in "01")
    with first, second:
        assert first.wait(120) == 1
    assert cause in first.output
