import pyarrow.parquet as pq
import pytest

from data_tools import convert
from tests.data.samples import jsonl, picture, questions, read, samples, truncated_jpeg
from vlm_grpo.data import Examples, PromptStyle, load_rows, worked_answer, write_parquet
from vlm_grpo.errors import ConfigError, DataError


def run(source, output, *flags):
    convert.main(["--dataset_name", str(source), "--output_dir", str(output), *map(str, flags)])
    return output


def whole(source):
    rows = read(source, PromptStyle())
    return [(row.prompt, row.columns, worked_answer(row), [image.tobytes() for image in row.images]) for row in rows]


@pytest.mark.parametrize(("source", "expected"), samples(good=True))
def test_a_converted_sample_trains_on_the_same_rows(tmp_path, source, expected):
    converted = whole(run(source, tmp_path / "out"))
    assert converted == whole(source) and len(converted) == len(expected.get("rows") or expected["rewards"])


def test_the_output_needs_no_image_files_and_keeps_mixed_columns(tmp_path):
    image = picture(tmp_path / "a.png")
    rows = [{"image": "a.png", "problem": "Q", "answer": "007", "id": 1}, {"prompt": "P", "answer": "2", "id": "b"}]
    source = jsonl(tmp_path / "a.jsonl", rows)
    before = whole(source)
    run(source, tmp_path / "out")
    image.unlink()
    assert whole(tmp_path / "out") == before


def test_the_split_follows_the_seed_and_keeps_copies_together(tmp_path):
    source = jsonl(tmp_path / "a.jsonl", questions(*map(str, range(20))) * 2)
    sides = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        folder = run(source, tmp_path / name, "--validation_size", 0.25, "--seed", seed)
        train, held_out = (list(load_rows(folder, split=split)["solution"]) for split in ("train", "validation"))
        assert (len(train), len(held_out), set(train) & set(held_out)) == (30, 10, set())
        sides.append(held_out)
    assert sides[0] == sides[1] != sides[2]
    with pytest.raises(ConfigError, match="keep some to train on"):
        run(source, tmp_path / "d", "--validation_size", 40)


def test_only_large_images_shrink_and_their_old_size_is_kept(tmp_path):
    sizes = [(200, 100), (10, 5), (3000, 1)]
    rows = [{"image": str(picture(tmp_path / f"{size[0]}.png", size)), "problem": "Q", "answer": "A"} for size in sizes]
    shrunk = read(run(jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", "--max_pixels", 200))
    assert [row.images[0].size for row in shrunk] == [(20, 10), (10, 5), (200, 1)]
    assert [tuple(row.columns["original_size"]) for row in shrunk] == sizes


def test_nothing_is_overwritten_or_left_half_written(tmp_path):
    truncated_jpeg(tmp_path / "cut.jpg")
    source = jsonl(
        tmp_path / "a.jsonl", [*questions(*"abc") * 9, {"image": "cut.jpg", "problem": "Q", "solution": "A"}]
    )
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for output, message in (
        (tmp_path, "already exists"),
        (source, "already exists"),
        (tmp_path / "out", "Row 27 .*cut.jpg"),
    ):
        with pytest.raises(DataError, match=message):
            run(source, output)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_columns_can_be_added_and_a_newer_layout_is_refused(tmp_path):
    rows = load_rows(jsonl(tmp_path / "a.jsonl", questions(*map(str, range(40)))))
    write_parquet(rows, tmp_path / "a.parquet", columns={"cluster_id": range(40)})
    assert Examples(load_rows(tmp_path / "a.parquet")).column("cluster_id") == list(range(40))
    table = pq.read_table(tmp_path / "a.parquet")
    assert table.schema.metadata[b"vlm_grpo.layout"] == b"1"
    pq.write_table(table.replace_schema_metadata({"vlm_grpo.layout": "3"}), tmp_path / "b.parquet")
    with pytest.raises(DataError, match="layout version 3.*Upgrade"):
        load_rows(tmp_path / "b.parquet")
