"""Tables of completions with their images, for the wandb run that Transformers' own callback opens."""

import base64
import io
import math

from PIL import Image
from transformers import TrainerCallback, TrainerState
from trl.trainer.utils import redact_secrets

from vlm_grpo.records import ScoredGroup
from vlm_grpo.runlog.samples import Record, sample_group

TABLES_PER_RUN = 50  # of training rollouts: wandb keeps every table, each as an artifact
TRAINING_GROUPS = 4


class WandbSamplesCallback(TrainerCallback):
    def on_train_begin(self, *_: object, **__: object) -> None:
        self._next_step = 0

    def on_rollouts(self, _: object, state: TrainerState, *__: object, groups: list[ScoredGroup]) -> None:
        step = state.global_step + 1
        if state.is_world_process_zero and step >= self._next_step:
            self._next_step = step + math.ceil(state.max_steps / TABLES_PER_RUN)
            _log_table("samples/train", step, groups[:TRAINING_GROUPS])

    def on_validation_samples(
        self, _: object, state: TrainerState, *__: object, name: str, groups: list[ScoredGroup], rows: int
    ) -> None:
        _log_table(f"samples/eval_{name}", state.global_step, groups)


def _log_table(key: str, step: int, groups: list[ScoredGroup]) -> None:
    import wandb  # an extra

    if wandb.run is None or not groups:
        return

    def pictures(thumbnails: list[str]) -> list[wandb.Image] | None:
        images = (Image.open(io.BytesIO(base64.b64decode(jpeg))) for jpeg in thumbnails)
        return [wandb.Image(image, file_type="jpg") for image in images] or None

    rows = []
    for group in (sample_group(each, redact_secrets) for each in groups):
        prompt = {"step": step, "row": group["origin"], "images": pictures(group["thumbnails"])}
        prompt |= {"question": group["question"], "gold": group["gold"]}
        if group["clips"]:
            prompt["frames"] = pictures([jpeg for clip in group["clips"] for jpeg in clip["thumbnails"]])
        for each in group["completions"]:
            row = prompt | {"completion": transcript(each["turns"]) or each["text"]}
            row |= {"answer": each["answer"], "right": each["right"], "reward": each["total"]}
            row |= {"advantage": each["advantage"]} | {f"rewards/{name}": it for name, it in each["rewards"].items()}
            if each["turns"]:
                returned = [image for turn in each["turns"] for result in turn["results"] for image in result["images"]]
                row |= {"tool_images": pictures([image["thumbnail"] for image in returned]), "ending": each["ending"]}
            rows.append(row)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = wandb.Table(columns=columns, data=[[row.get(name) for name in columns] for row in rows])
    wandb.log({key: table, "train/global_step": step})


def transcript(turns: list[Record]) -> str:
    """An episode as one text, with each result on a line that names its tool."""
    lines = []
    for turn in turns:
        lines += [] if turn["text"] is None else [turn["text"]]
        for result in turn["results"]:
            label = f"[{result['tool'] or 'environment'}{' failed' * result['failed']}]"
            lines.append(" ".join(filter(None, [label, *["[image]"] * len(result["images"]), result["text"]])))
    return "\n".join(lines)
