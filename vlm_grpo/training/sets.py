"""The data sets that a trainer is given, as its flags say to read them."""

from collections.abc import Mapping
from typing import Any

from datasets import IterableDataset

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.data import Examples
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.evaluation import ValidationSet, validation_sets
from vlm_grpo.sampling import CurriculumSettings, FrontierCurriculum, PromptSampler, UniformSampler
from vlm_grpo.sampling.stream import InOrder, Stream


def training_rows(dataset: Any, args: VLMGRPOConfig) -> Examples | Stream:
    if dataset is None or isinstance(dataset, Mapping | str):
        raise ConfigError("train_dataset must be one data set, such as vlm_grpo.data.load_rows(PATH) gives.")
    if not isinstance(dataset, IterableDataset):
        if len(dataset) == 0:
            raise DataError("The training set has no rows.")
        return Examples(dataset, args.prompt_style)
    if args.curriculum:
        raise ConfigError("The curriculum picks rows by number, so it needs a Dataset, not an IterableDataset.")
    shuffled = dataset.shuffle(seed=data_seed(args)) if args.shuffle_dataset else dataset
    return Stream(shuffled, args.prompt_style, window=4 * args.prompts_per_rollout)


def prompt_sampler(rows: Examples | Stream, args: VLMGRPOConfig) -> PromptSampler:
    if isinstance(rows, Stream):
        return InOrder()
    if args.curriculum:
        settings = CurriculumSettings.from_dict(args.curriculum_settings or {})  # type: ignore[arg-type]
        return FrontierCurriculum.from_columns(rows.column, data_seed(args), settings)
    multiple_of = args.prompts_per_rollout if args.dataloader_drop_last else 1
    return UniformSampler(len(rows), data_seed(args), args.shuffle_dataset, multiple_of)


def validation_rows(datasets: Any, args: VLMGRPOConfig) -> list[ValidationSet]:
    """A lone data set has the name "", so its metrics are `eval_mean` and so on."""
    named = datasets if isinstance(datasets, Mapping) else {} if datasets is None else {"": datasets}
    examples = {
        name: Examples(list(rows) if isinstance(rows, IterableDataset) else rows, args.prompt_style)
        for name, rows in named.items()
    }
    temperature = args.temperature if args.eval_temperature is None else args.eval_temperature
    samples = args.num_generations_eval or (args.num_generations if temperature else 1)
    return validation_sets(examples, samples, temperature, args.eval_top_p or args.top_p, args.eval_sampling)  # type: ignore[arg-type]


def data_seed(args: VLMGRPOConfig) -> int:
    return args.seed if args.data_seed is None else args.data_seed
