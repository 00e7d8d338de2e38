"""Data sets as people have them, read into `Example` rows. The manual is docs/data.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vlm_grpo.data.arguments import DataArguments
from vlm_grpo.data.prompts import PromptStyle

if TYPE_CHECKING:
    from vlm_grpo.data.examples import Examples, read_example, worked_answer
    from vlm_grpo.data.load import load_eval_sets, load_rows, load_train_set
    from vlm_grpo.data.screening import drop_bad_rows
    from vlm_grpo.data.store.parquet import write_parquet

__all__ = ["DataArguments", "Examples", "PromptStyle", "read_example", "worked_answer"]
__all__ += ["drop_bad_rows", "load_eval_sets", "load_rows", "load_train_set", "write_parquet"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `score` and `--help` do not wait for `datasets`."""
    for home in ("examples", "screening", "load", "store.parquet") if name in __all__ else ():
        if hasattr(module := import_module(f"{__name__}.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
