import asyncio
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

from vlm_grpo.errors import ConfigError, DataError, RewardError
from vlm_grpo.records import Completion, Example, Group, Media, Prompt
from vlm_grpo.rewards import (
    RewardFlags,
    Scorer,
    format_reward,
    iou_reward,
    math_reward,
    resolve_reward,
)
from vlm_grpo.rewards.graders.answer import locate_answer
from vlm_grpo.rewards.scorer import check_reward_flags
from vlm_grpo.rewards.workers import grading

CHAT = [{"role": "user", "content": [{"type": "text", "text": "How many?"}]}]


def rollout(index, gold, prompt=CHAT, rendered="", sizes=None, **columns):
    original, resized = ([Image.new("RGB", size)] for size in sizes) if sizes else ([], [])
    example = Example(index, f"Row {index}", prompt, original, solution=gold, columns={"solution": gold} | columns)
    completions = [Completion.of([at], None, False) for at in range(2)]
    media = [Media(image, original.size) for image, original in zip(resized, example.images, strict=False)]
    return Group(
        Prompt([], media, example=example, text=rendered, engine_ids=[], positions=None),
        completions,
        0,
        {"turn": [5, 6]},
    )


def score(funcs, rollouts, texts=None, weights=None, **shared):
    texts = texts or [["1", "2"]] * len(rollouts)
    return Scorer(funcs, weights).score(rollouts, texts, "resized", 8, **shared)


def test_totals_are_weighted_and_an_unreadable_gold_leaves_out_only_that_reward():
    texts = [["a</think><answer>1</answer>", "<answer>1</answer>"]] * 2
    rollouts = [rollout(0, "1", rendered="<think>\n"), rollout(1, "", rendered="<think>\n")]
    right, ungraded = score({"format": format_reward, "math": math_reward}, rollouts, texts, [0.5, 2])
    assert (right.totals, right.accuracy) == ([2.5, 0], [1, 0])
    assert (ungraded.totals, ungraded.accuracy) == ([0.5, 0], [None, None])
    assert score({"math": math_reward}, rollouts)[1].totals == [None, None]
    with pytest.raises(ConfigError, match="2 reward_weights for 1"):
        score({"math": math_reward}, rollouts, weights=[1, 2])


def test_a_users_function_gets_every_column():
    seen = {}

    def mine(**kwargs):
        seen.update(kwargs)
        return np.array([1, 0, np.nan, 2])

    groups = score({"mine": mine}, [rollout(0, "1", level=3), rollout(1, "2", prompt="Plain")], trainer_state="state")
    assert [group.totals for group in groups] == [[1, 0], [None, 2]]
    assert seen["completions"][1:3] == [[{"role": "assistant", "content": "2"}], "1"]
    assert seen["prompts"] == [CHAT, CHAT, "Plain", "Plain"] and seen["completion_ids"] == [[0], [1]] * 2
    assert (seen["level"], seen["turn"], seen["trainer_state"]) == ([3, 3, None, None], [5, 6] * 2, "state")


def test_a_box_in_the_resized_image_is_right_unless_the_user_binds_another_convention():
    rollouts = [rollout(0, "[100, 100, 200, 200]", sizes=[(400, 400), (200, 100)])]
    funcs = {"iou": iou_reward, "bound": partial(iou_reward, box_convention="original")}
    (group,) = score(funcs, rollouts, [["[50, 25, 100, 50]", "[100, 100, 200, 200]"]])
    assert group.rewards == {"iou": [1, 0], "bound": [0, 1]}


def test_async_functions_run_side_by_side_even_under_a_running_loop():
    met = asyncio.Barrier(2)

    async def judge(completions, **kwargs):
        await asyncio.wait_for(met.wait(), 20)
        return [1] * len(completions)

    async def notebook():
        return score({"a": judge, "b": judge}, [rollout(0, "1")])

    assert asyncio.run(notebook())[0].totals == [2, 2]


@pytest.mark.parametrize(
    ("func", "message"),
    [
        (
            lambda level, **_: [1 / n for n in level],
            r"Row 7: the reward `mine` raised ZeroDivisionError.*scorer.py, line",
        ),
        (lambda level, **_: [1 if n else "1" for n in level], "Row 7: the reward `mine` returned '1'"),
        (lambda level, **_: [n or float("inf") for n in level], "Row 7.*returned inf"),
        (lambda level, **_: [n or 1e200 for n in level], r"Row 7.*returned 1e\+200"),
        (lambda **_: [1], "1 values for 4 completions"),
        (lambda **_: 1.0, "a float for 4"),
        (lambda completions: [], r"TypeError.*\*\*kwargs"),
    ],
)
def test_a_faulty_function_is_reported_with_the_row(func, message):
    with pytest.raises(RewardError, match=message):
        score({"mine": func}, [rollout(3, "1", level=1), rollout(7, "1", level=0)])


