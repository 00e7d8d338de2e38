import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from tests import tiny
from tests.launching import launch, logged, write_held_out
from vlm_grpo.cli import main
from vlm_grpo.cli.trainers import parse_flags
from vlm_grpo.data import worked_answer
from vlm_grpo.data.prompts import DEFAULT_TEMPLATE
from vlm_grpo.errors import TrainingError
from vlm_grpo.families import family_from_pretrained, load_family
from vlm_grpo.families.stored import stored_tensors
from vlm_grpo.records import Turn
from vlm_grpo.runlog import read_events
from vlm_grpo.training import build as command
from vlm_grpo.training.sft import build as sft_command
from vlm_grpo.training.sft.batches import Collator

pytestmark = pytest.mark.slow

ANSWERS = ["<answer>1</answer>", "<think>Two.</think><answer>2</answer>", "<answer>3</answer>", "<answer>4</answer>"]


def write_rows(folder, with_images=True):
    """One, two, no and one image."""
    rows = []
    for example, answer in zip(tiny.mixed_examples(with_images), ANSWERS, strict=True):
        names = [f"{example.index}-{number}.png" for number in range(len(example.images))]
        for name, image in zip(names, example.images, strict=True):
            image.save(folder / name)
        row = {"images": names, "problem": example.problem, "solution": str(example.index + 1)}
        rows.append(json.dumps(row | {"worked_answer": answer}))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    return folder / "rows.jsonl"


@pytest.fixture
def flags(tiny_model, tmp_path):
    def build(kind="qwen2_vl", **changes):
        values = {
            "model_name_or_path": tiny_model(kind),
            "dataset_name": write_rows(tmp_path, kind != "text"),
            "output_dir": tmp_path / "out",
            "question_template": "",
            "per_device_train_batch_size": 4,
            "gradient_checkpointing": False,
            "learning_rate": 1e-2,
            "max_steps": 1,
        }
        return [word for name, value in (values | changes).items() for word in (f"--{name}", str(value))]

    return build


def build_trainer(argv):
    return sft_command.build_trainer(*parse_flags("sft", sft_command.FLAG_GROUPS, argv))


def answered(answer, **changes):
    return replace(tiny.example(), columns={"worked_answer": answer}, **changes)


def weights(folder):
    return tiny.load(folder).state_dict()


@pytest.mark.parametrize("kind", ["qwen3_vl", "smolvlm", "text"])
def test_the_loss_is_the_mean_over_answer_and_stop_tokens_of_rows_scored_alone(flags, tiny_model, kind):
    trainer = build_trainer(flags(kind, per_device_train_batch_size=2, gradient_accumulation_steps=2))
    family, model, logps = family_from_pretrained(tiny_model(kind)), tiny.load(tiny_model(kind)), []
    for example in trainer.train_dataset:
        target = family.tokenizer.encode(worked_answer(example) + "<|im_end|>")
        inputs = family.collate([family.encode(example).continued([Turn(target, None)])])
        logits = model(**inputs).logits[0, -len(target) - 1 : -1]
        logps += logits.log_softmax(-1)[range(len(target)), target].tolist()
    assert trainer.train().training_loss == pytest.approx(-sum(logps) / len(logps), rel=1e-5)


def test_prompts_are_those_of_grpo_under_the_same_flags(flags):
    argv = flags(system_prompt="Be brief.", question_template="Q: {question}", max_pixels=3136, num_generations=2)
    grpo = command.build_trainer(*parse_flags("train", command.FLAG_GROUPS, argv))
    sft = build_trainer(argv[:-2])
    for index in range(4):
        prompt, batch = grpo.family.encode(grpo.tasks.rows[index]), sft.data_collator([sft.train_dataset[index]])
        assert batch["input_ids"][batch["labels"] == -100].tolist() == prompt.ids
        assert all(torch.equal(batch[name], tensor) for name, tensor in prompt.vision.items())


