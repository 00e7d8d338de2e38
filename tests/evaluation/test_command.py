import gc
import json
import re
import shutil
import signal
from collections import defaultdict
from datetime import date
from importlib.util import find_spec
from math import nan
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file

from data_tools.first_color import write_video
from tests import tiny
from tests.evaluation.parrot import parrot
from tests.launching import ROOT, flags, write_rows
from tests.tools.scripted import zoom
from vlm_grpo import cli
from vlm_grpo.families import family_from_pretrained


@pytest.fixture
def command(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = {
        "model_name_or_path": tiny_model(),
        "dataset_name": write_rows(tmp_path, repeats=1),
        "max_completion_length": 6,
    }
    return lambda **changes: cli.main(["eval", *flags(**{k: v for k, v in (usual | changes).items() if v is not None})])


def completions(folder):
    return [json.loads(line) for line in Path(folder, "completions.jsonl").read_text().splitlines()]


def texts(folder):
    return [line["completion"] for line in completions(folder)]


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def test_it_prints_the_interval_and_the_controls_and_saves_every_completion(command, tmp_path, capsys):
    model = parrot("qwen2_vl", tmp_path, ["<answer>0</answer>", "<answer>1</answer>"])
    assert command(model_name_or_path=model, num_generations=4) == 0
    lines, (result,) = completions("eval/1"), summary("eval/1")["sets"].values()
    assert len({(line["row"], line["sample"], line["images_shuffled"]) for line in lines}) == len(lines) == 4 * (4 + 2)
    right = [line["answer"] == line["solution"] for line in lines if not line["images_shuffled"]]
    assert 0 < sum(right) / 16 == result["accuracy"]["mean"] == result["shuffled"]["mean"]
    assert (summary("eval/1")["version"], result["commonest"]["mean"]) == (3, 0.25)
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("95% interval", "commonest answer", "images shuffled", "majority@4"))


def test_the_seed_alone_decides_the_completions_and_only_pictured_rows_change_when_shuffled(command):
    for changes in ({}, {"per_device_eval_batch_size": 1}, {"seed": 1}):
        assert command(temperature=0.2, **changes) == 0
    first = texts("eval/1")
    assert first == texts("eval/2") != texts("eval/3")
    assert all(plain != shuffled for plain, shuffled in zip(first[:4:2], first[4:], strict=True))


def test_any_column_is_stored_as_strict_json(command):
    row = {"problem": "When?", "solution": "1", "day": date(2024, 5, 6), "meta": {"scores": [nan, 0.5], "raw": b"1"}}
    pq.write_table(pa.Table.from_pylist([row]), "odd.parquet")
    assert command(dataset_name="odd.parquet", image_column="none") == 0
    (line,) = completions("eval/1")
    assert (line["day"], line["meta"]) == ("2024-05-06", {"scores": [None, 0.5], "raw": None})


@pytest.fixture
def adapter(command, tiny_model):
    """Saved as `adapter`, and merged by PEFT as `merged`."""
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_alpha=64)
    adapted = get_peft_model(tiny.load(tiny_model()), config)
    adapted.save_pretrained("adapter")
    adapted.merge_and_unload().save_pretrained(shutil.copytree(tiny_model(), "merged"))


@pytest.mark.slow
def test_an_adapters_folder_scores_as_its_merged_model_at_its_own_pixel_limit(command, adapter, tiny_model):
    family_from_pretrained(tiny_model(), max_pixels=784).processor.save_pretrained("adapter")
    for model, limit in [("adapter", None), ("merged", 784), ("merged", None), (tiny_model(), 784)]:
        assert command(model_name_or_path=model, max_pixels=limit, shuffle_images=False) == 0
    assert texts("eval/1") == texts("eval/2") not in (texts("eval/3"), texts("eval/4"))


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_vllm_gives_an_adapter_the_greedy_completions_that_transformers_gives(command, adapter):
    Path("recipe.yaml").write_text("max_prompt_length: null\nvllm_model_impl: vllm")
    usual = {"model_name_or_path": "adapter", "config": "recipe.yaml"}
    assert command(**usual) == command(**usual, use_vllm=True) == 0
    assert texts("eval/1") == texts("eval/2") and summary("eval/2")["flags"]["max_prompt_length"] is None
    assert "'model_impl': 'vllm'" in Path("eval/2/vllm.log").read_text()


def test_a_recipe_gives_its_prompts_rewards_and_sampling_and_flags_win(command):
    sets = ["aime=train.json", "other=train.json"]
    recipe = {"config": ROOT / "launch/math_curriculum.yaml", "use_vllm": False, "shuffle_images": False}
    assert command(**recipe, dataset_name=sets) == command(**recipe, dataset_name=sets, num_generations=2) == 0
    first, second = summary("eval/1"), summary("eval/2")
    assert [(own["n"], own["temperature"]) for own in first["sets"].values()] == [(16, 0.7), (1, 0.7)]
    assert [own["n"] for own in second["sets"].values()] == [2, 2]
    assert first["flags"]["reward_funcs"] == ["boxed_math"] and "\\boxed" in first["flags"]["question_template"]


