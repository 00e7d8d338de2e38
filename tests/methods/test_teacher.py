from dataclasses import replace

import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback
from trl import DistillationConfig, DistillationTrainer

from tests import tiny
from tests.methods import plain
from tests.training.fixtures import (
    GROUP,
    Gradients,
    distance,
    gradients,
    history,
    make_trainer,
    stock_rows,
)
from tests.training.scripts import look, mixed_turns, save_with_tools, scripted
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import family_from_pretrained

pytestmark = pytest.mark.slow


class Groups(TrainerCallback):
    def on_rollouts(self, *_, groups):
        self.groups = groups


def save_teacher(student, folder, max_pixels=None):
    """The student with other weights. With `max_pixels`, its processor cuts images into fewer tokens."""
    model, generator = tiny.load(student), torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    family_from_pretrained(student, max_pixels=max_pixels).processor.save_pretrained(folder)
    return str(folder)


def compare_with_plain(trainer, teacher_folder, retell=lambda completion: completion):
    teacher, family, args = tiny.load(teacher_folder), family_from_pretrained(teacher_folder), trainer.args
    family.template = trainer.family.template
    trainer.add_callback(seen := Groups())
    [found] = gradients(trainer)

    def token_losses(model, group, number):
        completion = group.completions[number]
        ours, tokens = plain.log_probs(model, trainer.family, group.prompt, completion)
        with torch.no_grad():
            theirs, _ = plain.log_probs(teacher, family, family.encode(group.example), retell(completion))
        logps = plain.picked(ours, tokens)
        if args.teacher_kl == "full":
            return args.teacher_coef * (ours.exp() * (ours - theirs)).sum(1) - group.advantages[number] * logps
        gap = (plain.picked(theirs, tokens) - logps.detach()).clamp(-10, 10)
        return -(group.advantages[number] + args.teacher_coef * gap) * logps

    assert distance(found, plain.gradient(trainer, seen.groups, token_losses)) < 1e-5
    return seen.groups


@pytest.mark.parametrize(
    ("kind", "form", "flags"),
    [
        ("qwen2_vl", "sampled", {"reward": None}),
        ("qwen3_vl", "full", {"teacher_coef": 0.5, "max_tokens_per_micro_batch": 70}),
        ("smolvlm", "sampled", {"teacher_coef": 2.0, "share_prompt": False}),
        ("gemma4", "full", {"reward": "none", "share_prompt": False}),
    ],
)
def test_the_gradient_equals_a_plain_one_with_a_teacher_that_cuts_images_its_own_way(
    tiny_model, tmp_path, kind, form, flags
):
    teacher = save_teacher(tiny_model(kind), tmp_path / "teacher", max_pixels=56 * 56 if "qwen" in kind else None)
    flags |= {"teacher_model_name_or_path": teacher, "teacher_kl": form, "learning_rate": 0}
    trainer = make_trainer(tiny_model(kind), tmp_path / "run", **flags)
    group = compare_with_plain(trainer, teacher)[1]
    assert history(trainer, "teacher/kl")[0] > 0 or form == "sampled"
    assert ("qwen" in kind) == (len(trainer.teacher.passes.family.encode(group.example).ids) < len(group.prompt.ids))
    assert all(sum(gap for _, gap in pieces) for pieces in group.disagreement) and len(group.disagreement) == GROUP


@pytest.mark.parametrize("form", ["sampled", "full"])
def test_episodes_with_images_from_tools(tmp_path, form):
    student = save_with_tools("qwen3_vl", tmp_path / "model")
    teacher = save_teacher(student, tmp_path / "teacher", max_pixels=64 * 64)
    family, keywords = (
        family_from_pretrained(teacher),
        {"rollout_func": None, "tools": [look], "teacher_model": teacher},
    )
    trainer = make_trainer(
        student, tmp_path / "run", keywords=keywords, teacher_kl=form, max_completion_length=400, learning_rate=0
    )

    def retell(completion):
        def reply(span):
            return family.encode_reply(tiny.example(), family.tokenizer.decode(span.engine_ids), span.images)

        return replace(completion, turns=[replace(t, reply=t.reply and reply(t.reply)) for t in completion.turns])

    with scripted(trainer, mixed_turns("qwen3_vl")):
        groups = compare_with_plain(trainer, teacher, retell)
    assert any(len(retell(each).ids) < len(each.ids) for group in groups for each in group.completions)


def test_the_full_form_has_the_gradient_of_trls_distillation_trainer(tiny_model, tmp_path):
    teacher, rows = save_teacher(tiny_model(), tmp_path / "teacher"), stock_rows(rows=[0, 1, 3, 0])
    keywords = {"teacher_model": tiny.load(teacher)}
    ours = make_trainer(
        tiny_model(), tmp_path / "ours", rows=rows, reward=None, keywords=keywords, teacher_kl="full", learning_rate=0
    )
    ours.add_callback(seen := Groups())
    [found] = gradients(ours)

    student = tiny.load(tiny_model())
    student.load_state_dict(ours.model.state_dict())
    repeated = rows.select([row for row in range(4) for _ in range(GROUP)])
    flags = {
        "per_device_train_batch_size": 4 * GROUP,
        "max_steps": 1,
        "max_grad_norm": 0.0,
        "use_cpu": True,
        "bf16": False,
    }
    args = DistillationConfig(
        str(tmp_path / "trl"), beta=1.0, temperature=0.7, shuffle_dataset=False, save_strategy="no", **flags
    )
    trl = DistillationTrainer(student, tiny.load(teacher), args, repeated, callbacks=[recorder := Gradients()])
    written = [completion.ids for group in seen.groups for completion in group.completions]
    trl._generate_single_turn = lambda *_, **__: written
    trl.train()
    assert distance(found, recorder.steps[0]) < 1e-5


def test_pure_distillation_with_lora_lowers_the_kl_never_stops_for_equal_rewards_and_resumes_exactly(
    tiny_model, tmp_path
):
    teacher = save_teacher(tiny_model(), tmp_path / "teacher")

    def train(name, steps):
        torch.manual_seed(0)
        keywords = {"rollout_func": None, "teacher_model": teacher, "peft_config": LoraConfig()}
        flags = {
            "teacher_kl": "full",
            "optim": "adamw_torch",
            "learning_rate": 0.003,
            "max_idle_rollouts": 1,
            "max_steps": steps,
        }
        flags |= {
            "resume_from_checkpoint": "auto",
            "save_strategy": "steps",
            "save_steps": 7,
            "max_completion_length": 4,
        }
        trainer = make_trainer(tiny_model(), tmp_path / name, reward=None, keywords=keywords, **flags)
        trainer.train()
        return history(trainer, "teacher/kl")

    train("parts", 7)
    kl = train("whole", 14)
    assert train("parts", 14) == kl and len(kl) == 14 and kl[-1] < 0.8 * kl[0]


def test_a_teacher_whose_ids_mean_something_else_and_flags_with_no_teacher_are_refused(tiny_model, tmp_path):
    with pytest.raises(ConfigError, match="another tokenizer.*student's family"):
        make_trainer(tiny_model(), tmp_path, teacher_model_name_or_path=tiny_model("smolvlm"))
    with pytest.raises(ConfigError, match="need a teacher"):
        make_trainer(tiny_model(), tmp_path, teacher_kl="full")
    with pytest.raises(ConfigError, match="No reward was given"):
        make_trainer(tiny_model(), tmp_path, reward="none")
