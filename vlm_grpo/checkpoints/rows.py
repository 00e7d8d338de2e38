"""How the training rows of a resumed run relate to those of its checkpoint."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

MOST_EDITED = 0.1  # of the rows, and at least one. With more, it is another data set and not a corrected one.


class OtherRows(Exception):
    """The saved position in the data means nothing for these rows. The message says how they differ."""


@dataclass(frozen=True)
class RowChanges:
    kept: list[int] | None = None  # if rows were dropped, the number that each remaining row had
    edited: frozenset[int] = frozenset()  # by the numbers that they had

    def number(self, old: int) -> int | None:
        """What a row's number has become. None if it was dropped."""
        if self.kept is None:
            return old
        new = bisect_left(self.kept, old)
        return new if self.kept[new : new + 1] == [old] else None

    def is_unchanged(self, old: int) -> bool:
        return old not in self.edited and self.number(old) is not None


def match_rows(old: Sequence[bytes], new: Sequence[bytes]) -> RowChanges:
    """From each row's digest. Rows may have been dropped, and a few corrected; anything else raises `OtherRows`."""
    if len(new) > len(old):
        raise OtherRows(f"there are {len(new):,} rows, and there were {len(old):,}")
    known, most = set(old), max(1, int(MOST_EDITED * len(new)))
    if (unknown := sum(digest not in known for digest in new)) > most or unknown == len(new):
        raise OtherRows(f"{unknown:,} of the {len(new):,} rows are not among the checkpoint's")
    kept = list(range(len(old))) if len(new) == len(old) else _subsequence(old, new)
    edited = {number: digest for number, digest in zip(kept, new, strict=False) if old[number] != digest}
    moved = {old[number] for number in edited} & set(edited.values())
    if len(kept) < len(new) or len(edited) > most or moved:
        raise OtherRows("the rows are in another order")
    return RowChanges(kept if len(new) < len(old) else None, frozenset(edited))


def _subsequence(old: Sequence[bytes], new: Sequence[bytes]) -> list[int]:
    """Where in `old` each new row is, as far as they can be found in order. An unknown row stands for a lost one."""
    known, remaining, numbers, kept = set(old), set(new), iter(range(len(old))), []
    for digest in new:
        matches = (n for n in numbers if (old[n] == digest if digest in known else old[n] not in remaining))
        if (number := next(matches, None)) is None:
            break
        kept.append(number)
    return kept
