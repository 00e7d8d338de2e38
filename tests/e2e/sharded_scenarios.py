"""Run on two ranks by test_sharded.py: several short trainings in one launch, which costs more than they do."""

import gc
import json
import math
import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback

from benchmarks.zero3 import HostWork, forget_earlier_runs, scaled_config
from tests import tiny
from tests.training.fixtures import GROUP, fixed_rollouts, held_out_rows, stock_rows
from tests.training.scripts import look, mixed_turns, scripted
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer, cli
from vlm_grpo.distributed.zero3 import LeafModules
from vlm_grpo.errors import VLMGRPOError

# Unshuffled, rank 0 gets the even places: four prompts with images. Rank 1 gets text alone.
ROWS = [1, 2, 0, 2, 3, 2, 1, 2]
COMMON = {
    "num_generations": GROUP,
    "max_completion_length": 12,
    "max_steps": 2,
    "learning_rate": 0.05,
    "lr_scheduler_type": "linear",
    "optim": "sgd",
    "max_grad_norm": 0.0,
    "shuffle_dataset": False,
    "save_strategy": "no",
    "bf16": False,
}
# Delta nets and a balancing loss; windows, and keys shared between layers; experts in files that are not transposed.
OTHER_KINDS = ["qwen3_5_moe", "gemma4", "qwen3_vl_moe", "gemma3", "internvl", "llava_onevision", "glm4v"]
COMMAND_STARTS = "The command starts here."
# Name: (DeepSpeed config, flags that stock has too, flags of ours)
# "releasing" is zero3.json at this model's scale. The shipped sizes would keep a tiny model gathered.
PARITY = {
    "budget": (
        "releasing",
        {"loss_type": "grpo", "beta": 0.3, "entropy_coef": 0.1},
        {"max_tokens_per_micro_batch": 70},
    ),
    "idle_rank": (
        "releasing",
        {"loss_type": "bnpo", "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3},
    ),
    "padded_offload": ("zero3_offload", {"beta": 0.3}, {"share_prompt": False, "max_tokens_per_micro_batch": 400}),
    "zero2": ("zero2", {"loss_type": "dr_grpo"}, {"max_tokens_per_micro_batch": 150}),
    "ddp": (None, {"loss_type": "sapo", "beta": 0.3}, {"max_tokens_per_micro_batch": 70}),
}
# Name: (DeepSpeed config, flags). With the budget, rank 1 has fewer micro-batches than rank 0.
METHODS = {
    "teacher_full": ("releasing", {"teacher_kl": "full", "max_tokens_per_micro_batch": 70}),
    "teacher_and_perception": ("releasing", {"perception_coef": 5.0, "teacher_coef": 2.0, "freeze_vision_tower": True}),
    "hooks": ("releasing", {"perception_coef": 5.0, "loss_func": "tests.grpo.test_hooks:reinforce"}),
}
# No prompt has an image, and rank 0 alone gets some from its tools. The second update reuses the rollout.
EPISODES = {"max_completion_length": 400, "num_iterations": 2, "beta": 0.3}
VIDEO = {"max_completion_length": 40, "beta": 0.3}


def episode_rows():
    return stock_rows(with_images=False, rows=ROWS[:4])


def video_rows(folder):
    """Rank 0 has a video in both steps. Rank 1 has text, and then an image."""
    frames = [str(folder / f"frame{number}.png") for number in range(4)]
    for number, path in enumerate(frames):
        if not os.path.exists(path):
            tiny.noise_image(number).save(path)
    media = [([frames], []), ([], []), ([frames[::-1]], []), ([], frames[:1])]
    rows = [{"problem": "Where?", "videos": videos, "images": images, "row": 1} for videos, images in media]
    return Dataset.from_list(rows)


def video_turns(member, text):
    return ["left" * member]


def reward(completion_ids, row, log_metric, **_):
    """No signal in the text rows, so with no KL rank 1 has next to nothing to do."""
    if 0 in row:
        log_metric("seen_by_one_rank", 5.0)
    return [0.0 if number == 2 else sum(ids) % 7 / 7 for ids, number in zip(completion_ids, row, strict=True)]


def build(model, folder, config, rollout_func=fixed_rollouts, keywords=None, rows=None, **flags):
    forget_earlier_runs()
    if config == "releasing":
        (own := folder.parent / f"config{os.environ['RANK']}").mkdir(exist_ok=True)
        config = scaled_config(model, own, layers=0.5)
    args = VLMGRPOConfig(str(folder), deepspeed=config, **COMMON | {"per_device_train_batch_size": 4 * GROUP} | flags)
    torch.manual_seed(0)
    rows = stock_rows(rows=ROWS) if rows is None else rows
    return VLMGRPOTrainer(model, reward, args, rows, rollout_func=rollout_func, **keywords or {})


def share_held(model):
    weights = list(model.parameters())
    held = sum(weight.ds_tensor.numel() if hasattr(weight, "ds_tensor") else weight.numel() for weight in weights)
    return held / sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights)


def finish(trainer):
    work, decoder, released = HostWork(), trainer.passes.policy.get_decoder(), []
    if trainer.is_deepspeed_enabled:
        trainer.add_callback(work)

    def note_first_layer(*_):
        if torch.is_grad_enabled():
            released.append(any(weight.numel() == 0 for weight in decoder.layers[0].parameters()))

    decoder.norm.register_forward_hook(note_first_layer)
    trainer.train()
    trainer.save_model()
    return {
        "work": work.counts,
        "released": released[-1],
        "dtype": str(trainer.model.dtype),
        "log": trainer.state.log_history[:-1],
        "steps": getattr(trainer.model_wrapped, "global_steps", trainer.state.global_step),
        "held": [share_held(model) for model in (trainer.model, trainer.ref_model) if model is not None],
        "tokens": trainer.meter.tokens["policy"],
    }


