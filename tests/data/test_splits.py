import shutil

import datasets
import pytest
from PIL import Image, ImageFile

from tests.data.clips import clip
from tests.data.samples import jsonl, picture, questions
from vlm_grpo.data import load_rows, write_parquet
from vlm_grpo.data.splits import held_out_rows, leaked_rows
from vlm_grpo.errors import ConfigError, DataError


def charts(folder, pictures=8, per_picture=5, kind="png"):
    """Every row has its own copy of its picture. Row i shows picture i % pictures."""
    folder.mkdir(exist_ok=True)
    rows = []
    for index in range(pictures * per_picture):
        path = folder / f"{index}.{kind}"
        if index < pictures:
            image = Image.new("RGB", (200, 200), "white")
            image.paste(Image.effect_noise((150, 150), 90), (25, 25))
            image.save(path)
        else:
            shutil.copy(folder / f"{index % pictures}.{kind}", path)
        rows.append({"image": str(path), "problem": f"Question {index // pictures}", "solution": "1"})
    return rows


def as_for_trl(rows):
    turns = [[{"role": "user", "content": row["problem"]}] for row in rows]
    columns = {"prompt": turns, "image": [row["image"] for row in rows]}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


@pytest.mark.parametrize("kind", ["png", "bmp"])
def test_a_picture_stays_on_one_side_however_the_rows_are_stored(tmp_path, monkeypatch, kind):
    rows = charts(tmp_path, kind=kind)
    loaded = load_rows(jsonl(tmp_path / "rows.jsonl", rows))
    write_parquet(loaded, tmp_path / "embedded.parquet")
    opened = [row | {"image": Image.open(row["image"])} for row in rows]
    forms = [loaded, load_rows(tmp_path / "embedded.parquet"), as_for_trl(rows), opened]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("A picture was decoded."))
    held_out = held_out_rows(rows, 0.25, seed=1)
    assert len(held_out) == 10 and len({index % 8 for index in held_out}) == 2
    assert held_out != held_out_rows(rows, 0.25, seed=2)
    for form in forms:
        assert held_out_rows(form, 10, seed=1) == held_out
        assert leaked_rows(form, {"held": [rows[9], rows[0] | {"problem": "Another question"}]}) == [9]


def test_rows_that_are_linked_through_any_of_their_pictures_or_a_clip_stay_together(tmp_path):
    paths = [str(picture(tmp_path / f"{at}.png", colour=(at, 0, 0))) for at in range(4)]
    chain = [{"images": paths[at : at + 2], "problem": "Q", "solution": "1"} for at in range(3)]
    clip(tmp_path / "a.mp4")
    shutil.copy(tmp_path / "a.mp4", tmp_path / "b.mp4")
    filmed = [{"video": str(tmp_path / f"{name}.mp4"), "problem": name, "solution": "1"} for name in "ab"]
    rows = load_rows(jsonl(tmp_path / "rows.jsonl", chain + filmed))
    assert {tuple(held_out_rows(rows, 2, seed)) for seed in range(8)} == {(0, 1, 2), (3, 4)}


def test_a_picture_that_most_rows_share_is_trained_on_and_one_that_all_share_is_refused(tmp_path):
    common, rare = charts(tmp_path / "a", 1, 20), charts(tmp_path / "b", 3, 1)
    assert all(held_out_rows(common + rare, 4, seed) == [20, 21, 22] for seed in range(5))
    with pytest.raises(ConfigError, match=r"1 group.* --validation_size \(0 for none\)"):
        held_out_rows(common, 4, 0)


def test_text_rows_are_told_apart_by_question_and_options(tmp_path):
    rows = [*questions("a", "b", "c"), {"problem": "Which?", "choices": ["x", "y"], "solution": "A"}]
    others = [{"problem": " QUESTION  b", "solution": "b", "id": 7}, rows[3] | {"choices": ["u", "v"]}]
    own_prompts = [{"prompt": [{"role": "user", "content": f"Question {it}"}], "solution": it} for it in "cz"]
    sets = {"others": others, "own": load_rows(jsonl(tmp_path / "own.jsonl", own_prompts))}
    assert leaked_rows(rows, sets) == [1, 2]


def test_rows_that_only_their_other_columns_tell_apart_are_not_copies():
    games = [{"prompt": "Play.", "seed": seed} for seed in range(12)]
    assert len(held_out_rows(games, 3, 0)) == 3
    assert leaked_rows(games[:9], {"games": games[8:]}) == [8]
    drawn = datasets.Dataset.from_list([row | {"figure": at} for at, row in enumerate(questions(*"abc") * 2)])
    drawn = drawn.with_transform(lambda _: 1 / 0)
    assert leaked_rows(drawn.select(range(3)), {"drawn": drawn.select(range(3, 6))}) == []


def test_a_validation_set_that_is_mostly_a_copy_is_refused():
    with pytest.raises(DataError, match="2 of the 3 rows of the validation set test are also training rows"):
        leaked_rows(questions(*"abcdef"), {"test": questions(*"abz")})
