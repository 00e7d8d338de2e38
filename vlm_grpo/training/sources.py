"""The data sets that a trainer is given, as rows that can be asked for by number."""

import threading
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, IterableDataset

from vlm_grpo.data import Examples, PromptStyle, read_example
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.evaluation import ValidationSet, validation_sets
from vlm_grpo.records import Example
from vlm_grpo.sampling import CurriculumSettings, FrontierCurriculum, PromptSampler, UniformSampler
from vlm_grpo.training.config import VLMGRPOConfig

UNKNOWN_IMAGE_COUNT = 16  # what the engine is sized for where the rows cannot be counted beforehand


class Stream:
    """An `IterableDataset`, read over and over. Row i is the i-th that it yields, so a resume can find it again."""

    def __init__(self, dataset: IterableDataset, style: PromptStyle, window: int) -> None:
        self.dataset, self.style, self.window = dataset, style, window
        self._lock = threading.Lock()
        self._recent: dict[int, dict[str, Any]] = {}
        self._rows = enumerate(self._for_ever())

    def __getitem__(self, index: int) -> Example:
        with self._lock:
            if index < min(self._recent, default=0):
                self._recent, self._rows = {}, enumerate(self._for_ever())
            while index not in self._recent:
                number, self._recent[number] = next(self._rows)
                self._recent.pop(number - self.window, None)
            row = self._recent[index]
        return read_example(row, index, self.style)

    def _for_ever(self) -> Iterator[dict[str, Any]]:
        for epoch in count():
            self.dataset.set_epoch(epoch)
            row = None
            for row in self.dataset:
                yield row
            if row is None:
                raise DataError("The training set has no rows.")


class InOrder(UniformSampler):
    """0, 1, 2 and so on, for a stream."""

    def __init__(self) -> None:
        super().__init__(rows=1, seed=0)

    def draw(self, count: int) -> list[int]:
        self.drawn += count
        return list(range(self.drawn - count, self.drawn))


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
    return UniformSampler(len(rows), data_seed(args), args.shuffle_dataset)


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


def most_images(*datasets: Any) -> int:
    """The most images in any row, without reading one."""
    counts = [1]
    for dataset in datasets:
        if isinstance(dataset, Mapping):
            counts.append(most_images(*dataset.values()))
        elif isinstance(dataset, Dataset) and (names := {"images", "image"} & set(dataset.column_names)):
            columns = [dataset.data[name] for name in names]
            lists = [column for column in columns if isinstance(column.type, pa.ListType | pa.LargeListType)]
            counts += [pc.max(pc.list_value_length(column)).as_py() or 0 for column in lists]
        elif dataset is not None:
            counts.append(UNKNOWN_IMAGE_COUNT)
    return max(counts)


def data_seed(args: VLMGRPOConfig) -> int:
    return args.seed if args.data_seed is None else args.data_seed
