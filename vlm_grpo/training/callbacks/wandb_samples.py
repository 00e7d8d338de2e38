"""Tables of completions with their images, for the wandb run that Transformers' own callback opens."""

import math
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from vlm_grpo.records import ScoredGroup
from vlm_grpo.runlog.episodes import transcript
from vlm_grpo.runlog.samples import sample_group
from vlm_grpo.runlog.thumbnails import open_thumbnail

TABLES_PER_RUN = 50  # of training rollouts: wandb keeps every table, each as an artifact
TRAINING_GROUPS = 4
COLUMNS = ["step", "row", "images", "question", "gold", "completion", "answer", "right", "reward", "advantage"]


class WandbSamplesCallback(TrainerCallback):
    def __init__(self) -> None:
        self._next_step = 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._next_step = 0

    def on_rollouts(self, args: Any, state: TrainerState, *_: Any, groups: list[ScoredGroup], **__: Any) -> None:
        step = state.global_step + 1
        if state.is_world_process_zero and step >= self._next_step:
            self._next_step = step + math.ceil(state.max_steps / TABLES_PER_RUN)
            _log_table("samples/train", step, groups[:TRAINING_GROUPS])

    def on_validation_samples(
        self, args: TrainingArguments, state: TrainerState, *_: Any, name: str, groups: list[ScoredGroup], **__: Any
    ) -> None:
        if state.is_world_process_zero:
            _log_table(f"samples/eval_{name}", state.global_step, groups)


def _log_table(key: str, step: int, groups: list[ScoredGroup]) -> None:
    import wandb  # an extra

    if wandb.run is None or not groups:
        return
    names, samples = list(groups[0].rewards), [sample_group(group) for group in groups]
    has_clips = any(group.clips for group in samples)
    has_episodes = any(each.turns for group in samples for each in group.completions)
    more = [*["frames"] * has_clips, *["tool_images", "ending"] * has_episodes]
    table = wandb.Table(columns=[*COLUMNS, *(f"rewards/{name}" for name in names), *more])

    def pictures(thumbnails: list[str]) -> list[Any] | None:
        return [wandb.Image(open_thumbnail(jpeg), file_type="jpg") for jpeg in thumbnails] or None

    for group in samples:
        prompt = [step, group.origin, pictures(group.thumbnails), group.question, group.gold]
        frames = [pictures([jpeg for clip in group.clips for jpeg in clip.thumbnails])] * has_clips
        for each in group.completions:
            scores = [each.total, each.advantage, *(each.rewards.get(name) for name in names)]
            returned = [image.thumbnail for turn in each.turns for result in turn.results for image in result.images]
            episode = [pictures(returned), each.ending] * has_episodes
            text = transcript(each.turns) if each.turns else each.text
            table.add_data(*prompt, text, each.answer, each.right, *scores, *frames, *episode)
    wandb.log({key: table, "train/global_step": step})
