"""flash-linear-attention's kernels against the PyTorch rule. Run it with TRITON_INTERPRET=1 and their folder."""

import sys
from functools import partial

import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule
from triton.runtime.autotuner import Autotuner

from vlm_grpo.packing import delta_rule, kernels


class Index(int):
    """Compiled, a loop's variable is a tensor. Interpreted, it is an integer."""

    def to(self, dtype):
        return self


if __name__ == "__main__":
    # There is no GPU to time a kernel's variants on, so the first is taken.
    Autotuner._bench = lambda *_, **__: [1.0, 1.0, 1.0]
    Autotuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()
    sys.path.insert(0, sys.argv[1])  # only now that Transformers has chosen its own rule
    from fla.backends import TileLangBackend
    from fla.ops.common import chunk_delta_h

    assert not TileLangBackend().is_enabled()
    chunk_delta_h.range = lambda *bounds: map(Index, range(*map(int, bounds)))
    kernels.TOLERANCE = 1e-5
    slow = partial(delta_rule.padded_rule, torch_chunk_gated_delta_rule.__wrapped__)
    fast = partial(delta_rule.varlen_rule, delta_rule._fla_kernel, None)
    sys.exit(delta_rule.rule_disagreement(fast, slow, torch.device("cpu"), torch.float32, (2, 4, 16, 32)))
