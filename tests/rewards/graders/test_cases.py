import json
from pathlib import Path

import pytest

from tests.rewards.graders.cases import NAMES, load_cases
from vlm_grpo.rewards import resolve_reward

SHARED = Path(__file__).parents[4] / "shared"


def misgraded(name, cases):
    columns = {key: [case.get(key) for case in cases] for key in ("solution", "choices", "problem")}
    metrics = {}
    rewards = resolve_reward(name)(
        prompts=[case.get("prompt") for case in cases],
        completions=[case["completion"] for case in cases],
        log_metric=metrics.__setitem__,
        **columns,
    )
    # A crash also scores 0, and must not pass for a refusal.
    assert not metrics.get(f"grading/{name}/crashes") and not metrics.get(f"grading/{name}/timeouts")
    pairs = zip(cases, rewards, strict=True)
    return [(case["completion"], case["solution"], reward) for case, reward in pairs if reward != case["expected"]]


@pytest.mark.parametrize("name", NAMES)
def test_our_cases_get_their_expected_reward(name):
    cases = load_cases(name)
    assert {0, 1} <= {case["expected"] for case in cases}
    assert misgraded(name, cases) == []


@pytest.mark.skipif(not (SHARED / "answers").is_dir(), reason="needs the shared grading cases")
@pytest.mark.parametrize("name", NAMES)
def test_shared_cases_get_their_expected_reward(name):
    files = [*SHARED.glob("grading/*.jsonl"), SHARED / "answers" / "written.jsonl"]
    rows = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    cases = [row for row in rows if row["reward"] == name]
    assert cases and misgraded(name, cases) == []
