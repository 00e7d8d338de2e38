import pickle
from functools import partial
from itertools import permutations

import pytest
from PIL import Image

from vlm_grpo import rewards
from vlm_grpo.errors import DataError, RewardError
from vlm_grpo.records import Example
from vlm_grpo.rewards.registry import REWARDS


def one(name, answer, gold, **columns):
    return REWARDS[name]([f"<answer>{answer}</answer>"], solution=[gold], **{k: [v] for k, v in columns.items()})[0]


GOLD = "change_color(1, red), change_size(2, small)"


@pytest.mark.parametrize(
    ("answer", "exact", "partial_credit", "penalty"),
    [
        ("change_size(2, 'small'),change_color(1,red)", 1, 1, 1),
        ("change_color(1, red)", 0.5, 0.5, 0.5),
        ("change_color(1, blue), change_size(3, small)", 0, 0.5, -0.25),
        ("change_color(4, blue), change_shape(2, cube)", 0, 0.125, -0.25),
        ("change_color(1, blue), change_color(1, red)", 0.5, 0.5, 0.5),
        (f"{GOLD}, change_color(1, red)", 2 / 3, 2 / 3, 2 / 3),
        (f"{GOLD}, change_shape(1, cube), change_shape(1, sphere)", 0.5, 0.5, 0.5),
        ("Change_color(1, red), change_size(2, Small)", 0, 0.25, -0.125),
        ("nothing changed", 0, 0, 0),
        (f"{GOLD}</answer><answer>change_color(1, red)", 0, 0, 0),
    ],
)
def test_trance_pays_each_tier_its_weight(answer, exact, partial_credit, penalty):
    found = [one(name, answer, GOLD) for name in ("trance", "trance_partial", "trance_penalty")]
    assert found == pytest.approx([exact, partial_credit, penalty])


def test_trance_finds_the_best_matching_in_any_order():
    # The first call is near both golds; giving it the first would leave the second call with none.
    calls, gold = ["change_color(1, blue)", "change_color(3, red)"], ["change_color(1, red)", "change_color(2, blue)"]
    scores = {
        one("trance_partial", ", ".join(a), ", ".join(g)) for a in permutations(calls) for g in permutations(gold)
    }
    assert scores == {0.5}
    assert one("trance", GOLD, "no calls") is None


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        ("104", 100, 1),
        ("87.5 cm", 100, 0.5),
        ("110", 100, 0.75),
        ("121", 100, 0),
        ("-104", -100, 1),
        ("-100", 100, 0),
        ("π", "3.1", 1),
        ("0", 0, 1),
        ("0.1", 0, 0),
        ("99 or 150", 100, 0),
        ("1", "many", None),
    ],
)
def test_numeric_falls_with_the_relative_error(answer, gold, expected):
    assert one("numeric", answer, gold) == pytest.approx(expected)


def test_the_boxed_rewards_take_the_last_box_wherever_it_is():
    texts = [
        r"\boxed{2} no, \boxed{ 3 }",
        r"<think>\boxed{3}",
        r"\boxed{3.0}",
        r"\boxed{3} \boxed{2}",
        "3",
        r"\boxed{3",
    ]
    assert rewards.boxed_reward(texts, [3, "3", r"\boxed{3}", "3", "3", "3"]) == [1, 1, 0, 0, 0, 0]
    assert rewards.boxed_math_reward(texts, [r"\frac{6}{2}"] * 6) == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("gold", [1e-7, 1e22, 2.5, 0, -3])
def test_a_gold_may_be_a_json_number(gold):
    assert [one("math", answer, gold) for answer in (repr(gold), "17")] == [1, 0]


@pytest.mark.parametrize("gold", [None, float("nan"), [], " "])
def test_a_missing_gold_gives_none(gold):
    assert one("math", "1", gold) is None


@pytest.mark.parametrize(
    ("answer", "columns", "expected"),
    [
        ("[100, 50, 300, 150]", {}, 1),
        ("[100, 50, 200, 150]", {}, 0.5),
        ("[400, 200, 500, 300]", {}, 0),
        ("[300, 150, 100, 50]", {}, 0),
        ("[100, 50, 300, 150] or [0, 0, 9, 9]", {}, 0),
        ("[100, 50, 300, 150, 7]", {}, 0),
        ('```json\n[{"bbox_2d": [50, 28, 150, 84], "label": "dog 2"}]\n```', {"box_convention": "resized"}, 1),
        ("<|box_start|>(125,100),(375,300)<|box_end|>", {"box_convention": "thousandths"}, 1),
        ("[100, 50, 300, 150]", {"box_convention": "thousandths"}, 3500 / 24500),  # it is (80, 25, 240, 75) in pixels
    ],
)
def test_iou_is_measured_in_the_original_pixels(answer, columns, expected):
    sizes = {"image": Image.new("RGB", (800, 500)), "resized_size": (400, 280)}
    assert one("iou", answer, [100, 50, 300, 150], **sizes, **columns) == pytest.approx(expected)


def test_iou_says_which_size_it_lacks():
    with pytest.raises(RewardError, match="original_size"):
        one("iou", "[1, 1, 2, 2]", "[1, 1, 2, 2]", box_convention="thousandths")


