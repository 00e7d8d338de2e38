"""Trainers on fixed rollouts, and the gradients that they compute."""

import zlib

import torch
from datasets import Dataset, Features, Image, List, Value
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from tests import tiny
from tests.toy_rewards import varied
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer

GROUP = 3


def stock_rows(with_images=True, rows=range(4)):
    """tiny.mixed_examples as stock TRL takes them."""
    examples = [tiny.mixed_examples(with_images)[row] for row in rows]
    columns = {"prompt": [[{"role": "user", "content": example.problem}] for example in examples], "row": list(rows)}
    features = {"prompt": List({"role": Value("string"), "content": Value("string")}), "row": Value("int64")}
    if with_images:
        # Stock mixes up SmolVLM's images in a batch that has as many images as rows, so one row gets another.
        columns["images"] = [example.images + [tiny.noise_image(9)] * (example.index == 1) for example in examples]
        features["images"] = List(Image())
    return Dataset.from_dict(columns, Features(features))


def held_out_rows(with_images=True, rows=range(4)):
    """The same with other questions."""
    asked = stock_rows(with_images, rows)
    return asked.map(lambda row: {"prompt": [row["prompt"][0] | {"content": "And: " + row["prompt"][0]["content"]}]})


def fixed_rollouts(prompts, trainer):
    """Completions of 1 to 12 tokens that depend on the prompt alone. The last of each group is cut off."""
    processor, output = trainer.processing_class, {"prompt_ids": [], "completion_ids": [], "logprobs": None}
    for number, prompt in enumerate(prompts):
        if hasattr(processor, "image_processor"):
            prompt = [turn | {"content": _parts(turn["content"])} for turn in prompt]
        parts = [part for turn in prompt for part in _parts(turn["content"])]
        content = b"".join(part["image"].tobytes() if "image" in part else part["text"].encode() for part in parts)
        generator = torch.Generator().manual_seed(zlib.crc32(content) + number % GROUP)
        ids = torch.randint(0, 200, (int(torch.randint(0, 12, (), generator=generator)),), generator=generator).tolist()
        output["completion_ids"].append([*ids, 7 if number % GROUP == GROUP - 1 else trainer.eos_token_ids[0]])
        encoded = processor.apply_chat_template([prompt], add_generation_prompt=True, tokenize=True, return_dict=True)
        output["prompt_ids"].append(list(encoded["input_ids"][0]))
    return output


def _parts(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        weights = model.named_parameters()
        self.steps.append({name: weight.grad.clone() for name, weight in weights if weight.grad is not None})


def make_trainer(folder, output_dir, *, stock=False, rows=None, reward=varied, keywords=None, **flags):
    """By default, one update on four fixed groups. The reference differs from the policy, so that the KL counts."""
    flags = {
        "per_device_train_batch_size": 4 * GROUP,
        "num_generations": GROUP,
        "max_completion_length": 12,
        "max_steps": 1,
        "temperature": 0.7,
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "optim": "sgd",
        "max_grad_norm": 0.0,
        "shuffle_dataset": False,
        "save_strategy": "no",
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": True,
        "disable_tqdm": True,
        **flags,
    }
    config, trainer = (GRPOConfig, GRPOTrainer) if stock else (VLMGRPOConfig, VLMGRPOTrainer)
    args, model = config(str(output_dir), **flags), tiny.load(folder)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if not any(part in name for part in ("visual", "vision", "connector")):
            weight.data += 0.003 * torch.randn(weight.shape, generator=generator)
    rows = stock_rows(hasattr(model.config, "vision_config")) if rows is None else rows
    return trainer(model, reward, args, rows, **{"rollout_func": fixed_rollouts, **(keywords or {})})


def gradients(trainer):
    """Train, and return each update's gradients."""
    recorder = Gradients()
    trainer.add_callback(recorder)
    trainer.train()
    return recorder.steps


def assert_close(found, wanted, tolerance=1e-4):
    """Tensor by tensor. One that is all rounding error, like a key bias's gradient, is held to the others' scale."""
    assert len(found) == len(wanted) > 0
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.keys() == theirs.keys()
        largest = max(tensor.norm() for tensor in theirs.values())
        assert largest > 0
        for name, tensor in theirs.items():
            assert (ours[name] - tensor).norm() <= tolerance * max(tensor.norm(), 1e-3 * largest), name


def distance(found, wanted):
    """Between two whole gradients, relative to the second."""
    ours, theirs = (torch.cat([gradient[name].flatten() for name in wanted]) for gradient in (found, wanted))
    return float((ours - theirs).norm() / theirs.norm())


def history(trainer, key):
    return [line[key] for line in trainer.state.log_history if key in line]