def test_a_dummy_image_and_extra_padding_leave_the_loss_alone(tiny_model):
    family, model = family_from_pretrained(tiny_model()), tiny.load(tiny_model())
    plain = Collator(family)([answered("yes")])
    padded = Collator(family, dummy_image=True, pad_to_multiple_of=128)([answered("yes")])
    assert padded["input_ids"].shape == (2, 128) and "pixel_values" in padded
    assert model(**padded).loss.item() == pytest.approx(model(**plain).loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("turn", "opening", "answer", "target"),
    [
        ("Assistant: {}<end_of_utterance>\n", "Assistant:", "Three.", " Three.<end_of_utterance>"),
        ("Assistant:\n{}\n\n", "Assistant:\n", "3", "3<|im_end|>"),
        ("A:{}<|im_end|>", "A:<think>\n", "<think>\nHm.</think>3", "Hm.</think>3<|im_end|>"),
    ],
)
def test_the_target_goes_on_from_the_prompt_as_the_chat_template_would(tiny_model, turn, opening, answer, target):
    processor = AutoProcessor.from_pretrained(tiny_model("smolvlm"))
    said = "{{ m.content[0].text }}"
    processor.chat_template = (
        f"{{% for m in messages %}}{{% if m.role == 'user' %}}User: {said}\n{{% else %}}{turn.format(said)}"
        f"{{% endif %}}{{% endfor %}}{{{{ {opening!r} }}}}"
    )
    family = load_family(tiny.load(tiny_model("smolvlm")).config, processor)
    stop_ids = tuple(family.tokenizer.convert_tokens_to_ids(["<|im_end|>", "<end_of_utterance>"]))
    assert family.tokenizer.decode(Collator(family, stop_ids=stop_ids).encode(answered(answer))[1].ids) == target


def test_an_answer_that_spells_an_image_placeholder_stays_text(tiny_model):
    family = family_from_pretrained(tiny_model())
    target = Collator(family).encode(answered("See <|image_pad|>."))[1].ids
    assert family.tokenizer.decode(target[:-1]) == "See <|image_pad|>."
    assert not set(target) & set(family.banned_ids)


def test_grpo_starts_from_what_the_warm_start_taught(flags, tmp_path):
    data = write_held_out(write_rows(tmp_path))
    assert main(["sft", *flags(max_steps=60, learning_rate=3e-3, eval_dataset_name=data)]) == 0
    losses = [event.data["eval_held_out_loss"] for event in read_events(tmp_path / "out") if event.kind == "validation"]
    assert losses[0] > 5 and losses[-1] < 1
    assert (tmp_path / "out" / "report.html").is_file()

    grpo = {"model_name_or_path": tmp_path / "out", "output_dir": tmp_path / "grpo", "num_generations": 2}
    sampling = {"per_device_train_batch_size": 8, "max_completion_length": 48, "temperature": 0.1}
    assert main(["train", *flags(**grpo, **sampling, reward_funcs="count")]) == 0
    first_step = next(event.data for event in read_events(tmp_path / "grpo") if event.kind == "metrics")
    assert first_step["reward"] >= 0.75 and first_step["completions/clipped_ratio"] == 0


def test_lora_is_saved_merged_and_as_an_adapter(flags, tiny_model, tmp_path):
    assert main(["sft", *flags(use_peft=True, lora_target_modules="q_proj", max_steps=2)]) == 0
    before, merged = weights(tiny_model()), weights(tmp_path / "out")
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], merged[name])}
    assert changed == {"q_proj"}
    assert (tmp_path / "out" / "adapter" / "adapter_config.json").is_file()
    assert family_from_pretrained(str(tmp_path / "out")).has_tower


