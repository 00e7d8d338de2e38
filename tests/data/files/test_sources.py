import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, DatasetDict

from tests.data.samples import brief, jsonl, picture, questions, read
from vlm_grpo.data import DataArguments, Examples, load_eval_sets, load_rows
from vlm_grpo.errors import ConfigError, DataError


def golds(source, **options):
    return list(load_rows(source, **options)["solution"])


def shard(path, *answers):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(questions(*answers)), path)


def test_a_folder_of_shards_is_read_by_split_and_in_order(tmp_path):
    for name, answers in {"train-00001": "c", "train-00000": "ab", "test-00000": "t", "hard_set": "h"}.items():
        shard(tmp_path / "data" / f"{name}.parquet", *answers)
    assert golds(f"{tmp_path}@train") == golds(f"{tmp_path}/data/train-*.parquet") == ["a", "b", "c"]
    assert golds(f"{tmp_path}@test") == golds(tmp_path, split="test") == ["t"]
    assert golds(f"{tmp_path}@hard_set") == ["h"]
    with pytest.raises(DataError, match="no dev split. Splits found: test, train"):
        golds(f"{tmp_path}@dev")


def test_an_image_folder_is_read_by_split(tmp_path):
    for split, size in (("train", (3, 4)), ("val", (5, 6))):
        picture(tmp_path / split / "0.png", size)
        (tmp_path / split / "metadata.csv").write_text("file_name,question,answer\n0.png,Q,01\n")
    assert brief(tmp_path) == [("Q", "01", [(3, 4)])]
    assert brief(f"{tmp_path}@val") == [("Q", "01", [(5, 6)])]


def test_a_saved_data_set_gives_class_names_as_golds(tmp_path):
    rows = Dataset.from_dict({"question": ["Q", "R"], "label": [1, 0]}).cast_column(
        "label", ClassLabel(names=["no", "yes"])
    )
    rows.save_to_disk(tmp_path / "one")
    DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "two")
    assert golds(tmp_path / "one") == golds(tmp_path / "two") == ["yes", "no"]
    assert golds(f"{tmp_path}/two@test") == ["no"]


def test_a_float32_gold_keeps_its_digits(tmp_path):
    pq.write_table(pa.table({"question": ["Q"], "answer": pa.array([0.1], pa.float32())}), tmp_path / "a.parquet")
    assert golds(tmp_path / "a.parquet") == ["0.1"]


def test_a_hub_name_takes_a_configuration_and_a_split(tmp_path, monkeypatch):
    card = "---\nconfigs:\n- config_name: easy\n  data_dir: easy\n- config_name: hard\n  data_dir: hard\n---\n"
    (tmp_path / "README.md").write_text(card)
    for name in ("easy/train", "easy/test", "hard/train", "hard/test"):
        shard(tmp_path / f"{name}.parquet", name, "last")
    load = datasets.load_dataset  # the real loader, on a local copy of the repository
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, *a, **k: load(name.replace("org/set", str(tmp_path)), *a, **k)
    )
    assert golds("org/set", config="hard") == golds(f"{tmp_path}:hard") == ["hard/train", "last"]
    assert golds("org/set:easy@test[:1]") == ["easy/test"]
    sets = load_eval_sets(DataArguments(["org/set"], "hard", eval_dataset_name=["org/set"]))
    assert sets["set"][0]["solution"] == "hard/test"
    with pytest.raises(DataError, match="org/set is not a local path.*Config name is missing"):
        golds("org/set")


def test_a_missing_file_is_not_taken_for_a_hub_name():
    with pytest.raises(DataError, match="data/nothing.json does not exist"):
        golds("data/nothing.json")


def test_mixed_sets_keep_every_extra_column_and_its_types(tmp_path):
    first = jsonl(tmp_path / "a.jsonl", [{"problem": "Q", "solution": "1", "id": 7, "cluster_id": 3, "info": {}}])
    second = jsonl(tmp_path / "b.jsonl", [{"problem": "R", "solution": "2", "id": "007", "choices": ["x", "y"]}])
    examples = Examples(load_rows([first, second]))
    assert examples.column("id") == [7, "007"]
    assert examples.column("cluster_id") == [3, None]
    assert [(row.columns["choices"], row.columns["info"]) for row in examples] == [(None, {}), (["x", "y"], None)]


def test_an_extra_column_may_change_type_after_many_rows(tmp_path):
    rows = [{"problem": "Q", "solution": "1", "id": 1, "w": 1}] * 5000 + [
        {"problem": "Q", "solution": "1", "id": "x", "w": 0.5}
    ]
    examples = Examples(load_rows(jsonl(tmp_path / "a.jsonl", rows)))
    assert [(examples[at].columns["id"], examples[at].columns["w"]) for at in (0, -1)] == [(1, 1), ("x", 0.5)]


def test_an_integer_beyond_64_bits_keeps_its_digits(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"problem": "Q", "solution": "1", "n": n} for n in (10**30, 7)])
    assert [row.columns["n"] for row in read(path)] == [str(10**30), 7]


def test_validation_sets_are_named_and_may_have_another_layout(tmp_path):
    train = jsonl(tmp_path / "train.jsonl", [{"ask": "Q", "key": "1"}])
    held_out = jsonl(tmp_path / "held.jsonl", questions("2"))
    args = DataArguments(
        [train], eval_dataset_name=[held_out, f"b={train}"], problem_column="ask", solution_column="key"
    )
    assert {name: rows[0]["solution"] for name, rows in load_eval_sets(args).items()} == {"held": "2", "b": "1"}
    with pytest.raises(ConfigError, match="Two validation sets are called held"):
        load_eval_sets(DataArguments(eval_dataset_name=[held_out, held_out]))


def test_a_path_with_odd_characters_is_taken_whole(tmp_path):
    assert read(jsonl(tmp_path / "v@2:[a]" / "题目@1.jsonl", questions("1")))[0].solution == "1"


def sheets(folder, *names):
    for name in names:
        if name.endswith(".xlsx"):
            book = openpyxl.Workbook()
            for row in (["question", "answer"], ["Q", name]):
                book.active.append(row)
            book.save(folder / name)
        elif name.endswith(".jsonl"):
            jsonl(folder / name, questions(name))
        else:
            (folder / name).write_text(f"question,answer\nQ,{name}\n")
    return folder


@pytest.mark.parametrize(
    "names",
    [("a.csv", "b.xlsx"), ("a.csv", "b.jsonl"), ("metadata.csv", "more.csv"), ("train.jsonl", "train_more.xlsx")],
)
def test_every_file_of_the_split_is_read(tmp_path, names):
    assert golds(sheets(tmp_path, *names)) == list(names)


@pytest.mark.parametrize("names", [("a.csv", "a.xlsx"), ("train.csv", "all.csv"), ("a.csv", "b.ods")])
def test_a_file_that_may_be_a_copy_or_cannot_be_read_is_not_passed_over(tmp_path, names):
    with pytest.raises(DataError, match=names[1]):
        golds(sheets(tmp_path, *names))


def test_a_file_with_no_questions_beside_the_data_is_left_alone(tmp_path):
    (tmp_path / "settings.json").write_text('{"version": 2}')
    assert golds(sheets(tmp_path, "train.csv", "test.csv")) == ["train.csv"]
