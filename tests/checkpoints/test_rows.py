import pytest

from vlm_grpo.checkpoints.comparison import OtherRows, match_rows


def match(old, new):
    return match_rows([letter.encode() for letter in old], [letter.encode() for letter in new])


@pytest.mark.parametrize(
    ("old", "new", "kept", "edited"),
    [
        ("abcd", "abcd", None, set()),
        ("abcd", "bd", [1, 3], set()),
        ("abab", "aab", [0, 2, 3], set()),
        ("abcd", "abXd", None, {2}),
        ("abad", "abXd", None, {2}),
        ("abcde", "aXce", [0, 1, 2, 4], {1}),
    ],
)
def test_dropped_and_corrected_rows_are_found(old, new, kept, edited):
    changes = match(old, new)
    assert (changes.kept, changes.edited) == (kept, edited)
    assert all(new[changes.number(row)] == old[row] for row in range(len(old)) if changes.is_unchanged(row))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("abcd", "abcde", "5 rows, and there were 4"),
        ("abcd", "abXY", "2 of the 4 rows are not among"),
        ("a", "X", "1 of the 1 rows"),
        ("abcd", "dcb", "another order"),
        ("abcdefghijklmnopqrstuvwxyz", "bacdefghijklmnopqrstuvwxyz", "another order"),
    ],
)
def test_other_rows_are_refused(old, new, message):
    with pytest.raises(OtherRows, match=message):
        match(old, new)
