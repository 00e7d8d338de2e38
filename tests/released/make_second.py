"""Wrote the files in `second/`, with the second release (commit 47dbc69, format version 2). As with `make.py`, they
must never be remade with later code.

    git worktree add ../second-release 47dbc69 && cd ../second-release && PYTHONPATH=$PWD python THIS_FILE NEW_FOLDER
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests import tiny
from vlm_grpo.cli import main as command
from vlm_grpo.data import load_rows, write_parquet

FLAGS = """
    --model_name_or_path model --dataset_name rows.parquet --reward_funcs tests.toy_rewards:varied --use_vllm true
    --num_generations 3 --per_device_train_batch_size 6 --steps_per_generation 2 --max_completion_length 6 --optim sgd
    --freeze_vision_tower true --learning_rate 0.1 --max_steps 4 --save_steps 1 --max_grad_norm 0 --use_cpu true
    --max_prompt_length 256 --disable_tqdm true
"""
RUNS = {"overlap": "--overlap_rollouts true", "stale": "--max_staleness 3"}


def main(folder: Path) -> None:
    folder.mkdir()
    os.chdir(folder)
    text = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text |= {"num_key_value_heads": 1, "tie_word_embeddings": True}
    tiny.save("qwen2_vl", "model", text=text, vision={"depth": 1, "embed_dim": 8, "num_heads": 1})
    rows = [{"image": f"{row}.png", "problem": f"Question {row}?", "solution": "red"} for row in range(12)]
    Path("source").mkdir()
    for number, row in enumerate(rows):
        tiny.noise_image(number, (8, 8)).save(f"source/{row['image']}")
    Path("source/rows.json").write_text(json.dumps(rows))
    write_parquet(load_rows("source/rows.json"), "rows.parquet")
    shutil.rmtree("source")

    # At step 1, one update of the first rollout is unused, and the second rollout, for steps 3 and 4, is under way.
    flags = {name: f"{FLAGS} {own} --output_dir {name}".split() for name, own in RUNS.items()}
    for name in RUNS:
        assert command(["train", *flags[name]]) == 0
        step = 2 if name == "stale" else 4  # with max_staleness, the rows under way are sampled again
        os.rename(f"{name}/checkpoint-{step}/model.safetensors", f"{name}_at_step_{step}.safetensors")
        for path in Path(name).iterdir():
            if path.name not in ("checkpoint-1", "run.jsonl", "run_samples"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    Path("flags.json").write_text(json.dumps(flags) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
