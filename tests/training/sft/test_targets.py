"""A target has the form that its prompt asks for."""

import pytest

from vlm_grpo.data import PromptStyle, read_example, worked_answer
from vlm_grpo.errors import DataError
from vlm_grpo.training.sft.batches import as_asked, ending_as_asked

TAGS, BOX, WHOLE = "{question} Use <answer> tags.", "{question} Use \\boxed{}.", "<think>Add.</think><answer>3</answer>"


def target(template, worked, gold="3"):
    example = read_example({"problem": "1 + 2?", "solution": gold, "cot": worked}, 0, PromptStyle(None, template))
    return as_asked(example, worked_answer(example))


@pytest.mark.parametrize(
    ("template", "worked", "wanted"),
    [
        *[(None, worked, WHOLE) for worked in (WHOLE, "Add.", "Add.\n<answer>3</answer>", "<think>Add.</think>\n3")],
        (None, "<|channel>thought\nAdd.<channel|>3", WHOLE),
        (TAGS, None, "<answer>3</answer>"),
        (TAGS, "Add. ", "Add.<answer>3</answer>"),
        (TAGS, WHOLE, WHOLE),
        (BOX, None, "\\boxed{3}"),
        (BOX, "Add.", "Add.\n\\boxed{3}"),
        (BOX, "So \\boxed{3}.", "So \\boxed{3}."),
        ("", None, "3"),
        ("", "Add.", "Add."),
    ],
)
def test_the_tags_that_the_prompt_asks_for_are_added(template, worked, wanted):
    assert target(template, worked) == wanted


@pytest.mark.parametrize(("worked", "gold"), [(None, "3"), ("<answer>3</answer>", "3"), ("Add.", None)])
def test_what_the_row_lacks_is_not_made_up(worked, gold):
    with pytest.raises(DataError, match="Row 0: the prompt asks for tags around .* has none to teach"):
        target(None, worked, gold)


def test_an_episodes_last_turn_follows_the_same_rule():
    def last_turn(**last):
        turns = [{"role": "user", "content": "1 + 2?"}, {"role": "assistant", "tool_calls": [{"name": "add"}]}]
        turns += [{"role": "tool", "content": "3"}, {"role": "assistant", **last}]
        return ending_as_asked(read_example({"messages": turns}, 0)).episode[-1]["content"]

    assert last_turn(content="Add. <answer>3</answer>") == WHOLE
    assert last_turn(content="3", reasoning_content="Add.") == "<answer>3</answer>"
    with pytest.raises(DataError, match="has none to teach"):
        last_turn(content="3")
