import base64
import json

import pytest

from tests.data.samples import brief, encoded, jsonl, picture, read, shown
from vlm_grpo.data import read_example, worked_answer
from vlm_grpo.errors import DataError

ASK = {"role": "user", "content": "<image>Why?"}
URI = "data:image/png;base64," + base64.b64encode(encoded()).decode()


@pytest.fixture
def write(tmp_path):
    picture(tmp_path / "a.png")
    picture(tmp_path / "b.png", (5, 9))
    return lambda *rows: jsonl(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize(
    "row",
    [
        {"image": "a.png", "problem": "Why?", "solution": "<think>SECRET</think>\n<answer> 7 </answer>"},
        {"image_path": "./a.png", "question": "Why?", "ground_truth": 7},
        {"images": ["a.png"], "problem": "<image>\nWhy?", "answer": "7"},
        {"images": ["a.png"], "query": "<image>Why?", "response": "<think>SECRET</think><answer>7</answer>"},
        {"images": ["a.png"], "query": "Why?", "response": "SECRET", "solution": "7"},
        {"images": ["a.png"], "messages": [ASK, {"role": "assistant", "content": "SECRET"}], "solution": "7"},
        {"images": ["a.png"], "prompt": [ASK, {"role": "assistant", "content": "SECRET"}], "answer": "7"},
        {"image": "a.png", "conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": 7}]},
        {"images": [{"path": "a.png"}], "prompt": [ASK], "reward_model": {"style": "rule", "ground_truth": "7"}},
        {"image": "a.png", "prompt": "Why?", "completion": [{"role": "assistant", "content": "7"}]},
        {"image": "a.png", "problem": "Why?", "solution": "SECRET, so $\\boxed{7}$.", "answer": "7"},
        {"image": "a.png", "question": "Why?", "answer": "SECRET\n#### 7"},
        {"Image Path": "a.png", "QUESTION": "Why?", "groundTruth": "7"},
        {"image": URI, "problem": "Why?", "solution": "7"},
        {"image": URI.partition(",")[2], "problem": "Why?", "solution": "7"},
        {"image": "gone.png", "decoded_image": URI, "problem": "Why?", "solution": "7"},
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}, "Why?"]}], "answer": "7"},
        {"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": URI}}, "Why?"]}], "gt": 7},
        {"imgname": "a.png", "query": "Why?", "label": ["7"]},
        {
            "question": "Why?",
            "answer": 7,
            "message": json.dumps([{"role": "user", "content": [{"image": "a.png"}, "Why?"]}]),
        },
        {"image": "a.png", "question": "Why?", "answer": 7, "message": "Checked twice"},
        {"images": ["a.png"], "texts": [{"user": "Why?", "assistant": "7", "source": "x"}]},
        {"conversations": [{"from": "user", "value": "<img>a.png</img>\nWhy?"}, {"from": "assistant", "value": "7"}]},
        {"image": "a.png", "question": "Why", "query": "Why?", "answer": 7},
        {"image": "a.png", "image_1": "a.png", "question": "Why?", "answer": 7, "video": "source.mp4"},
        {"image": "a.png", "question": "Why?", "answer": 7, "solution": "SECRET" + " and so on" * 4 + ", seven."},
    ],
)
def test_each_layout_gives_the_same_row_and_keeps_the_worked_answer_out_of_the_prompt(write, row):
    (example,) = read(write(row))
    assert (example.problem, example.solution, example.images[0].size) == ("Why?", "7", (8, 6))
    assert [(role, text.replace("\n", "")) for role, text in shown(example)] == [("user", "@Why?")]
    assert ("SECRET" in worked_answer(example)) == ("SECRET" in str(row))


