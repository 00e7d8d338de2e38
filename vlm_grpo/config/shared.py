"""The flags that `train` and `sft` have in common. Some are Transformers' or TRL's, declared again with our rules."""

from dataclasses import dataclass

from vlm_grpo.data.prompts import LimitFlags, PromptFlags
from vlm_grpo.flags import FIXED, HARMLESS, IGNORED, SCREENS, at_least, flag


@dataclass
class ModelFlags:
    model_name_or_path: str | None = flag(
        None, "A Hub name, a model's folder, or the folder of a LoRA adapter.", on_resume=HARMLESS
    )
    use_peft: bool = flag(False, "Train a LoRA adapter. See also --lora_r and --lora_target_modules.")


@dataclass
class SharedFlags(PromptFlags, LimitFlags):
    output_dir: str = flag(None, "The folder for the model, the checkpoints and the report.", on_resume=HARMLESS)
    gradient_accumulation_steps: int = flag(1, "Micro-batches per update.", at_least(1), HARMLESS)
    num_train_epochs: float = flag(3.0, "Passes over the data.", on_resume=HARMLESS)
    max_steps: int = flag(-1, "Updates to make. If above 0, it overrides num_train_epochs.", on_resume=HARMLESS)
    freeze_vision_tower: bool = flag(
        False, "Train the language model only. GRPO then encodes each image once.", on_resume=FIXED
    )
    deepspeed: dict | str | None = flag(
        None, "Shard the model, under a launcher: zero2, zero3, zero3_offload or a JSON file.", on_resume=HARMLESS
    )
    logging_steps: float = flag(1, "Log every this many updates.", on_resume=HARMLESS)
    save_steps: float = flag(500, "Save a checkpoint every this many updates.", on_resume=HARMLESS)
    report_to: None | str | list[str] = flag(
        "none", "A tracker such as wandb, mlflow or tensorboard.", on_resume=HARMLESS
    )
    resume_from_checkpoint: str | None = flag(
        None, "A checkpoint's folder, or `auto` for the newest complete one.", on_resume=IGNORED
    )
    overwrite_output_dir: bool = flag(
        False, "Replace an earlier run in output_dir, its checkpoints included.", on_resume=IGNORED
    )

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed  # type: ignore[attr-defined]


@dataclass
class SFTFlags(SharedFlags):
    per_device_train_batch_size: int = flag(8, "Rows per device in one micro-batch.", at_least(1), HARMLESS)
    learning_rate: float = flag(2e-5, "The peak learning rate.", at_least(0), HARMLESS)
    max_length: int | None = flag(
        None, "The most tokens in a prompt plus its answer. A longer row is an error.", at_least(1), SCREENS
    )
