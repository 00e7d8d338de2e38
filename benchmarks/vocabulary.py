"""Peak memory with a 151,936-token vocabulary as completions grow: python -m benchmarks.vocabulary"""

import tempfile

from benchmarks.contestants import Contestant
from benchmarks.memory import return_freed_memory
from benchmarks.step import peak
from benchmarks.workloads import Workload
from tests import tiny

VOCABULARY, BUDGET, GROUP = 151_936, 600, 4


def main() -> None:
    return_freed_memory()
    print(f"Peak MB of an update of {GROUP} completions. Ours has a budget of {BUDGET} tokens; stock, micro-batch 1.")
    with tempfile.TemporaryDirectory() as model:
        tiny.save("qwen2_vl", model, text={"vocab_size": VOCABULARY})
        Contestant(model, Workload(145, (), 2, 10), False).update()  # warms the process up
        for length in (85, 170, 340):
            work = Workload(145, (), GROUP, length)
            ours = peak(Contestant(model, work, False, max_tokens_per_micro_batch=BUDGET))
            stock = peak(Contestant(model, work, True, 1))
            logits = sum(work.lengths) * VOCABULARY * 4 / 1e6
            print(f"  mean length {length}: ours {ours:.0f}, stock {stock:.0f}; the logits alone would be {logits:.0f}")


if __name__ == "__main__":
    main()