def test_tags_earn_a_quarter_each_but_not_when_repeated():
    texts = ["<think>a</think><answer>b</answer>", "<think>a</think>b", "<think><think></think>", "b"]
    assert rewards.tags_reward(texts) == [1, 0.5, 0.25, 0]
    assert rewards.tags_reward(["a</think><answer>b</answer>"], prompts=["<think>\n"]) == [1]


def test_four_blocks_come_in_order():
    blocks = [f"<{name}>x</{name}>" for name in ("summary", "caption", "think", "answer")]
    texts = ["\n".join(blocks), "".join(blocks[1:]), "".join(blocks[::-1]), "".join(blocks).replace("x", " ", 1)]
    assert rewards.format_four_block_reward(texts) == [1, 0, 0, 0]


def test_the_overlong_penalty_rises_over_the_last_tokens():
    penalty = partial(rewards.overlong_reward, [""] * 4, completion_ids=[[0] * n for n in (10, 80, 90, 100)])
    assert penalty(max_completion_length=100) == [0, 0, -0.5, -1]
    assert penalty(max_completion_length=100, overlong_buffer=40) == [0, -0.5, -0.75, -1]
    with pytest.raises(RewardError, match="max_completion_length"):
        penalty()


def test_accuracy_picks_a_grader_for_each_row_and_says_which():
    rows = [
        ("2√3", r"\sqrt{12}", "math"),
        ("12 cm", "twelve", "math"),
        ("B", "(b)", "choice"),
        ("seven", "7", "count"),
        ("the cat", "Cat", "text"),
        ("Route 66", "route 66", "text"),
        ("2024-01-02", "2024-01-02", "text"),
        (GOLD, GOLD, "trance"),
        ('{"bbox": [0, 0, 4, 4]}', "(0,0),(4,4)", "iou"),
        ("100", "103", "numeric"),
    ]
    golds, answers, graders = map(list, zip(*rows, strict=True))
    metrics, extras = {}, {}
    found = rewards.accuracy_reward(
        [f"<answer>{answer}</answer>" for answer in answers],
        golds,
        grader=[None] * 9 + ["numeric"],
        log_metric=metrics.__setitem__,
        log_extra=extras.__setitem__,
    )
    assert found == [1] * 10 and extras == {"grader": graders}
    assert (metrics["grading/accuracy/share_text"], metrics["grading/accuracy/share_boxed"]) == (0.3, 0)
    with pytest.raises(DataError, match="'maths'.*math, count"):
        one("accuracy", "1", "1", grader="maths")


@pytest.mark.parametrize("choices", [["red", "blue"], {"B": "blue", "A": "red"}, "['red', 'blue']", '["red","blue"]'])
def test_choices_come_in_several_layouts(choices):
    assert [one("accuracy", answer, "B", choices=choices) for answer in ("blue", "red")] == [1, 0]


def test_completions_may_be_messages():
    completions = [
        [{"role": "assistant", "content": "<think>a</think><answer>3</answer>"}],
        [{"role": "assistant", "content": [{"type": "text", "text": "<think>a</think><answer>3</answer>"}]}],
        [{"role": "assistant", "reasoning_content": "a", "content": "<answer>3</answer>"}],
        [{"role": "assistant", "tool_calls": []}],
    ]
    assert rewards.count_reward(completions, [3] * 4) == rewards.format_reward(completions) == [1, 1, 1, 0]


@pytest.mark.parametrize("name", REWARDS)
def test_each_reward_is_public_and_pickles_under_its_name(name):
    assert f"{name}_reward" in rewards.__all__
    assert pickle.loads(pickle.dumps(getattr(rewards, f"{name}_reward"))).__name__ == name


def test_find_answer_gives_what_was_written():
    texts = [
        r"<think>1</think><answer> \boxed{2√3}. </answer>",
        "B",
        "<answer>1</answer><answer>2</answer>",
        "so we add 3 and",
    ]
    assert [rewards.find_answer(text) for text in texts] == ["2√3", "B", None, None]


def test_equal_answers_share_a_class():
    answers = ["1/2", "√2", "0.5", "", r"\sqrt{2}", "3", r"\frac{2}{4}", "1</answer><answer>2"]
    texts = [f"<answer>{answer}</answer>" for answer in answers]
    assert rewards.answer_classes(texts, Example(0, "Row 0", "", solution="7")) == [0, 1, 0, None, 1, 2, 0, None]
    example = Example(0, "Row 0", "", solution="A", columns={"choices": ["red", "blue"]})
    assert rewards.answer_classes(["blue", "(A)", "B", "green"], example) == [0, 1, 0, None]


def test_unreadable_golds_are_counted():
    golds = ["3", "", r"\frac{1}{", "cat"]
    assert rewards.accuracy_reward(["3"] * 4, golds) == [1, None, 0, 0]  # `text` gets what `math` cannot read
    metrics = {}
    assert rewards.count_reward(["3"] * 4, golds, log_metric=metrics.__setitem__) == [1, None, None, None]
    assert metrics["grading/count/unreadable_golds"] == 3
