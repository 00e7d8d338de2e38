"""A video prompt, shared against --share_prompt false at its best micro-batch size: python -m benchmarks.video"""

import argparse
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from PIL import Image
from transformers import AutoConfig

from benchmarks.contestants import Contestant, save_model
from benchmarks.memory import in_own_process, return_freed_memory
from benchmarks.step import fastest_micro_batch, peak, race
from benchmarks.workloads import MODELS, Workload, arithmetic_ratio
from data_tools.first_color import write_video
from tests import tiny
from vlm_grpo.data import Examples
from vlm_grpo.data.prompts import PromptStyle
from vlm_grpo.data.video import VideoSampling
from vlm_grpo.families import family_from_pretrained

FILE_FPS, SAMPLED_FPS = 24, 2


@dataclass(frozen=True)
class VideoWorkload(Workload):
    """`images` has a size for each pair of frames, which costs the model what one image does."""

    @property
    def frames(self) -> int:
        return 2 * len(self.images)

    @property
    def total_pixels(self) -> int:
        return sum(2 * width * height for width, height in self.images)


VIDEO = VideoWorkload(2500, ((560, 420),) * 8, 8, 150)
TINY = VideoWorkload(120, ((112, 84),) * 2, 4, 10)  # for testing the benchmark
SMALL = MODELS["small"]
NARROW = replace(
    SMALL,
    text=SMALL.text | {"hidden_size": 128, "intermediate_size": 1024, "num_attention_heads": 2},
    vision=SMALL.vision | {"embed_dim": 64, "depth": 2, "num_heads": 1},
)
SIZES = {"narrow": NARROW} | {name: size for name, size in MODELS.items() if size.kind in ("qwen2_vl", "qwen2_5_vl")}


class VideoContestant(Contestant):
    def __init__(self, model: str, work: VideoWorkload, shared: bool, micro_batch: int | None = None) -> None:
        flags = {"video_fps": SAMPLED_FPS, "max_frames": work.frames, "video_total_pixels": work.total_pixels}
        super().__init__(model, work, False, micro_batch, share_prompt=shared, **flags)

    def rows(self, model: str, work: Any) -> tuple[Dataset, list[int]]:
        """One row with an MP4 file, whose prompt has exactly the workload's tokens."""
        path, picture = str(Path(self.folder.name, "clip.mp4")), tiny.noise_image(0, (16, 12)).resize(work.images[0])
        turned = (picture.rotate(at, Image.Resampling.NEAREST) for at in range(work.frames * FILE_FPS // SAMPLED_FPS))
        write_video(path, turned, FILE_FPS)
        family = family_from_pretrained(model)
        style = PromptStyle(video=VideoSampling(SAMPLED_FPS, work.frames, work.total_pixels))

        def row(text: str) -> Dataset:
            content = [{"type": "video", "text": None}, {"type": "text", "text": text}]
            return Dataset.from_list([{"prompt": [{"role": "user", "content": content}], "videos": [path]}])

        bare, _ = family.planned_tokens(Examples(row("x"), style)[0]) or (0, 0)
        rows = row("x" * (1 + work.prompt_tokens - bare))  # a token a byte
        prompt = family.encode(Examples(rows, style)[0])
        assert [len(clip.frames) for clip in prompt.clips] == [work.frames] and len(prompt.ids) == work.prompt_tokens
        return rows, prompt.ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "memory"], help="time, memory")
    parser.add_argument("--model", choices=SIZES, default="narrow")
    parser.add_argument("--repeats", type=int, default=3, help="turns of an update")
    parser.add_argument("--step_repeats", type=int, default=2, help="turns of a whole step")
    parser.add_argument("--micro_batch", type=int, help="that of padded rows, in place of a search for the best")
    parser.add_argument("--tiny", action="store_true", help="a tiny shape, to see that it runs")
    options = parser.parse_args()
    work = TINY if options.tiny else VIDEO
    with tempfile.TemporaryDirectory() as model:
        save_model(SIZES[options.model], model)
        print(f"{options.model}, {torch.get_num_threads()} threads. `stock` is --share_prompt false.")
        print(f"  arithmetic: {arithmetic_ratio(work, AutoConfig.from_pretrained(model)):.2f}×", flush=True)
        micro_batch = options.micro_batch or best_micro_batch(model, work)
        if "time" in options.parts:
            warm_up(model)
            padded, shared = VideoContestant(model, work, False, micro_batch), VideoContestant(model, work, True)
            race("update", padded.update, shared.update, options.repeats)
            race("whole step", padded.step, shared.step, options.step_repeats)
        if "memory" in options.parts:
            in_own_process(compare_memory, model, work, micro_batch)


def warm_up(model: str) -> None:
    for shared in (False, True):
        VideoContestant(model, TINY, shared).update()


def best_micro_batch(model: str, work: VideoWorkload) -> int:
    warm_up(model)
    return fastest_micro_batch(lambda _work, _stock, size: VideoContestant(model, work, False, size), work)


def compare_memory(model: str, work: VideoWorkload, micro_batch: int) -> None:
    return_freed_memory()
    warm_up(model)
    padded, shared = peak(VideoContestant(model, work, False, micro_batch)), peak(VideoContestant(model, work, True))
    print(f"  peak MB of an update: stock {padded:.0f}, ours {shared:.0f}", flush=True)


if __name__ == "__main__":
    main()