def test_rewards_resolve_from_a_name_a_file_or_a_module(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "reward_constants.py").write_text("VALUE = 4")
    (tmp_path / "math.py").write_text(
        "import math, reward_constants\ndef root(): return math.sqrt(reward_constants.VALUE)"
    )
    assert resolve_reward(f"{tmp_path}/math.py:root")() == 2
    assert resolve_reward("math") is resolve_reward("vlm_grpo.rewards:math_reward") is math_reward
    assert resolve_reward("someone/reward-model") is None
    (tmp_path / "broken.py").write_text("1 / 0")
    for spec, message in [
        ("maths", "accuracy, math, count"),
        (f"{tmp_path}/math.py", "no function"),
        (f"{tmp_path}/math.py:rot", "It has: root"),
        (f"{tmp_path}/absent.py:f", "no file"),
        (f"{tmp_path}/broken.py:f", "ZeroDivisionError"),
        ("absent_module:f", "No module named"),
    ]:
        with pytest.raises(ConfigError, match=message):
            resolve_reward(spec)


def test_the_accuracy_reward_is_never_guessed():
    def brevity(completions, **_):
        return [0.5] * len(completions)

    def is_correct(completions, **_):
        return [1] * len(completions)

    assert Scorer([brevity, "format", "math"]).accuracy_name == "math"
    assert Scorer(["format", is_correct]).accuracy_name == "is_correct"
    assert Scorer([brevity, "math"], flags=RewardFlags(accuracy_reward="mine.py:brevity")).accuracy_name == "brevity"
    assert Scorer(["format", "tags"]).accuracy_name is None
    unknown = Scorer([brevity, is_correct])
    (group,) = unknown.score([rollout(0, "1")], [["1", "2"]], "original", 8)
    assert (unknown.accuracy_name, group.accuracy, group.totals) == (None, [None, None], [1.5, 1.5])
    for needs_it in (unknown.accuracy_only, partial(Scorer, [brevity, is_correct, "zoom"])):
        with pytest.raises(ConfigError, match="--accuracy_reward. The rewards are: brevity, is_correct"):
            needs_it()
    with pytest.raises(ConfigError, match="'count'.*brevity, math"):
        Scorer([brevity, "math"], flags=RewardFlags(accuracy_reward="count"))


def test_boxes_of_a_model_with_unknown_coordinates_are_refused():
    group, texts = rollout(0, "[0, 0, 100, 100]", sizes=[(200, 200)] * 2), [["[0, 0, 100, 100]", "[0, 0, 500, 500]"]]
    told = Scorer(["iou"], flags=RewardFlags(box_convention="thousandths"))
    told.check_golds([group.example], None)
    assert told.score([group], texts, None, 8)[0].right == [False, True]
    Scorer(["accuracy"]).check_golds([rollout(0, "7", sizes=[(200, 200)] * 2).example], None)
    with pytest.raises(ConfigError, match="`iou` grades boxes.*--box_convention"):
        Scorer(["iou"]).check_golds([group.example], None)
    with pytest.raises(ConfigError, match="--box_convention"):
        Scorer(["iou"]).score([group], texts, None, 8)


def test_each_grader_says_what_counts_as_right():
    groups = [rollout(0, "[0, 0, 10, 10]", grader="iou"), rollout(1, "100", grader="numeric"), rollout(2, "")]
    texts = [["[0, 0, 10, 8]", "[0, 0, 10, 4]"], ["100", "110"], ["1", "2"]]
    scored = Scorer(["accuracy"]).score(groups, texts, "original", 8)
    assert [group.right for group in scored] == [[True, False], [True, False], [None, None]]
    lenient = Scorer(["accuracy"], flags=RewardFlags(right_threshold=0.3)).score(groups, texts, "original", 8)
    assert [group.right for group in lenient[:2]] == [[True, True]] * 2


def test_a_fault_that_passes_costs_no_reward(caplog):
    calls = []

    def flaky(level, **_):
        calls.append(level)
        if len(calls) == 1:
            raise ConnectionError("try again")
        return level

    groups = score({"flaky": flaky}, [rollout(3, "1", level=1), rollout(7, "1", level=2), rollout(3, "1", level=1)])
    assert [group.totals for group in groups] == [[1, 1], [2, 2], [1, 1]]
    assert "ConnectionError: try again" in caplog.text and "those results are used" in caplog.text


