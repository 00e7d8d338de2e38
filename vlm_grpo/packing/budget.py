"""Which completions go through the model together, and on which rank. Plain arithmetic on lengths."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class GroupLengths:
    prefix: int
    completions: tuple[int, ...]

    def tokens(self, rows: Sequence[int] | None = None, shared: bool = True) -> int:
        lengths = self.completions if rows is None else [self.completions[row] for row in rows]
        return sum(lengths) + self.prefix * (1 if shared else len(lengths))


Selection = list[tuple[int, list[int]]]  # what a micro-batch takes: a group's number, and some of its rows


def by_rows(shapes: Sequence[GroupLengths], rows: int) -> list[Selection]:
    """Micro-batches of `rows` completions, in order."""
    every = [(group, row) for group, shape in enumerate(shapes) for row in range(len(shape.completions))]
    return [_by_group(every[start : start + rows]) for start in range(0, len(every), rows)]


def by_tokens(shapes: Sequence[GroupLengths], budget: int, at_least: int = 1) -> list[Selection]:
    """As few packed micro-batches as fit the budget, or `at_least`, evenly filled and largest first.

    A group is split only if it is over the budget, since each part pays for the prefix again. One completion is never
    split, so a prompt and completion that are over the budget go alone.
    """
    parts: Selection = []
    for group, shape in enumerate(shapes):
        parts += [(group, rows) for rows in _fill(shape.completions, budget - shape.prefix, 1)]
    bins = _fill([shapes[group].tokens(rows) for group, rows in parts], budget, at_least)
    return [[parts[number] for number in numbers] for numbers in bins]


def by_padded_tokens(shapes: Sequence[GroupLengths], budget: int) -> list[Selection]:
    """The same for padded rows, where a micro-batch costs its rows × its longest row."""
    every = []
    for group, shape in enumerate(shapes):
        every += [(shape.prefix + 1 + length, group, row) for row, length in enumerate(shape.completions)]
    every.sort(reverse=True)
    batches, start = [], 0
    while start < len(every):
        end = start + max(1, budget // every[start][0])
        batches.append(_by_group([(group, row) for _, group, row in every[start:end]]))
        start = end
    return batches


def balance(costs: Sequence[Sequence[int]]) -> list[list[int]]:
    """Given each rank's groups' costs, the rank that should train each. A group moves only to lighten the heaviest."""
    homes = [[rank] * len(groups) for rank, groups in enumerate(costs)]
    loads = [sum(groups) for groups in costs]
    while True:
        heavy, light = loads.index(max(loads)), loads.index(min(loads))
        gap = loads[heavy] - loads[light]
        movable = [n for n, cost in enumerate(costs[heavy]) if homes[heavy][n] == heavy and 0 < cost < gap]
        if not movable:
            return homes
        chosen = min(movable, key=lambda n: abs(2 * costs[heavy][n] - gap))  # noqa: B023
        homes[heavy][chosen] = light
        loads[heavy] -= costs[heavy][chosen]
        loads[light] += costs[heavy][chosen]


def _fill(sizes: Sequence[int], capacity: int, at_least: int) -> list[list[int]]:
    """Bins of item numbers: the largest item goes first, each into the emptiest bin, in as few bins as that allows."""
    order = sorted(range(len(sizes)), key=lambda number: -sizes[number])
    fewest = -(-sum(min(size, capacity) for size in sizes) // capacity) if capacity > 0 else len(sizes)
    for count in range(min(max(fewest, at_least), len(sizes)), len(sizes) + 1):
        bins: list[list[int]] = [[] for _ in range(count)]
        loads = [0] * count
        for number in order:
            emptiest = loads.index(min(loads))
            if bins[emptiest] and loads[emptiest] + sizes[number] > capacity:
                break
            bins[emptiest].append(number)
            loads[emptiest] += sizes[number]
        else:
            break
    return [sorted(bins[n]) for n in sorted(range(len(bins)), key=lambda n: -loads[n])]


def _by_group(rows: Sequence[tuple[int, int]]) -> Selection:
    parts: dict[int, list[int]] = {}
    for group, row in rows:
        parts.setdefault(group, []).append(row)
    return list(parts.items())
