"""MathVista's and MMMU's scoring, on our own cases and against the benchmarks' verdicts."""

import json
from string import ascii_uppercase as LETTERS

import pytest

from tests.data.samples import SAMPLES
from tests.rewards.graders.test_metrics import one
from vlm_grpo.rewards.registry import REWARDS

COLOURS = {"choices": ["red", "dark green", "blue"]}


@pytest.mark.parametrize(
    ("name", "answer", "gold", "columns", "expected"),
    [
        ("mathvista", "(b) red", "B", COLOURS, 1),
        ("mathvista", "dark gren", "B", COLOURS, 1),
        ("mathvista", "C", "B", COLOURS, 0),
        ("mathvista", "1.24", "1.2", {}, 1),
        ("mathvista", "1.26", "1.2", {}, 0),
        ("mathvista", "7.9", "7", {}, 1),
        ("mathvista", "7 cm", "7", {}, 0),
        ("mathvista", "[1, 2]", "[1, 2]", {}, 1),
        ("mmmu", "Not (A), but (B).", "B", COLOURS, 1),
        ("mmmu", "I would say that it is Dark Green", "B", COLOURS, 1),
        ("mmmu", "No idea", "A", COLOURS, 0),
        ("mmmu", "So the total is 1,250.004 units", "1250", {}, 1),
        ("mmmu", "Of 12, the result is 5", "12", {}, 0),
        ("mmmu", "It is in Tampa, Florida", "Tampa", {}, 1),
    ],
)
def test_each_keeps_its_benchmarks_rules(name, answer, gold, columns, expected):
    assert one(name, answer, gold, **columns) == expected


def verdicts(name):
    if not (path := SAMPLES / "verdicts" / f"{name}.jsonl").exists():
        pytest.skip("the benchmarks' verdicts are not part of the project")
    return list(map(json.loads, path.read_text().splitlines()))


def differing(name, rows, texts, **columns):
    scores = REWARDS[name](
        [f"<answer>{each}</answer>" for each in texts], choices=[row["choices"] for row in rows], **columns
    )
    return [row for row, score in zip(rows, scores, strict=True) if bool(score) != row["true_false"]]


def test_mathvista_gives_the_published_verdicts():
    rows = verdicts("mathvista")
    golds = [LETTERS[row["choices"].index(row["answer"])] if row["choices"] else row["answer"] for row in rows]
    found = differing("mathvista", rows, [row["extraction"] for row in rows], solution=golds)
    # For these few, the published verdict is not that of MathVista's present script, which cuts off the decimals.
    assert len(found) == 7 and all(int(float(row["extraction"])) == int(row["answer"]) for row in found)


def test_mmmu_gives_the_verdicts_of_its_own_script():
    rows = verdicts("mmmu")
    golds = [row["answer"] if isinstance(row["answer"], list) else [row["answer"]] for row in rows]
    found = differing("mmmu", rows, [row["response"] for row in rows], answers=golds)
    assert not found
