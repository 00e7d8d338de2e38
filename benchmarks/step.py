"""An update and a whole step against stock GRPOTrainer at its best micro-batch size: python -m benchmarks.step"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import torch
from transformers import AutoConfig

from benchmarks.contestants import Contestant
from benchmarks.memory import in_own_process, keep_freed_memory, peak_megabytes, return_freed_memory
from benchmarks.workloads import MODELS, WORKLOADS, Workload, arithmetic_ratio
from tests import tiny


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--model", choices=MODELS, default="small")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--updates_only", action="store_true", help="leave out whole steps and memory")
    parser.add_argument("--micro_batch", type=int, help="stock's, in place of a search for the best")
    options = parser.parse_args()
    size = MODELS[options.model]
    print(f"{options.model}, {torch.get_num_threads()} threads. Ratios are stock's seconds over ours: median (range).")
    with tempfile.TemporaryDirectory() as model:
        tiny.save(size.kind, model, text=size.text, vision=size.vision)
        for name in options.workloads:
            work = WORKLOADS[name]
            print(f"\n{name}: arithmetic {arithmetic_ratio(work, AutoConfig.from_pretrained(model)):.2f}×", flush=True)
            # A process each, so that no part finds the allocator as another set it, or the GPU full.
            micro_batch = options.micro_batch or in_own_process(best_micro_batch, model, work)
            in_own_process(compare_time, model, work, micro_batch, options.repeats, not options.updates_only, None)
            if not options.updates_only and (budget := in_own_process(compare_memory, model, work, micro_batch)):
                in_own_process(compare_time, model, work, micro_batch, options.repeats, False, budget)


def compare_time(model: str, work: Workload, micro_batch: int, repeats: int, steps: bool, budget: int | None) -> None:
    keep_freed_memory()
    warm_up(model, work)
    stock = Contestant(model, work, True, micro_batch)
    ours = Contestant(model, work, False, max_tokens_per_micro_batch=budget)
    race(f"update with a budget of {budget}" if budget else "update", stock.update, ours.update, repeats)
    if steps:
        race("whole step", stock.step, ours.step, repeats)


def warm_up(model: str, work: Workload) -> None:
    Contestant(model, replace(work, completions=2, mean_length=10), True).update()


def best_micro_batch(model: str, work: Workload) -> int:
    keep_freed_memory()
    warm_up(model, work)
    sizes = [size for size in sorted({1, 2, work.completions}) if work.completions % size == 0]
    seconds = {size: Contestant(model, work, True, size).update() for size in sizes}
    print("  stock's update by micro-batch size:", ", ".join(f"{n}: {s:.1f} s" for n, s in seconds.items()), flush=True)
    return min(sizes, key=seconds.__getitem__)


def compare_memory(model: str, work: Workload, micro_batch: int) -> int | None:
    """If a whole group takes more memory than stock, the largest token budget that does not, or else the least."""
    return_freed_memory()
    warm_up(model, work)
    limit = peak(Contestant(model, work, True, micro_batch))
    found = peak(Contestant(model, work, False))
    print(f"  peak MB of an update: stock {limit:.0f}, ours {found:.0f}", flush=True)
    budget = None
    for parts in sorted({2, 3, work.completions}):
        if found <= limit:
            break
        budget = work.prompt_tokens + max(max(work.lengths), int(1.2 * sum(work.lengths) / parts))
        found = peak(Contestant(model, work, False, max_tokens_per_micro_batch=budget))
        print(f"  with a budget of {budget}: {found:.0f}", flush=True)
    return budget


def peak(contestant: Contestant) -> float:
    contestant.make_resident()
    return peak_megabytes(contestant.update)


def race(label: str, stock: Callable[[], float], ours: Callable[[], float], repeats: int) -> None:
    """They take turns, and each turn gives one ratio."""
    theirs, own = zip(*((stock(), ours()) for _ in range(repeats)), strict=True)
    ratios = [slow / fast for slow, fast in zip(theirs, own, strict=True)]
    spread = f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
    print(f"  {label}: {spread}; stock {median(theirs):.2f} s, ours {median(own):.2f} s", flush=True)


if __name__ == "__main__":
    main()