def test_the_merged_model_keeps_the_tensors_that_transformers_does_not_load(flags, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    file, unused = base / "model.safetensors", torch.ones(2, 2)
    save_file(load_file(file) | {"mtp.fc.weight": unused}, file, {"format": "pt"})
    assert main(["sft", *flags(model_name_or_path=base, use_peft=True, lora_target_modules="q_proj")]) == 0
    assert stored_tensors(str(tmp_path / "out"))["mtp.fc.weight"].equal(unused)
    assert weights(tmp_path / "out").keys() == weights(tiny_model()).keys()


@pytest.mark.parametrize("frozen", [True, False])
def test_the_tower_moves_unless_it_is_frozen(flags, tiny_model, tmp_path, frozen):
    assert main(["sft", *flags(freeze_vision_tower=frozen, gradient_checkpointing=True)]) == 0
    before, after = weights(tiny_model()), weights(tmp_path / "out")
    changed = {"visual" in name for name in before if not torch.equal(before[name], after[name])}
    assert changed == ({False} if frozen else {False, True})


def test_a_resumed_run_ends_where_the_whole_one_does(flags, tmp_path, capsys):
    sizes = {"max_steps": 3, "save_steps": 1, "per_device_train_batch_size": 2}
    assert main(["sft", *flags(**sizes)]) == 0
    assert main(["sft", *flags(**sizes)]) == 1
    assert "already holds a run" in capsys.readouterr().err
    resumed = {"resume_from_checkpoint": tmp_path / "out" / "checkpoint-1", "output_dir": tmp_path / "resumed"}
    assert main(["sft", *flags(**sizes, **resumed)]) == 0
    assert not (tmp_path / "resumed" / "checkpoint-1").exists()
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "out"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"packing": True}, "packing=True is not supported"),
        ({"save_on_each_node": True}, "all machines must share output_dir"),
        ({"completion_only_loss": False}, "always on the worked answer"),
        ({"max_length": 20}, "over max_length=20"),
        ({"max_prompt_length": 20}, "over max_prompt_length=20"),
        ({"eval_strategy": "steps"}, "Pass --eval_dataset_name"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(flags, tmp_path, capsys, changes, message):
    assert main(["sft", *flags(**changes)]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_non_finite_gradient_stops_the_run_with_the_last_good_weights(flags, tiny_model, tmp_path):
    trainer = build_trainer(flags(max_steps=3))
    trainer.model.get_input_embeddings().weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(TrainingError, match="not finite"):
        trainer.train()
    torch.testing.assert_close(weights(tmp_path / "out" / "checkpoint-1"), weights(tiny_model()), rtol=0, atol=0)


def test_a_row_with_no_answer_is_named_at_the_start_or_dropped(flags, tmp_path, capsys):
    rows = tmp_path / "gaps.jsonl"
    rows.write_text('{"problem": "a", "worked_answer": "b"}\n{"problem": "c"}\n')
    argv = flags("text", dataset_name=rows, solution_column="none")
    assert main(["sft", *argv]) == 1
    assert "gaps.jsonl, line 2 has no answer to train on" in capsys.readouterr().err
    assert len(build_trainer([*argv, "--skip_bad_rows"]).train_dataset) == 1


def test_a_row_with_no_reasoning_is_refused_at_the_start_and_the_remedy_works(flags, tmp_path, capsys):
    rows = tmp_path / "bare.jsonl"
    rows.write_text('{"problem": "1", "solution": "1", "cot": "One."}\n{"problem": "1 + 1", "solution": "2"}\n')
    assert main(["sft", *flags("text", dataset_name=rows, question_template=DEFAULT_TEMPLATE)]) == 1
    said = capsys.readouterr().err
    assert "bare.jsonl, line 2: the prompt asks for" in said and not (tmp_path / "out").exists()
    trainer = build_trainer(flags("text", dataset_name=rows, question_template=said.split("'")[-2]))
    labels = trainer.data_collator([trainer.train_dataset[1]])["labels"]
    assert trainer.processing_class.decode(labels[labels != -100]) == "<answer>2</answer><|im_end|>"


def test_the_best_checkpoint_can_be_the_one_that_is_saved(flags, tmp_path):
    schedule = {
        "eval_dataset_name": write_held_out(write_rows(tmp_path)),
        "eval_strategy": "steps",
        "save_steps": 1,
        "max_steps": 2,
    }
    # Calling the highest loss the best makes it the earlier checkpoint.
    assert main(["sft", *flags(**schedule, load_best_model_at_end=True, greater_is_better=True)]) == 0
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "out" / "checkpoint-1"), rtol=0, atol=0)


def test_zero3_with_a_text_only_rank_trains_as_one_process_does(flags, tmp_path):
    # In order, one row a rank: in the second step rank 0 has no image, while rank 1 has one.
    shared = {"max_steps": 3, "train_sampling_strategy": "sequential", "learning_rate": 1e-3, "save_steps": 3}
    single = flags(**shared, per_device_train_batch_size=2)
    sharded = flags(**shared, per_device_train_batch_size=1, output_dir=tmp_path / "sharded")
    with launch(["-m", "vlm_grpo", "sft", *sharded], tmp_path / "log") as ranks:
        assert main(["sft", *single]) == 0
        ranks.succeed()
    manifest = json.loads((tmp_path / "sharded" / "checkpoint-3" / "vlm_grpo.json").read_text())
    assert (manifest["ranks"], manifest["zero_stage"]) == (2, 3)
    alone, together = (logged(tmp_path / name / "checkpoint-3", "loss") for name in ("out", "sharded"))
    assert len(alone) == 3 and together == pytest.approx(alone, rel=1e-4)
    torch.testing.assert_close(*(weights(tmp_path / name) for name in ("out", "sharded")), rtol=0, atol=1e-3)
