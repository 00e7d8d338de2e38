import random

import pytest

from vlm_grpo.evaluation.intervals import estimate
from vlm_grpo.evaluation.outcomes import Outcome, prose_accuracy
from vlm_grpo.evaluation.verdict import Verdict
from vlm_grpo.rewards.attempts import Attempt

BARS = {"problem": "Which colour is the shortest bar?", "solution": "green"}
OPTIONS = {"problem": "Which?", "choices": ["red", "green"], "solution": "B"}
COUNT = {"problem": "How many bars are there?", "solution": "3"}


@pytest.mark.parametrize(
    ("reward", "row", "text", "score"),
    [
        ("accuracy", OPTIONS, "The answer is (B).", 1),
        ("accuracy", OPTIONS, "The answer is (A), and not (B).", 0),
        ("accuracy", BARS, "The shortest bar is green.", 1),
        ("accuracy", BARS, "Red is tall. The green bar is the shortest.", 1),
        ("accuracy", BARS, "The shortest bar is green.\nThe other bars are blue and red.", 1),
        ("accuracy", BARS, "The shortest bar is red.\nThe next one is green.", 0),
        ("accuracy", BARS, "<answer>green", 1),
        ("accuracy", BARS, "The shortest bar is not green.", 0),
        ("accuracy", BARS, "Either it is red or it is green.", 0),
        ("accuracy", BARS, "The red bar is shorter than the green bar.", 0),
        ("accuracy", BARS, "The shortest bar is green. <answer>red</answer>", 0),
        ("accuracy", BARS, "<think>The shortest bar is green.", 0),
        ("accuracy", {"problem": "Is it red?", "solution": "no"}, "No, it is green. The others are blue.", 1),
        ("relaxed", COUNT, "There are 3 bars.", 1),
        ("count", COUNT, "There are 3 red bars and 2 blue ones. So there are 5.", 0),
        ("boxed_math", COUNT, "<answer>3</answer>", 1),
        ("a_users_own", COUNT, "I count them, and the answer is 3.", 1),
        ("judge", COUNT, "The answer is 3.", 0),
    ],
)
def test_an_answer_is_read_from_prose_only_if_the_prose_commits_to_it(reward, row, text, score):
    assert prose_accuracy(reward, Attempt(text, False, row), 0.0) == score


def verdict(before, after, **given):
    outcomes = ([Outcome(score, score, 0, bool(score), "") for score in scores] for scores in (before, after))
    return Verdict(("A", "B"), list(zip(*outcomes, strict=True)), **given)


def test_a_gain_in_knowledge_above_the_constant_answer_is_better():
    result = verdict([0] * 30 + [1] * 10, [1] * 36 + [0] * 4, commonest=estimate([1] * 10 + [0] * 30))
    assert (result.result, result.findings()) == ("better", ["B is better than A."])


def test_the_best_of_many_equal_models_is_seldom_called_better():
    noise, claims = random.Random(0), {1: 0, 20: 0}
    for _ in range(60):
        before = [0, 1] * 25
        models = ([score ^ (noise.random() < 0.3) for score in before] for _ in range(20))
        best = max(models, key=sum)
        for best_of in claims:
            claims[best_of] += verdict(before, best, best_of=best_of).result == "better"
    assert claims[20] <= 0.025 * 60 < claims[1]