def test_every_gold_must_be_read_by_some_grader():
    examples = [rollout(at, "a cat" if at == 3001 else "[0, 0, 5, 5]").example for at in range(5000)]
    with pytest.raises(DataError, match="(?s)1 of 5,000 rows.*Row 3001: the reward `iou` can read no gold in 'a cat'"):
        Scorer(["iou", "format"]).check_golds(examples)
    Scorer(["iou", "text"]).check_golds(examples)


def test_rewards_that_are_all_none_warn_and_then_stop_the_run(caplog):
    scorer = Scorer(["math"])
    nothing, something = (scorer.score([rollout(0, gold)] * 8, [["1", "2"]] * 8, "original", 8) for gold in ("", "1"))
    scorer.check_rewarded(nothing)
    with pytest.raises(RewardError, match="for the last 16 prompts"):
        scorer.check_rewarded(nothing)
    assert "`math` was None for 16 prompts" in caplog.text
    for batch in [something, *[nothing] * 31]:  # a run that has had rewards may cross a stretch of bad rows
        scorer.check_rewarded(batch)
    with pytest.raises(RewardError, match="last 256"):
        scorer.check_rewarded(nothing)


def test_golds_that_do_not_fit_their_images_are_refused_until_a_flag_explains_them():
    examples = [rollout(0, "[75, 167, 275, 433]", sizes=[(80, 60)] * 2, problem="Its bounding box?").example]
    with pytest.raises(DataError, match="Row 0.*outside its 80 x 60 image.*--gold_box_convention"):
        Scorer(["accuracy"]).check_golds(examples)
    Scorer(["accuracy"], flags=RewardFlags(gold_box_convention="thousandths")).check_golds(examples)
    golds = ['{"bbox": [0, 0, 81, 60]}', '{"bbox": [0.1, 0.1, 0.5, 0.5]}', "12,5", "12.5"]
    faults = Scorer(["accuracy"]).golds.review([rollout(0, gold, sizes=[(80, 60)] * 2).example for gold in golds]).bad
    assert set(faults) == {1, 2} and "first pixel" in faults[1] and "decimal" in faults[2]


def test_our_flags_leave_the_defaults_of_a_users_function_alone():
    def mine(completions, iou_threshold=0.75, **_):
        return [iou_threshold] * len(completions)

    assert score({"mine": mine}, [rollout(0, "1")])[0].totals == [0.75] * 2


def test_reward_flags_can_be_checked_before_a_reward_model_is_loaded():
    check_reward_flags([math_reward, "someone/model"], RewardFlags(accuracy_reward="model"))
    with pytest.raises(ConfigError, match="not one of the rewards"):
        check_reward_flags([math_reward], RewardFlags(accuracy_reward="model"))
    with pytest.raises(ConfigError, match="no default server"):
        check_reward_flags([resolve_reward("judge"), "someone/model"], RewardFlags())


def test_our_graders_see_equal_completions_of_a_group_once_and_a_users_function_sees_each(monkeypatch):
    located, texts = [], ["<answer>1</answer>", "<answer>2</answer>"] * 32
    monkeypatch.setattr(
        grading, "locate_answer", lambda text, *rest: located.append(text) or locate_answer(text, *rest)
    )
    completions = [Completion.of([7] * (8 if at == 2 else 1), None, False) for at in range(64)]
    groups = [replace(rollout(0, gold), completions=completions, columns={}) for gold in "12"]
    scorer = Scorer(["accuracy", "overlong", lambda completions, **_: list(range(len(completions)))])
    first, second = scorer.score(groups, [texts] * 2, "original", 8)
    assert (first.accuracy, second.accuracy, len(located)) == ([1, 0] * 32, [0, 1] * 32, 6)
    assert first.rewards["overlong"][:4] == [0, 0, -1, 0] and second.rewards["<lambda>"] == list(range(64, 128))


def test_a_run_may_have_no_rewards(caplog):
    scorer, group = Scorer([]), rollout(0, None)
    scorer.check_golds([group.example], None)
    scored = scorer.score([group] * 20, [["1", "2"]] * 20, None, 8)
    for _ in range(3):
        scorer.check_rewarded(scored)
    assert (scored[0].totals, scored[0].accuracy, scored[0].failed) == ([None] * 2, [None] * 2, [False] * 2)
    assert not caplog.text
