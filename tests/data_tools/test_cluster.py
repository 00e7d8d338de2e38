import json

import pytest
from PIL import Image

from data_tools import cluster
from tests.evaluation.parrot import parrot
from tests.launching import flags
from vlm_grpo.data import Examples, load_rows
from vlm_grpo.errors import ConfigError, DataError


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(model, rows, **changes):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        usual = {"dataset_name": "rows.json", "output": "out.parquet", "clusters": 2, "max_completion_length": 2}
        cluster.main(flags(model_name_or_path=model, **usual | changes))
        return Examples(load_rows("out.parquet"))

    return run


def alternates(labels):
    return labels in ([0, 1] * (len(labels) // 2), [1, 0] * (len(labels) // 2))


@pytest.mark.parametrize("kind", ["qwen2_vl", "smolvlm"])
def test_rows_with_the_same_words_are_clustered_by_their_pictures(run, tiny_model, kind):
    for row in range(8):
        Image.new("RGB", (56, 56), (200 + row, 0, 0) if row % 2 else (0, 0, 200 + row)).save(f"{row}.png")
    rows = [{"image": f"{row}.png", "problem": "Which?", "solution": "1", "note": f"n{row}"} for row in range(8)]
    examples = run(tiny_model(kind), rows)
    assert alternates(examples.column("cluster_id"))
    assert examples.column("note") == [row["note"] for row in rows] and len(examples[0].images) == 1


def test_text_rows_are_clustered_by_their_words(run, tiny_model, capsys):
    problems = [f"{row} + 11 + 22 + 33 + 44 =" if row % 2 else f"Name the angle of shape {row}." for row in range(8)]
    examples = run(tiny_model("text"), [{"problem": problem, "solution": "1"} for problem in problems])
    assert alternates(examples.column("cluster_id"))
    assert "the ranks are random" in capsys.readouterr().out


def test_ranks_follow_the_models_pass_rate(run, tmp_path):
    model = parrot("text", tmp_path, ["<answer>1</answer>", "<answer>1.0</answer>", "\\boxed{1}", "<answer>2</answer>"])
    rows = [{"problem": f"Is it {gold}?", "solution": gold} for gold in "321"]
    examples = run(model, rows, clusters=1, num_generations=64)
    assert examples.column("pass_rate") == pytest.approx([0, 0.25, 0.75], abs=0.15)
    assert [examples.column(name) for name in ("rank_in_cluster", "cluster_size")] == [[2, 1, 0], [3, 3, 3]]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"clusters": 3}, ConfigError, "over the 2 rows"),
        ({"output": "rows.json"}, DataError, "already exists"),
        ({"reward_funcs": "trance"}, DataError, "could grade no row"),
    ],
)
def test_a_mistake_writes_nothing(run, tiny_model, tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        run(tiny_model("text"), [{"problem": problem, "solution": "1"} for problem in "ab"], **changes)
    assert not (tmp_path / "out.parquet").exists()
