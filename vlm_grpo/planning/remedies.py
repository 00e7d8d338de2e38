"""Flags with which a run fits, chosen to change what it learns as little as possible."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from vlm_grpo.planning.layouts import Accepts, Layout, combined, fastest
from vlm_grpo.planning.model import LORA_RANK

SHORTEST_LIMIT = 256  # tokens of a completion
HARM = {"freeze_vision_tower": 1, "use_peft": 2, "load_in_4bit": 20}
HARM_OF_HALVING = 3  # the limit on completions


def remedy(starts: Sequence[Layout], accepts: Accepts) -> Layout | None:
    """The fastest layout of the mildest change that leaves a margin, or failing that of one that fits."""

    def harm(layout: Layout) -> int:
        halvings = starts[0].run.lengths.completion // layout.run.lengths.completion - 1
        return sum(HARM.get(name, 0) for name in layout.flags) + HARM_OF_HALVING * halvings

    changes, tight = combined(starts, _lora, _frozen_tower, _four_bits, _completions), None
    for level in sorted({harm(change) for change in changes}):
        best = fastest([change for change in changes if harm(change) == level], accepts)
        if best and best.memory.fits_well:
            return best
        tight = tight or (best if best and best.memory.fits else None)
    return tight


def _lora(layout: Layout) -> Iterator[Layout]:
    if not (model := layout.run.model).adapter:
        flags = {"use_peft": True, "lora_r": LORA_RANK, "lora_target_modules": "all-linear"}
        with suppress(ValueError):  # a model of the user's own may not be built from its config
            yield layout.changed({"model": model.with_lora}, **flags)


def _frozen_tower(layout: Layout) -> Iterator[Layout]:
    if (model := layout.run.model).trainable_tower:
        yield layout.changed({"model": model.with_frozen_tower()}, freeze_vision_tower=True)


def _four_bits(layout: Layout) -> Iterator[Layout]:
    """The last resort, since it changes the frozen weights. ZeRO-3 cannot shard them."""
    run = layout.run
    if run.on_gpu and run.model.adapter and not run.quantized_bits and run.stage < 3:
        yield layout.changed({"quantized_bits": 4}, load_in_4bit=True)


def _completions(layout: Layout) -> Iterator[Layout]:
    lengths = layout.run.lengths
    for limit in (lengths.completion // divisor for divisor in (2, 4, 8)):
        if limit >= SHORTEST_LIMIT:
            yield layout.changed({"lengths": replace(lengths, completion=limit)}, max_completion_length=limit)
