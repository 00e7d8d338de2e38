"""Train a model with GRPO."""

from vlm_grpo.cli.help import answer_help
from vlm_grpo.config.inherited import rule_of
from vlm_grpo.config.train import RewardArguments, TrainFlags
from vlm_grpo.imports import heavy_imports

PROG = "vlm-grpo train"
SHOWN = """
    model_name_or_path dataset_name eval_dataset_name output_dir reward_funcs reward_weights tools environment
    system_prompt question_template max_prompt_length max_completion_length max_pixels skip_bad_rows num_generations
    temperature per_device_train_batch_size gradient_accumulation_steps max_tokens_per_micro_batch learning_rate beta
    num_train_epochs max_steps freeze_vision_tower use_peft deepspeed use_vllm vllm_mode overlap_rollouts max_staleness
    save_steps resume_from_checkpoint report_to
"""


def main(argv: list[str]) -> int:
    answer_help(PROG, __doc__, argv, SHOWN, RewardArguments, TrainFlags)
    with heavy_imports():
        from vlm_grpo.cli.trainers import parse_flags, run_and_report
        from vlm_grpo.training.build import FLAG_GROUPS, build_trainer

    flags = parse_flags(PROG, FLAG_GROUPS, argv, first=SHOWN.split(), refused=lambda name: rule_of(name).unsupported)
    return run_and_report(lambda: build_trainer(*flags), lambda trainer: trainer.save_model(), flags[-1])
