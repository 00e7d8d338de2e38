"""`sft` on recorded episodes and on video rows."""

import json

import pytest
import torch

from data_tools import zoom_task
from tests import tiny
from tests.training.scripts import look, save_with_tools
from tests.training.sft.test_sft import build_trainer
from vlm_grpo.cli import main

pytestmark = pytest.mark.slow

CALL = {"type": "function", "function": {"name": "look", "arguments": {"width": 130, "height": 64}}}
TOOL = ["--tools", "tests/training/scripts.py:look"]


def flags(model, folder, rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    values = {"model_name_or_path": model, "dataset_name": folder / "rows.jsonl", "output_dir": folder / "out"}
    values |= {"question_template": "", "max_steps": 1, "pad_to_multiple_of": 64}
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]


def recorded(folder):
    """The row, and the same conversation as the processor takes it."""
    picture, crop = tiny.noise_image(0, (96, 64)), look(130, 64)[0]["image"]
    picture.save(folder / "picture.png")
    crop.save(folder / "crop.png")

    def messages(first, second):
        return [
            {"role": "user", "content": [{"type": "image", **first}, {"type": "text", "text": "What?"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "Hm."}], "tool_calls": [CALL]},
            {"role": "tool", "content": [{"type": "image", **second}, {"type": "text", "text": "ok"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "7"}]},
        ]

    row = {"messages": messages({}, {}), "images": ["picture.png", "crop.png"]}
    return row, messages({"image": picture}, {"image": crop})


def test_the_loss_is_the_models_own_on_the_assistants_turns_of_the_whole_conversation(tmp_path):
    folder, (row, messages) = save_with_tools("qwen3_vl", tmp_path / "model"), recorded(tmp_path)
    trainer = build_trainer([*flags(folder, tmp_path, [row]), *TOOL])
    processor, labels = trainer.processing_class, trainer.data_collator([trainer.train_dataset[0]])["labels"]
    call = '<tool_call>\n{"name": "look", "arguments": {"width": 130, "height": 64}}\n</tool_call>'
    assert processor.decode(labels[labels != -100]) == f"Hm.\n{call}<|im_end|>7<|im_end|>"
    whole = processor.apply_chat_template(messages, tools=[look], tokenize=True, return_dict=True, return_tensors="pt")
    with torch.no_grad():
        wanted = tiny.load(folder)(**whole, labels=labels[:, : whole["input_ids"].size(1)]).loss.item()
    assert trainer.train().training_loss == pytest.approx(wanted, rel=1e-5)


def test_an_episode_over_max_length_is_refused_with_its_tool_tokens_counted(tiny_model, tmp_path, capsys):
    argv = flags(tiny_model(), tmp_path, [recorded(tmp_path)[0]])
    assert main(["sft", *argv, "--max_length", "150"]) == 1
    assert "are over max_length=150" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "smolvlm2"])
def test_video_image_and_text_rows_train_in_one_batch_as_they_score_alone(tiny_model, tmp_path, kind):
    for number in range(5):
        tiny.noise_image(number).save(tmp_path / f"{number}.png")
    rows = [{"problem": "<video>Where?", "videos": [[f"{n}.png" for n in range(4)]]}, {"problem": "Sum?"}]
    rows = [row | {"solution": "left"} for row in (*rows, {"problem": "What?", "images": ["4.png"]})]
    trainer, model = build_trainer(flags(tiny_model(kind), tmp_path, rows)), tiny.load(tiny_model(kind))
    assert len(trainer.data_collator.encode(trainer.train_dataset[0])[0].clips) == 1
    with torch.no_grad():
        alone = [model(**trainer.data_collator([example])).loss.item() for example in trainer.train_dataset]
    assert trainer.train().training_loss == pytest.approx(sum(alone) / 3, rel=1e-5)


def test_demonstrations_in_other_coordinates_than_the_prompts_are_refused(tiny_model, tmp_path, capsys):
    sizes = ["--train_size", "1", "--validation_size", "1", "--demonstrations", "1", "--size", "400", "--grid", "2"]
    zoom_task.main(["--output_dir", str(data := tmp_path / "data"), *sizes])
    row = json.loads((data / "demonstrations.jsonl").read_text())
    command = ["sft", *flags(tiny_model("qwen2_5_vl"), data, [row]), "--environment", "zoom"]
    assert main(command) == 1 and "Pass --box_convention thousandths" in capsys.readouterr().err
    assert main([*command, "--box_convention", "thousandths"]) == 0
