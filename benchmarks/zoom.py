"""A tiny model learns by GRPO where to zoom: `python -m benchmarks.zoom --output_dir runs/zoom_small`.

The model is a Qwen3-VL with random weights. It sees a picture of four panels at a 16th of its size, where a digit is
about 1 pixel high. The warm start teaches the form of a call and how to read a crop, but not where to look: its
episodes enlarge a panel at random. GRPO gets only the accuracy reward. Each command is printed.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from benchmarks.char_count import run
from data_tools import zoom_task
from data_tools.prepare import run_tool, whole_number
from tests import tiny
from vlm_grpo.data.store.parquet import refuse_existing
from vlm_grpo.evaluation.intervals import Estimate
from vlm_grpo.families import load_family
from vlm_grpo.tools import Toolbox

DESIGN = zoom_task.Design(size=512, grid=2, digits=1, font_size=20, scatter=False)
PIXELS = 32 * 32  # one token, for the picture and for a crop
OFFER = {"environment": "zoom", "question_template": "{question}", "max_pixels": PIXELS, "min_pixels": PIXELS}
EPISODES = {"reward_funcs": "count", "max_completion_length": 48, "max_tool_calling_iterations": 1}
EPISODES |= {"zoom_pixels": PIXELS}
TRAINING = {"gradient_checkpointing": False, "bf16": False, "save_strategy": "no", "report_to": "none"}
SFT_BATCH, GRPO_PROMPTS, GROUP = 16, 8, 8


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--sft_steps", type=whole_number(1), default=180)
    parser.add_argument("--grpo_steps", type=whole_number(1), default=120)
    parser.add_argument("--held_out_size", type=whole_number(1), default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    out, data = args.output_dir, args.output_dir / "data"
    refuse_existing(out)
    sizes = {"train": min(400, args.grpo_steps * GRPO_PROMPTS), "validation": args.held_out_size}
    write_data(data, sizes, min(600, args.sft_steps * SFT_BATCH), args.seed)
    save_model(out / "untrained", args.seed)

    common = {**OFFER, **TRAINING, "seed": args.seed, "logging_steps": 10}
    sft = {"max_steps": args.sft_steps, "per_device_train_batch_size": SFT_BATCH, "learning_rate": 1e-3}
    run("sft", out / "untrained", out / "sft", dataset_name=data / "warm_start.jsonl", **common, **sft, warmup_steps=10)
    grpo = {"max_steps": args.grpo_steps, "per_device_train_batch_size": GRPO_PROMPTS * GROUP, "learning_rate": 5e-4}
    grpo |= {"num_generations": GROUP, "warmup_steps": 5}
    run("train", out / "sft", out / "grpo", dataset_name=data / "train.jsonl", **common, **EPISODES, **grpo)
    held_out = {"eval_dataset_name": f"held_out={data / 'validation.jsonl'}", "shuffle_images": False}
    for stage in ("sft", "grpo"):
        run("eval", out / stage, out / f"eval_{stage}", **held_out, **OFFER, **EPISODES)
    print(f"{'':6}{'accuracy':40}{'crops blanked':40}commonest answer")
    for stage in ("sft", "grpo"):
        summary = json.loads((out / f"eval_{stage}" / "summary.json").read_text())["sets"]["held_out"]
        figures = (
            Estimate(**summary[name]) if summary.get(name) else "" for name in ("accuracy", "blanked", "commonest")
        )
        print(f"{stage:6}" + "".join(f"{figure!s:40}" for figure in figures))


def write_data(folder: Path, sizes: dict[str, int], demonstrations: int, seed: int) -> None:
    for split, count in sizes.items():
        scenes = zoom_task.scenes(folder, split, count, DESIGN, seed)
        zoom_task.write_rows(folder / f"{split}.jsonl", map(zoom_task.row, scenes))
    rng = random.Random(seed)

    def aimless(scene: zoom_task.Scene) -> dict[str, Any]:
        row = zoom_task.demonstration(folder, scene, label := rng.choice(scene.labels), PIXELS)
        row["messages"][-1]["content"] = label.number
        return row

    scenes = zoom_task.scenes(folder, "warm_start", demonstrations, DESIGN, seed)
    zoom_task.write_rows(folder / "warm_start.jsonl", map(aimless, scenes))


def save_model(folder: Path, seed: int) -> None:
    """Its vocabulary is bytes, and one token for each fixed phrase, so that an episode is short."""
    scale = {"initializer_range": 0.06}  # the default of 0.02 suits a far wider model
    model, processor = tiny.build("qwen3_vl", text=scale, vision=scale, seed=seed)
    # With a label's paper near 0, its ink is most of what the vision encoder gets.
    processor.image_processor.image_mean, processor.image_processor.image_std = [0.8] * 3, [0.4] * 3
    Toolbox.of(None, "zoom").attach(family := load_family(model.config, processor))
    description = family.encode(tiny.example()).text.partition("system\n")[2].partition("<|im_end|>")[0]
    call = ['<tool_call>\n{"name": "image_zoom_in_tool", "arguments": {"bbox_2d": [', "]}}\n</tool_call>", ", "]
    corners = {str(side) for label in zoom_task.draw(DESIGN, "", random.Random(0)).labels for side in label.box}
    turns = ["system\n", "user\n", "assistant\n", "<tool_response>\n", "\n</tool_response>"]
    processor.tokenizer.add_tokens([description, zoom_task.QUESTION, *call, *sorted(corners), *turns])
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


if __name__ == "__main__":
    run_tool(main)
