import pytest
from PIL import Image

from tests import tiny
from vlm_grpo.data import Examples
from vlm_grpo.engines.driver import Driver
from vlm_grpo.engines.hf.engine import TransformersEngine
from vlm_grpo.evaluation import Policy, ValidationSet, evaluate
from vlm_grpo.evaluation.evaluation import describe
from vlm_grpo.families import load_family
from vlm_grpo.records import Completion, Group


class Scripted(TransformersEngine):
    """A policy whose skill is known: `replies(prompt)` gives its completions."""

    def sample(self, prompts, sampling, seeds):
        encode = self.family.tokenizer.encode
        return [Group(p, [Completion.of(encode(text), None, False) for text in self.replies(p)], 0) for p in prompts]


@pytest.fixture(scope="module")
def measure():
    model, processor = tiny.build("qwen2_vl")
    family = load_family(model.config, processor)

    def measure(rows, replies, reward="math", n=1):
        engine = Scripted(model, family)
        engine.replies = replies
        vset = ValidationSet("set", Examples(rows), n, 1.0, 1.0)
        result = evaluate(Policy(model, family, 32, engine=Driver(engine)), vset, [reward])
        return result, describe(vset, result)

    return measure


def shade(value, size=(56, 56)):
    return Image.new("RGB", size, (value,) * 3)


def shades(count):
    return [{"prompt": f"Which shade is {row}?", "images": [shade(row)], "solution": str(row)} for row in range(count)]


def questions(*golds):
    return [{"problem": "How much?", "solution": gold} for gold in golds]


def test_a_policy_that_reads_the_picture_fails_when_it_gets_another(measure):
    result, text = measure(shades(12), lambda prompt: [f"<answer>{prompt.images[0].getpixel((0, 0))[0]}</answer>"])
    assert (result.accuracy.mean, result.shuffled.mean, result.commonest.mean) == (1, 0, 1 / 12)
    assert "The model uses the images." in text and "constant answer" not in text


def test_a_policy_that_reads_the_answer_off_the_question_is_shown_up(measure):
    result, text = measure(shades(12), lambda prompt: [f"<answer>{prompt.example.problem[15:-1]}</answer>"])
    assert (result.accuracy.mean, result.shuffled.mean, result.picture_gain.mean) == (1, 1, 0)
    assert "No clear sign that the model uses the images." in text


@pytest.mark.parametrize("reward", ["math", "boxed_math"])
def test_the_commonest_answer_counts_equal_golds_together_in_the_rewards_own_form(measure, reward):
    rows = questions("2", "2", "2", "0.5", "0.5", "1/2", "\\frac{1}{2}", "7")
    result, text = measure(rows, lambda _: ["\\boxed{7}"], reward)
    assert (result.commonest_answer, result.commonest.mean, result.accuracy.mean) == ("0.5", 0.5, 1 / 8)
    assert result.shuffled is None and "not clearly better than one constant answer" in text


def test_a_reward_with_a_form_of_its_own_still_gets_that_control(measure):
    def hashes(completions, solution, **_):
        return [float(turns[0]["content"] == f"#### {gold}") for turns, gold in zip(completions, solution, strict=True)]

    result, _ = measure(questions("1", "1", "1", "2"), lambda _: ["#### 2"], hashes)
    assert (result.accuracy.mean, result.commonest.mean) == (0.25, 0.75)


def test_equal_answers_vote_together_however_written(measure):
    replies = [f"<answer>{answer}</answer>" for answer in ("1/2", "0.5", "\\frac{2}{4}", "3", "3")]
    right, wrong = (measure(questions(gold), lambda _: replies, n=5)[0].metrics for gold in ("1/2", "3"))
    assert (right["majority@5"], wrong["majority@5"], wrong["pass@5"]) == (1, 0, 1)


def fades(count):
    """Each video grows lighter from its row's shade. Their lengths and sizes differ."""
    videos = ([shade(row + 20 * at, (56, 56 + 28 * (row % 2))) for at in range(4 + row % 3)] for row in range(count))
    return [{"problem": "<video>Which shade?", "videos": [own], "solution": str(row)} for row, own in enumerate(videos)]


def shades_seen(prompt):
    return [frame.getpixel((0, 0))[0] for clip in prompt.clips for frame in clip.frames]


@pytest.mark.slow
def test_shuffled_frames_show_up_a_policy_that_needs_no_order_and_leave_other_rows_alone(measure):
    asked = []

    def by_any_frame(prompt):
        asked.append(bool(prompt.clips))
        return [f"<answer>{min(shades_seen(prompt), default=1)}</answer>"]

    def by_order(prompt):
        return by_any_frame(prompt) if shades_seen(prompt) == sorted(shades_seen(prompt)) else ["?"]

    rows = fades(9) + questions("1", "1", "1")
    result, text = measure(rows, by_any_frame)
    assert (result.accuracy.mean, result.frames_shuffled.mean, result.shuffled.mean) == (1, 1, 0.25)
    assert "No clear sign that the model uses the order of the frames." in text and result.blanked is None
    assert (asked.count(True), asked.count(False)) == (3 * 9, 3)
    result, text = measure(rows, by_order)
    assert (result.frames_shuffled.mean, result.order_gain.mean) == (0.25, 0.75)
    assert "The model uses the order of the frames." in text


def pictures_shown(measure, rows):
    """In the shuffled control, by row."""
    shown = {}

    def look(prompt):
        shown[prompt.example.index] = [(each.getpixel((0, 0))[0], each.size) for each in prompt.example.images]
        return ["1"]

    return measure([{"prompt": "?", "images": own, "solution": "1"} for own in rows], look)[0], shown


def test_every_pictured_row_gets_anothers_images_in_its_own_number_and_sizes(measure):
    counts = [1, 2, 0, 1, 2, 3, 1]
    _, shown = pictures_shown(measure, [[shade(row, (30 + row, 40))] * count for row, count in enumerate(counts)])
    for row, count in enumerate(counts):
        assert [size for _, size in shown[row]] == [(30 + row, 40)] * count
        assert all(donor != row and counts[donor] in ([count] if count < 3 else [1, 2]) for donor, _ in shown[row])


def test_a_row_never_gets_its_own_picture_back(measure):
    shades = [[0]] * 5 + [[1]] * 5 + [[0, 2], [2, 1], [3, 4]]
    _, shown = pictures_shown(measure, [list(map(shade, own)) for own in shades])
    assert all({value for value, _ in shown[row]}.isdisjoint(own) for row, own in enumerate(shades))
    assert pictures_shown(measure, [[shade(0)]] * 3)[0].shuffled is None


def test_an_answer_in_prose_is_wrong_and_counts_as_known(measure):
    replies = ["The answer is 3.", "<answer>3</answer>", "It may be 3 or 4, I think.", "<answer>4</answer> It is 3."]
    result, text = measure(questions("3"), lambda _: replies, n=4)
    assert (result.accuracy.mean, result.prose_accuracy.mean, result.metrics["no_answer"]) == (0.25, 0.5, 0.5)
    assert "accuracy with prose  0.500" in text and "no answer found      50%" in text