def test_earlier_turns_and_the_system_turn_are_kept(write):
    turns = [ASK, {"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}]
    as_turns = {"image": "a.png", "messages": [{"role": "system", "content": "Be brief."}, *turns], "solution": "1"}
    as_columns = {"image": "a.png", "system": "Be brief.", "history": [["Why?", "So."]], "query": "And?", "response": 1}
    for example in read(write(as_turns, as_columns)):
        assert shown(example) == [("system", "Be brief."), ("user", "@Why?"), ("assistant", "So."), ("user", "And?")]


def test_markers_place_the_images(write):
    (example,) = read(write({"images": ["b.png", "a.png"], "problem": "Is <image> like <image>?", "answer": "no"}))
    assert shown(example) == [("user", "Is @ like @?")]
    assert [image.size for image in example.images] == [(5, 9), (8, 6)]


def test_numbered_image_columns_are_taken_in_order(write):
    row = {"image_10": "a.png", "image_2": "b.png", "image_3": None, "question": "Q", "answer": "A"}
    assert brief(write(row)) == [("Q", "A", [(5, 9), (8, 6)])]


def test_an_image_column_that_starts_late_is_read(write):
    rows = [{"problem": "Q", "answer": "A"}] * 1100 + [{"problem": "Q", "answer": "A", "image": "a.png", "late": 1}]
    last = read(write(*rows))[-1]
    assert (len(last.images), last.columns["late"]) == (1, 1)


def test_flags_name_the_columns(write):
    path = write({"was": "b.png", "is": "a.png", "ask": "Q", "key": {"value": 3}, "solution": "other"})
    (example,) = read(path, image_column="was,is", problem_column="Ask", solution_column="key.value")
    assert (example.problem, example.solution, len(example.images)) == ("Q", "3", 2)
    assert example.columns["original_solution"] == "other"


@pytest.mark.parametrize(
    ("row", "flag"),
    [
        ({"problem": "Q", "question": "Other", "answer": "1"}, "--problem_column"),
        ({"problem": "Q", "solution": "2", "answer": "1"}, "--solution_column"),
        ({"problem": "Q", "answer": "1", "image": "a.png", "images": ["b.png"]}, "--image_column"),
        ({"problem": "Q", "answer": "1", "scan": "a.png"}, "--image_column scan"),
        ({"problem": "Q", "answer": "1", "meta": {"scan": "a.png"}}, "--image_column meta.scan"),
        ({"problem": "Q", "answer": "1", "imageId": 12}, "--image_pattern"),
        ({"problem": "Q", "answer": "1", "image": "a.png", "image_1": "b.png"}, "--image_column"),
        ({"problem": "Q", "answer": "1", "solution": "So" + " and so on" * 4 + " \\boxed{2}"}, "--solution_column"),
        ({"ask": "Q", "answer": "1"}, "--problem_column"),
        ({"problem": "Q", "reply": "1"}, "--solution_column"),
    ],
)
def test_an_unclear_file_lists_its_columns_even_when_bad_rows_are_skipped(write, row, flag):
    with pytest.raises(DataError, match=f"{flag}.*Columns found: {', '.join(row)}"):
        read(write(row), skip_bad_rows=True)


def test_a_misspelt_column_flag_is_refused(write):
    with pytest.raises(DataError, match="--solution_column anser.*Columns found: problem, answer"):
        read(write({"problem": "Q", "answer": "1"}), solution_column="anser")


def test_none_stands_for_no_column(write):
    path = write({"problem": "Q", "scan": "a.png"})
    assert brief(path, image_column="none", solution_column="none") == [("Q", None, [])]


def test_prompts_for_trl_need_no_gold_and_stay_plain_text(write):
    (example,) = read(write({"prompt": "The sky is "}))
    assert (example.prompt, example.solution) == ("The sky is ", None)


def test_image_root_comes_before_the_folder_of_the_file(write, tmp_path):
    picture(tmp_path / "root" / "a.png", (3, 3))
    path = write(*({"image": name, "problem": "Q", "answer": "A"} for name in ("a.png", "b.png", "/a.png")))
    assert [row[2] for row in brief(path, image_root=tmp_path / "root")] == [[(3, 3)], [(5, 9)], [(3, 3)]]


def test_images_can_be_named_by_a_pattern_a_nested_field_or_a_second_column(write, tmp_path):
    picture(tmp_path / "coco" / "0012.png", (3, 3))
    path = write({"problem": "Q", "answer": "A", "image_id": 12, "meta": {"scan": "b.png"}})
    assert brief(path, image_pattern="coco/{image_id:04}.png") == [("Q", "A", [(3, 3)])]
    assert brief(path, image_column="meta.scan") == [("Q", "A", [(5, 9)])]
    assert brief(write({"problem": "Q", "answer": "A", "image": "a.png", "image2": "b.png"}))[0][2] == [(8, 6), (5, 9)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"problem": "<video>What happens?", "videos": []}, "has <video>, and the row has no video"),
        ({"image": "a.png", "audios": ["a.wav"]}, "audio in the column audios"),
        ({"scan": "b.png"}, "the column scan seems to hold images"),
        ({"problem": "What is in <image 1>?"}, "has <image 1>, and the row has no image"),
        ({"problem": "What is ![](a.png) of?"}, "and the row has no image"),
        ({"answer": "\frac{1}{2}"}, r"where \\frac was meant. Write each backslash twice"),
        ({"problem": "What is 2 \times 3?"}, r"where \\times was meant"),
        ({"choices": ["\beta", "x"]}, r"where \\beta was meant"),
        ({"problem": "<ref-object>?", "objects": {"ref": [], "bbox": []}}, "more <ref-object> placeholders"),
    ],
)
def test_a_row_that_would_not_mean_what_it_says_is_a_fault(write, row, message):
    good = {"problem": "A\tan\nequal \\frac", "answer": "A", "image": "a.png", "videos": []}
    with pytest.raises(DataError, match=f"(?s)1 of 2 rows.*Row 1 .*{message}"):
        read(write(good, {"problem": "Q", "answer": "A"} | row))


def test_audio_is_refused_in_rows_made_for_trl_too():
    with pytest.raises(DataError, match="only text, images and video"):
        read_example({"prompt": [{"role": "user", "content": "Q"}], "audios": ["a.wav"]}, 0)


@pytest.mark.parametrize(
    ("reply", "objects", "gold"),
    [
        ("<bbox>", {"bbox": [[1, 2, 3, 4]]}, "[1, 2, 3, 4]"),
        ("<bbox><bbox>", {"bbox": [[1, 2, 3, 4], [5, 6]]}, "[[1, 2, 3, 4], [5, 6]]"),
        ("<bbox>", {"bbox": [[0, 0.5, 0.25, 1]], "bbox_type": "norm1"}, "[0.0, 3.0, 2.0, 6.0]"),
    ],
)
def test_grounding_placeholders_are_filled_from_the_objects(write, reply, objects, gold):
    turns = [{"role": "user", "content": "<image>Find <ref-object>."}, {"role": "assistant", "content": reply}]
    path = write({"messages": turns, "images": ["a.png"], "objects": objects | {"ref": ["the cat"]}})
    assert brief(path) == [("Find the cat.", gold, [(8, 6)])]
