"""Rewards that vary within a group even for a random model."""

import os
from contextlib import suppress
from pathlib import Path


def varied(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def stalling(completion_ids, trainer_state, **_):
    """The same. Given STALL_SAVE_IN, it also puts a pipe in the way of the save at step 4, which then never ends."""
    if "STALL_SAVE_IN" in os.environ and trainer_state.global_step == 3:
        staging = Path(os.environ["STALL_SAVE_IN"], ".saving", "checkpoint-4")
        staging.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.mkfifo(staging / "progress_0.pt")
    return varied(completion_ids)
