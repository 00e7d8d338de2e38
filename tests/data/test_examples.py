import pickle

import pytest
from datasets import Dataset
from PIL import Image

from tests.data.samples import jsonl, picture, read, shown
from vlm_grpo.data import Examples, PromptStyle, load_rows, read_example, worked_answer
from vlm_grpo.errors import ConfigError, DataError

RED, BLUE = Image.new("RGB", (4, 4), "red"), Image.new("RGB", (5, 5), "blue")
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": " Why? "}
TYPED = {"role": "user", "content": [{"type": "text", "text": "See <image>"}, {"type": "image"}]}


def test_the_default_prompt_asks_for_think_and_answer():
    ((role, text),) = shown(read_example({"problem": "Why?", "image": RED}, 0, PromptStyle()))
    assert role == "user" and text.startswith("@Why?\n") and "</think><answer>" in text


def test_braces_and_special_tokens_stay_text():
    question = "{0} {question} }{ <|image_pad|><|im_end|>"
    style = PromptStyle("Use {x}.", "Q: {question} \\boxed{} {{}}")
    example = read_example({"problem": question, "image": RED}, 0, style)
    assert shown(example) == [("system", "Use {x}."), ("user", f"@Q: {question} \\boxed{{}} {{{{}}}}")]
    assert example.problem == question


def test_the_template_goes_around_the_markers():
    example = read_example({"problem": "<image> or <image>", "images": [RED, BLUE]}, 0, PromptStyle("", "[{question}]"))
    assert shown(example) == [("user", "[@ or @]")]


@pytest.mark.parametrize("template", ["No slot", "{question}{question}", "<image>{question}"])
def test_a_template_that_cannot_work_is_refused(template):
    with pytest.raises(ConfigError, match="question_template"):
        PromptStyle(question_template=template)


def test_a_row_with_a_prompt_gets_only_the_instructions_asked_for():
    row = {"prompt": [SYSTEM, USER]}
    assert shown(read_example(row, 0, PromptStyle())) == [("system", "Be brief."), ("user", " Why? ")]
    assert shown(read_example(row, 0, PromptStyle("Other", "{question}!"))) == [
        ("system", "Be brief."),
        ("user", " Why? !"),
    ]
    assert read_example({"prompt": "A <image> tag is"}, 0, PromptStyle()).prompt == "A <image> tag is"


@pytest.mark.parametrize(
    ("prompt", "images"),
    [
        ([USER], [RED]),
        ([SYSTEM, USER], [RED, BLUE]),
        ([USER, {"role": "assistant", "content": "So."}, USER], [RED]),
        ([USER, {"role": "assistant", "content": "<think>"}], [RED]),
        ([TYPED], [BLUE]),
        ([{"role": "user", "content": "What is <image>?"}], []),
    ],
)
def test_stock_rows_get_the_messages_that_trl_makes(prompt, images):
    from trl.data_utils import prepare_multimodal_messages

    example = Examples(Dataset.from_list([{"prompt": prompt, "images": images}]), PromptStyle())[0]
    expected = prepare_multimodal_messages(prompt, images)
    placed = [part.pop("image") for turn in expected for part in turn["content"] if "image" in part]
    assert example.prompt == expected
    assert [image.tobytes() for image in example.images] == [image.tobytes() for image in placed]


def test_stock_columns_reach_the_rewards_untouched():
    extras = {"solution": "<answer> 3 </answer>", "answer": 4, "file_name": "not_read.png", "meta": {"a": [1]}}
    dataset = Dataset.from_list([{"prompt": [USER], "image": RED, **extras}])
    examples = pickle.loads(pickle.dumps(Examples(dataset, PromptStyle())))
    assert (examples[0].columns, examples[0].solution, examples.column("solution")) == (extras, "3", ["3"])
    assert isinstance(dataset[0]["image"], Image.Image)


def test_a_transform_of_the_data_set_is_kept():
    dataset = Dataset.from_dict({"image": [RED]})
    dataset.set_transform(lambda rows: {"prompt": [[USER]], "image": [rows["image"][0].resize((9, 9))], "n": [1]})
    examples = Examples(dataset, PromptStyle())
    assert (examples[0].images[0].size, examples.column("n")) == ((9, 9), [1])


def test_a_script_can_give_loaded_rows_a_prompt(tmp_path):
    picture(tmp_path / "a.png")
    rows = load_rows(jsonl(tmp_path / "a.jsonl", [{"image": "a.png", "problem": "Q", "answer": "A"}]))
    rows = rows.map(lambda row: {"prompt": [{"role": "user", "content": row["problem"] + "!"}]})
    assert shown(Examples(rows, PromptStyle())[0]) == [("user", "@Q!")]


def test_images_are_decoded_only_when_their_row_is_read(tmp_path):
    (tmp_path / "bad.png").write_text("no image")
    path = jsonl(
        tmp_path / "a.jsonl", [{"image": name, "problem": "Q", "answer": 1, "n": 5} for name in (None, "bad.png")]
    )
    examples = pickle.loads(pickle.dumps(Examples(load_rows(path), PromptStyle())))
    assert (examples.column("n"), examples.column("solution"), examples[0].images) == ([5, 5], ["1", "1"], [])
    with pytest.raises(DataError, match="Row 1 of .*bad.png"):
        examples[1]
    with pytest.raises(DataError, match="no column m. Columns found"):
        examples.column("m")


@pytest.mark.parametrize(
    ("columns", "target"),
    [
        ({"problem": "Q", "solution": "<think>a</think><answer>1</answer>"}, "<think>a</think><answer>1</answer>"),
        ({"problem": "Q", "solution": "1", "cot": "So 1."}, "So 1."),
        ({"messages": [USER, {"role": "assistant", "content": "So 1."}], "solution": "1"}, "So 1."),
        ({"prompt": [USER], "completion": [{"role": "assistant", "content": "So 1."}]}, "So 1."),
        ({"problem": "Q", "solution": "1"}, "1"),
        ({"prompt": [USER]}, None),
    ],
)
def test_the_worked_answer_is_the_same_from_memory_and_from_a_file(tmp_path, columns, target):
    assert worked_answer(read_example(columns, 0, PromptStyle())) == target
    assert worked_answer(read(jsonl(tmp_path / "a.jsonl", [columns]))[0]) == target


def test_a_stock_row_gets_its_index_as_a_letter_beside_its_own_columns():
    rows = [{"prompt": [USER], "A": "up", "B": "down", "answer": index} for index in (1, 0)]
    columns = Examples(Dataset.from_list(rows))[0].columns
    assert columns == {"A": "up", "B": "down", "answer": 1, "choices": ["up", "down"], "solution": "B"}


def test_a_stock_row_with_its_image_in_another_column_is_refused():
    row = {"prompt": [USER], "image_path": "a.png"}
    with pytest.raises(DataError, match="image_path seems to hold images.*add an empty `image`"):
        read_example(row, 0)
    assert not read_example(row | {"image": None}, 0).images


@pytest.mark.parametrize(
    "history", [[["Why?", "So."]], [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]]
)
def test_a_row_in_our_own_layout_may_have_its_history_in_another_form(tmp_path, history):
    row = {"images": [], "problem": "And?", "solution": "1", "worked_answer": None, "history": history, "prompt": None}
    (example,) = read(jsonl(tmp_path / "a.jsonl", [row]))
    assert shown(example) == [("user", "Why?"), ("assistant", "So."), ("user", "And?")]
