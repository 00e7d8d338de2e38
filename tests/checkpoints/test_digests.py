import shutil
from pathlib import Path

from PIL import Image

from tests import tiny
from tests.launching import write_rows
from tests.training.fixtures import stock_rows
from vlm_grpo.checkpoints.digests import row_digests
from vlm_grpo.data import load_rows, write_parquet
from vlm_grpo.distributed.ranks import Ranks


def digests(rows):
    return row_digests(rows, Ranks())


def differing(first, second):
    return [row for row, pair in enumerate(zip(first, second, strict=True)) if pair[0] != pair[1]]


def test_a_rows_digest_follows_its_text_and_pixels_and_not_where_they_are_stored(tmp_path):
    (tmp_path / "first").mkdir()
    rows = load_rows(write_rows(tmp_path / "first", repeats=20))
    first = digests(rows)
    assert len(set(first)) == 80 and digests(rows.select([70, 2])) == [first[70], first[2]]
    write_parquet(rows, tmp_path / "embedded.parquet")
    assert digests(load_rows(tmp_path / "embedded.parquet")) == first
    moved = Path(shutil.move(tmp_path / "first", tmp_path / "moved"))
    data = (moved / "train.json").rename(moved / "renamed.json")
    assert digests(load_rows(data)) == first

    with Image.open(moved / "2_1.png") as image:
        image.putpixel((40, 30), (0, 0, 0))
        image.save(moved / "2_1.png")
    data.write_text(data.read_text().replace('"solution": "5"', '"solution": "six"'))
    assert differing(digests(load_rows(data)), first) == [2, 5]


def test_rows_in_memory_are_read_and_a_stream_is_not():
    def rows(seed):
        return [{"prompt": "?", "image": tiny.noise_image(each), "tool": object()} for each in (0, seed)]

    assert differing(digests(rows(1)), digests(rows(2))) == [1]
    assert digests(stock_rows().with_transform(lambda _: 1 / 0)) == digests(stock_rows())
    assert digests(stock_rows().to_iterable_dataset()) is None