def test_an_earlier_evaluation_is_replaced_only_when_asked(command, capsys):
    assert command(output_dir="out") == 0
    assert command(output_dir="out") == 1 and "--overwrite_output_dir" in capsys.readouterr().err
    assert command(output_dir="out", overwrite_output_dir=True, shuffle_images=False) == 0
    assert len(completions("out")) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_name_or_path": None}, "No model was given"),
        ({"dataset_name": None}, "No data was given"),
        ({"config": "missing.yaml"}, "Cannot read the recipe"),
        ({"reward_funcs": "some/reward-model"}, "only in training"),
        ({"reward_weights": [1, 2]}, "one for each"),
        ({"reward_funcs": "trance"}, "can read no gold"),
        ({"num_generations": 4, "temperature": 0}, "would be equal"),
        ({"max_prompt_length": 5}, "over max_prompt_length=5"),
        ({"output_dir": "train.json/out"}, "Cannot make"),
        ({"vllm_tensor_parallel_size": 2}, "no effect without vLLM"),
        ({"top_p": 0.5}, "no effect on greedy decoding"),
        ({"like_run": "."}, "has no record of a run"),
        ({"by": "topic"}, "No row has a value in the column topic"),
        ({"dataset_name": "no\x1b[2Jfile.json"}, "no\\x1b[2Jfile.json"),
    ],
)
def test_a_mistake_gets_one_message(command, capsys, changes, message):
    assert command(**changes) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_escape_sequences_are_spelt_out(command, capsys):
    assert command(shuffle_images=False, output_dir="out\x1b[2J") == 0
    assert "out\\x1b[2J/summary.json" in capsys.readouterr().err


def test_ctrl_c_ends_a_command_with_130_and_no_traceback(command, tmp_path, capsys, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    (tmp_path / "press.py").write_text("import signal\ndef keys(**_): signal.raise_signal(signal.SIGINT)")
    assert command(reward_funcs="press.py:keys") == 130
    assert capsys.readouterr().err.endswith("vlm-grpo eval: interrupted\n")


@pytest.mark.parametrize("kind", ["qwen2_vl", "smolvlm"])
@pytest.mark.slow
def test_full_size_images_are_not_kept_in_either_pass(command, tiny_model, tmp_path, monkeypatch, kind):
    size, held = (1201, 901), []
    for row in range(6):
        Image.new("RGB", size, (row,) * 3).save(f"{row}.jpg")
    rows = [{"image": f"{row}.jpg", "problem": "?", "solution": "1"} for row in range(6)]
    Path("large.json").write_text(json.dumps(rows))

    def count_decoded(*_):
        images = (each for each in gc.get_objects() if issubclass(type(each), Image.Image))
        held.append(sum(image.size == size and image._im is not None for image in images))

    monkeypatch.setattr("vlm_grpo.evaluation.results.Results.add_groups", count_decoded)
    monkeypatch.setattr("vlm_grpo.evaluation.results.Results.add_set", lambda *_: "")
    assert command(model_name_or_path=tiny_model(kind), dataset_name="large.json", max_pixels=4096) == 0
    assert held == [0, 0]


def write_videos():
    """A text row first, so that it is not the first row that has a video."""
    rows = [{"problem": "How many?", "solution": "1"}]
    for row in range(2):
        write_video(f"{row}.mp4", [tiny.noise_image(4 * row + at, (64, 64)) for at in range(4)], 2)
        rows.append({"problem": "<video>What happens?", "videos": [f"{row}.mp4"], "solution": "1"})
    Path("videos.json").write_text(json.dumps(rows))
    return "videos.json"


@pytest.mark.slow
def test_each_control_changes_what_a_real_model_says_of_a_video(command):
    assert command(dataset_name=write_videos(), num_generations=16, temperature=0.2) == 0
    said = defaultdict(list)
    for line in completions("eval/1"):
        said[line["control"], line["row"]].append(line["completion"])
    assert [control for control, row in said if row == 0] == [None]
    assert all(said[None, 1] != said[control, 1] for control in ("images_shuffled", "frames_shuffled"))


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_vllm_plays_the_episodes_that_transformers_plays_on_rows_with_videos(command, tmp_path):
    rows = json.loads(Path(write_videos()).read_text())
    Path("both.json").write_text(json.dumps([*rows, {"problem": "Which?", "image": "0_0.png", "solution": "1"}]))
    usual = {"model_name_or_path": parrot("qwen2_vl", tmp_path, [zoom(0, 0, 500, 500)]), "dataset_name": "both.json"}
    usual |= {"environment": "zoom", "zoom_pixels": 3136, "max_tool_calling_iterations": 2, "shuffle_images": False}
    usual |= {"max_completion_length": 400, "max_prompt_length": 1600}
    assert command(**usual) == command(**usual, use_vllm=True) == 0
    assert completions("eval/1") == completions("eval/2")
    last = completions("eval/2")[-1]
    assert last["control"] == "tool_images_blanked" and [len(turn["calls"]) for turn in last["turns"]] == [1, 1, 0]


def test_a_family_with_no_video_is_refused_before_its_weights_are_read(command, tiny_model, capsys):
    shutil.copytree(tiny_model("llava"), "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    assert command(model_name_or_path="bare", dataset_name=write_videos()) == 1
    assert re.search("Row 1 .*video", capsys.readouterr().err)


def test_a_checkpoint_that_lacks_weights_is_not_scored(command, tiny_model, capsys):
    path = Path(shutil.copytree(tiny_model(), "part"), "model.safetensors")
    save_file({name: weight for name, weight in load_file(path).items() if "mlp" not in name}, path)
    assert command(model_name_or_path="part") == 1
    assert "Give a whole checkpoint" in capsys.readouterr().err


def test_a_launcher_is_refused_since_every_rank_would_write_the_same_files(command, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert command() == 1 and "without a launcher" in capsys.readouterr().err


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
def test_several_images_are_refused_where_vllm_would_read_them_differently(command, tiny_model, capsys):
    assert command(model_name_or_path=tiny_model("llava_onevision"), use_vllm=True) != 0
    assert re.search("A row has 2 images.*--use_vllm false", capsys.readouterr().err)
