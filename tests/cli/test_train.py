import json
import re
import subprocess
import sys
from dataclasses import fields

import pytest

from tests import tiny
from tests.launching import flags, logged, write_held_out, write_rows
from vlm_grpo.cli import main, sft, train
from vlm_grpo.runlog import read_events
from vlm_grpo.training.build import FLAG_GROUPS
from vlm_grpo.training.sft.build import FLAG_GROUPS as SFT_FLAG_GROUPS


@pytest.fixture
def command(tiny_model, tmp_path):
    data = write_rows(tmp_path)
    settings = {"max_steps": 2, "max_completion_length": 4, "output_dir": tmp_path / "out"}
    return ["train", *flags(model_name_or_path=tiny_model(), dataset_name=data, **settings)]


@pytest.mark.slow
def test_a_recipe_gives_flags_and_the_command_line_wins(command, tmp_path, capsys):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("learning_rate: 1e-3\nreward_funcs: count\nmax_steps: 50\neval_sampling: {held: {n: 2}}\n")
    assert (
        main([*command, f"--config={recipe}", "--eval_dataset_name", f"held={write_held_out(tmp_path / 'train.json')}"])
        == 0
    )
    out = tmp_path / "out"
    assert logged(out / "checkpoint-2", "learning_rate")[0] == 1e-3
    assert len(logged(out / "checkpoint-2", "rewards/count/mean")) == 2
    assert [event.step for event in read_events(out) if "eval_held/pass@2" in event.data] == [0, 2]
    assert type(tiny.load(out)).__name__ == "Qwen2VLForConditionalGeneration"
    assert str(out / "report.html") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--max_prompt_length", "100"], "Row 0 of"),
        (["--per_device_train_batch_size", "6"], "Use --per_device_train_batch_size 8"),
        (["--learning_rat", "1"], "no flag --learning_rat. Did you mean learning_rate"),
        (["--max_steps", "many"], "invalid int value"),
        (["--reward_funcs", "maths"], "no reward named 'maths'"),
        (["--model_name_or_path", "/no/such/model"], "Cannot load the model"),
        (["--accuracy_reward", "iou"], "not one of the rewards"),
        (["--config", "absent.yaml"], "Cannot read the recipe"),
        (["--eval_strategy", "steps"], "--eval_dataset_name"),
        (["--use_vllm", "true", "--vllm_device", "3"], "GPU"),
        (["--use_liger_kernel"], "not supported"),
    ],
)
def test_a_mistake_is_one_message_before_the_model_is_loaded(command, capsys, extra, message):
    assert main([*command, *extra]) == 1
    error = capsys.readouterr().err.split("Writing model shards")[-1]
    assert message in error and "Traceback" not in error and "Loading weights" not in error


@pytest.mark.slow
def test_a_missing_image_or_a_long_prompt_stops_the_run_unless_rows_may_be_skipped(command, tmp_path, capsys):
    rows = json.loads((tmp_path / "train.json").read_text())
    rows[1]["problem"] *= 40
    (tmp_path / "train.json").write_text(json.dumps(rows))
    (tmp_path / "4_0.png").unlink()
    assert main(command) == 1 and "4_0.png" in capsys.readouterr().err
    assert main([*command, "--skip_bad_rows", "--max_prompt_length", "300"]) == 0
    listed = capsys.readouterr().err
    assert "4_0.png" in listed and "over max_prompt_length=300" in listed


@pytest.mark.parametrize(("module", "groups"), [(train, FLAG_GROUPS), (sft, SFT_FLAG_GROUPS)])
def test_the_help_has_no_refused_flag_and_help_all_has_every_flag(capsys, module, groups):
    declared = {flag.name: flag for group in groups for flag in fields(group) if flag.name != "tasks"}
    listed = {}
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit, match="0"):
            module.main([flag])
        listed[flag] = dict(re.findall(r"^  --(\w+)(.*?)(?=^  -|\Z)", capsys.readouterr().out, re.M | re.S))
    refused = {name for name, text in listed["--help-all"].items() if "Not supported:" in text}
    assert refused & {"packing", "torch_compile"} and not refused & listed["--help"].keys()
    assert listed["--help-all"].keys() >= declared.keys() > listed["--help"].keys() - {"config"} != set()
    if module is train:  # TRL's own help for these is wrong here
        assert "Threads" in listed["--help-all"]["dataloader_num_workers"]
        assert "max_prompt_length" in listed["--help-all"]["vllm_max_model_length"]


def test_the_package_the_help_and_the_rewards_import_no_torch():
    script = """
import contextlib, sys, vlm_grpo.cli, vlm_grpo.rewards
for argv in (["--help"], ["train", "--help"], ["sft", "--use_peft", "-h"], ["compare", "a", "b"], ["export", "-h"]):
    with contextlib.suppress(SystemExit):
        vlm_grpo.cli.main(argv)
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "--use_vllm" in printed and "--max_length" in printed
