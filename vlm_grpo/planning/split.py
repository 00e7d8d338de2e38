"""How to divide a machine's GPUs between ranks and dedicated engines, by estimated or measured speeds."""

from collections.abc import Callable
from typing import NamedTuple

WORTH_A_CHANGE = 1.2  # either kind of speed is rough


class Split(NamedTuple):
    """Of one machine."""

    ranks: int
    engines: int


def fastest_split(given: Split, engine_size: int, speed: Callable[[Split], float]) -> Split:
    """Of the same GPUs. It is the given one unless another is clearly faster."""
    gpus = given.ranks + given.engines * engine_size
    splits = [Split(gpus - engines * engine_size, engines) for engines in range(1, (gpus - 1) // engine_size + 1)]
    best = max(splits, key=speed)
    return best if speed(best) > WORTH_A_CHANGE * speed(given) else given