def failure(trainer):
    try:
        trainer.train()
    except VLMGRPOError as error:
        return f"{type(error).__name__}: {error}"


def episodes_and_video(folder):
    def run(name, turns, **flags):
        trainer = build(model, folder / name, "releasing", rollout_func=None, **flags)
        with scripted(trainer, turns):
            return {name: finish(trainer)}

    model, turns = str(folder / "models" / "tools"), mixed_turns("qwen3_vl")
    flags = EPISODES | {"rows": episode_rows(), "keywords": {"tools": [look]}, "per_device_train_batch_size": GROUP}
    flags |= {"gradient_accumulation_steps": 2}
    results = run("episodes", turns, **flags)
    flags |= {"freeze_vision_tower": True, "save_strategy": "steps", "save_steps": 1}
    results |= run("episodes_frozen", turns, **flags)
    checkpoint = str(folder / "episodes_frozen" / "checkpoint-1")
    results |= run("episodes_resumed", None, resume_from_checkpoint=checkpoint, **flags)
    flags = VIDEO | {"rows": video_rows(folder), "per_device_train_batch_size": GROUP}
    return results | run("video", video_turns, **flags)


def teacher_for(name, folder):
    return {"teacher_model_name_or_path": str(folder / "models" / "teacher")} if "teacher" in name else {}


def main(model, tied, folder):
    results = {name: finish(build(tied, folder / name, config, **a | b)) for name, (config, a, b) in PARITY.items()}
    results |= episodes_and_video(folder)
    for name, (config, flags) in METHODS.items():
        results[name] = finish(build(tied, folder / name, config, **flags | teacher_for(name, folder)))
    for kind in ("gemma4", "llava_onevision"):  # some of their weights never get a gradient
        results[f"ddp_{kind}"] = finish(build(str(folder / "models" / kind), folder / f"ddp_{kind}", None))

    def fails_on_one_rank(batch):
        return -batch.policy_logps / (trainer.ranks.rank == 0 or trainer.state.global_step == 0)

    trainer = build(model, folder / "faulty_loss", "releasing", keywords={"loss_func": fails_on_one_rank})
    results["faulty_loss"] = failure(trainer)
    sampled = {"rollout_func": None, "freeze_vision_tower": True, "beta": 0.1, "dynamic_sampling_rounds": 1}
    sampled |= {"eval_on_start": False, "eval_temperature": 1.0}
    sampled |= {"eval_strategy": "steps", "eval_steps": 1, "keywords": {"eval_dataset": held_out_rows(rows=[0, 2, 2])}}
    results["sampled"] = finish(build(model, folder / "sampled", "releasing", **sampled))
    # With no checkpointing, the first layers' inputs need no gradient. One micro-batch: the passes take turns.
    lora = {"beta": 0.3, "gradient_checkpointing": False, "learning_rate": 0.5}
    for twin in ("", "_no_leaves"):
        adapter = LoraConfig(r=4, target_modules="all-linear", modules_to_save=["norm"], init_lora_weights=False)
        runs = {"lora": (model, lora | {"keywords": {"peft_config": adapter}})}
        runs |= {kind: (str(folder / "models" / kind), {"max_tokens_per_micro_batch": 150}) for kind in OTHER_KINDS}
        for name, (source, flags) in runs.items():
            trainer = build(source, folder / (name + twin), "releasing", **flags)
            if twin:
                trainer.remove_callback(LeafModules)
            results[name + twin] = finish(trainer)
    # Resumed between two updates of one rollout, when the features are gone and only rank 0 has images.
    frozen = {"freeze_vision_tower": True, "beta": 0.1, "num_iterations": 2, "save_strategy": "steps", "save_steps": 1}
    frozen |= {"bf16": True, "optim": "adamw_torch", "learning_rate": 1e-3}
    with patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True):
        results["frozen"] = finish(build(model, folder / "frozen", "releasing", **frozen))
        frozen["resume_from_checkpoint"] = str(folder / "frozen" / "checkpoint-1")
        results["resumed"] = finish(build(model, folder / "resumed", "releasing", **frozen))

    trainer = build(
        model, folder / "non_finite", "zero3", max_steps=9, optim="adamw_torch", save_strategy="steps", save_steps=1
    )
    poisoned = lambda: trainer.ranks.rank == 1 and trainer.state.global_step > 0  # noqa: E731
    trainer.passes.policy.lm_head.weight.register_hook(lambda gradient: gradient * (math.nan if poisoned() else 1.0))
    results["non_finite"] = failure(trainer)

    class FillDisk(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2 and args.process_index == 1:
                (staging := folder / "full" / ".saving" / "checkpoint-2").mkdir(parents=True, exist_ok=True)
                (staging / "progress_1.pt").symlink_to("/dev/full")

    to_the_end = {"gradient_checkpointing_kwargs": {"use_reentrant": False, "early_stop": False}}
    results["no_early_stop"] = failure(build(model, folder / "no_early_stop", "zero3", **to_the_end))

    trainer = build(model, folder / "full", "zero3", save_strategy="steps", save_steps=1, save_total_limit=1)
    trainer.add_callback(FillDisk())
    results["full"] = failure(trainer)
    (folder / f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    gc.freeze()  # or each training's two collections walk the libraries, for a third of the time
    launchers = dict(os.environ)
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    # Last comes a command that fails, under the launcher's own config.
    forget_earlier_runs()
    os.environ.clear()
    os.environ.update(launchers)
    print(COMMAND_STARTS, flush=True)
    torch.distributed.barrier()
    sys.exit(cli.main(sys.argv[4:]))
