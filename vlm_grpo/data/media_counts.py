"""The most images and videos in a row, which size an engine."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from vlm_grpo.data.video_counts import video_counts

UNKNOWN_IMAGE_COUNT = 16  # what the engine is sized for where the rows cannot be counted beforehand


def most_images(*datasets: Any, unknown: int = UNKNOWN_IMAGE_COUNT) -> int:
    """The most images in any row, without reading one. `unknown` stands for rows that cannot be counted."""
    counts = [1]
    for dataset in datasets:
        if isinstance(dataset, Mapping):
            counts.append(most_images(*dataset.values(), unknown=unknown))
        elif isinstance(dataset, Dataset) and (names := {"images", "image"} & set(dataset.column_names)):
            columns = [dataset.data[name] for name in names]
            lists = [column for column in columns if isinstance(column.type, pa.ListType | pa.LargeListType)]
            counts += [pc.max(pc.list_value_length(column)).as_py() or 0 for column in lists]
        elif dataset is not None:
            counts.append(unknown)
    return max(counts)


def most_videos(*datasets: Any) -> int:
    """The most videos in any row, without opening one. 0 if there are none."""
    sets = (each for it in datasets if it is not None for each in (it.values() if isinstance(it, Mapping) else [it]))
    return max((count for rows in sets for count in video_counts(rows)), default=0)
