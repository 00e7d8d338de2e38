"""From the flags of `vlm-grpo train` to a trainer."""

from dataclasses import asdict, dataclass

from datasets import Dataset
from trl import ModelConfig

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.config.shared import ModelFlags
from vlm_grpo.config.tasks import TaskEntry, for_task, named_for_task
from vlm_grpo.config.train import RewardArguments
from vlm_grpo.data import DataArguments
from vlm_grpo.data.load import train_meanings
from vlm_grpo.data.prompts import PromptFlags
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import Family
from vlm_grpo.flags import FIXED, declared_in, flag, flags_of
from vlm_grpo.rewards import RewardFlags, Scorer
from vlm_grpo.rewards.registry import resolve_rewards
from vlm_grpo.rewards.scorer import check_reward_flags
from vlm_grpo.tasks import Task
from vlm_grpo.tools import Toolbox
from vlm_grpo.tools.loading import OFF
from vlm_grpo.training.defaults import choose_dtype
from vlm_grpo.training.frozen import teacher_family
from vlm_grpo.training.inputs import RowLoader, model_keywords, open_family
from vlm_grpo.training.trainer import VLMGRPOTrainer


@dataclass
class ModelArguments(ModelFlags, ModelConfig):
    dtype: str | None = flag(
        None,
        "Of the weights as they are loaded (default: float32, or bfloat16 under an adapter on a GPU).",
        on_resume=FIXED,
        choices=["auto", "bfloat16", "float16", "float32"],
    )
    lora_dropout: float = flag(0.0, "LoRA's dropout. Above 0, the trained policy differs from the sampling one.")


FLAG_GROUPS = (ModelArguments, DataArguments, RewardArguments, VLMGRPOConfig)


def build_trainer(
    model: ModelConfig, data: DataArguments, rewards: RewardArguments, args: VLMGRPOConfig
) -> VLMGRPOTrainer:
    ranks = Ranks(args.ddp_timeout)
    with ranks.together():
        toolbox = Toolbox.of(args)
        if rewards.tasks and data.dataset_name:
            raise ConfigError("The recipe has tasks, and each has its own data. Drop the other dataset_name.")
        scorers = {}
        for entry in rewards.tasks or [{}]:
            funcs, weights = for_task(rewards, entry).reward_funcs, entry.get("reward_weights", args.reward_weights)
            flags = for_task(flags_of(RewardFlags, args), entry)
            if funcs != [OFF]:
                funcs = resolve_rewards(*toolbox.with_rewards(funcs, weights))
                scorers[entry.get("name", "")] = check_reward_flags(funcs, flags)
    family = open_family(model, args, ranks)
    choose_dtype(model, args)
    toolbox.attach(family)  # the tools' descriptions count towards a prompt's length
    if args.teacher_model_name_or_path:
        teacher_family(args.teacher_model_name_or_path, family, args)
    train_set, validation = _load_data(data, rewards.tasks, scorers, args, family, ranks)
    with model_keywords(model, args) as keywords:
        trainer = VLMGRPOTrainer(
            reward_funcs=rewards.reward_funcs,
            tools=toolbox,
            args=args,
            train_dataset=train_set,
            eval_dataset=validation or None,
            processing_class=family.processor,
            **keywords,
        )
    sources = [for_task(data, entry) for entry in rewards.tasks or [{}]]
    meanings = {key: value for each in sources if each.dataset_name for key, value in train_meanings(each).items()}
    trainer.run_flags = asdict(model) | asdict(data) | asdict(rewards) | {"gold_meanings": meanings}
    return trainer


def _load_data(
    data: DataArguments,
    entries: list[TaskEntry],
    scorers: dict[str, Scorer],
    args: VLMGRPOConfig,
    family: Family,
    ranks: Ranks,
) -> tuple[Dataset | list[Task], list[Task]]:
    """The training set or its tasks, and the validation sets."""
    tasks, validation = [], []
    for entry in entries:
        style = for_task(flags_of(PromptFlags, args), entry).prompt_style
        loader = RowLoader(for_task(data, entry), style, family.encode, ranks, scorers.get(entry["name"]))
        reward_flags = {name: value for name, value in entry.items() if name in declared_in([RewardFlags])}
        own = (entry.get("reward_funcs"), style, entry.get("reward_weights"), reward_flags)
        tasks.append(Task(entry["name"], loader.training_set(), entry.get("weight", 1), *own))
        sets = named_for_task(loader.validation_sets(), entry)
        validation += [Task(name, rows) for name, rows in sets.items()]
    loader = RowLoader(data, args.prompt_style, family.encode, ranks, scorers.get(""))
    train_set = tasks or loader.training_set()
    return train_set, validation + [Task(name, rows) for name, rows in loader.validation_sets().items()]
