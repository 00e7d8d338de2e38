"""Train a model on worked answers or recorded episodes, as a warm start for GRPO."""

from vlm_grpo.cli.help import answer_help
from vlm_grpo.config.shared import SFTFlags
from vlm_grpo.imports import heavy_imports

PROG = "vlm-grpo sft"
SHOWN = """
    model_name_or_path dataset_name eval_dataset_name output_dir system_prompt question_template max_prompt_length
    max_length max_pixels skip_bad_rows per_device_train_batch_size gradient_accumulation_steps learning_rate
    num_train_epochs max_steps freeze_vision_tower use_peft deepspeed save_steps resume_from_checkpoint report_to
"""


def main(argv: list[str]) -> int:
    answer_help(PROG, __doc__, argv, SHOWN, SFTFlags)
    with heavy_imports():
        from vlm_grpo.cli.trainers import parse_flags, run_and_report
        from vlm_grpo.training.sft.build import FLAG_GROUPS, build_trainer, save_merged
        from vlm_grpo.training.sft.config import FIXED_FLAGS

    refused = {name: reason for name, (_, reason) in FIXED_FLAGS.items()}
    flags = parse_flags(PROG, FLAG_GROUPS, argv, first=SHOWN.split(), refused=refused.get)
    return run_and_report(lambda: build_trainer(*flags), save_merged, flags[-1])
