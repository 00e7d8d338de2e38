"""The shared-prompt pass against padded rows, for parity and speed: python -m benchmarks.packing

On a GPU it runs in bf16; on a CPU, in float32. It exits with 1 if parity fails or a kernel is rejected.
"""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads import MODELS, WORKLOADS, ModelSize, Workload, arithmetic_ratio
from tests import tiny
from vlm_grpo.families import Family, load_family
from vlm_grpo.families.layers import torch_delta_rule
from vlm_grpo.packing.attention import kernel_for, ragged_sdpa
from vlm_grpo.packing.delta_rule import rule_for, varlen_rule
from vlm_grpo.packing.hooks import segmented_tower, shared_prompt
from vlm_grpo.packing.layout import PackedLayout, Piece, pack
from vlm_grpo.packing.logps import padded_rows
from vlm_grpo.packing.windows import window_kernel_for
from vlm_grpo.records import Completion

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
TEXT_TOKENS = 250  # the ids below this stand for text

Pass = Callable[[Any, Family, Piece], Tensor]
Outcome = tuple[list[Tensor], list[Tensor]]  # the log-probs, and the gradients


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--model", choices=MODELS, default="small")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    model, family = build_model(MODELS[options.model])
    verdicts = [compare(name, model, family, WORKLOADS[name], options.repeats) for name in options.workloads]
    return 0 if has_kernels(model, family) and all(verdicts) else 1


def has_kernels(model: Any, family: Family) -> bool:
    """Training would go on with a slower path, after a warning that gives the reason."""
    layers, dtype = family.layers(model), model.dtype
    head_size, net = layers[-1].attention.head_dim, layers[0].delta_net
    accepted = {
        f"the flash kernel for heads of size {size}": kernel_for(DEVICE, dtype, size) is not None
        for size in (head_size, model.get_encoder("image").blocks[0].attn.head_dim)
    }
    if DEVICE.type == "cuda":
        accepted["the flash kernel's sliding window"] = window_kernel_for(DEVICE, dtype, head_size) is not None
    if net and find_spec("fla"):
        accepted["flash-linear-attention"] = getattr(rule_for(net, DEVICE, dtype), "func", None) is varlen_rule
    elif net:
        print("flash-linear-attention is not installed, so only the delta rule in PyTorch is checked.")
    for kernel in (kernel for kernel, works in accepted.items() if not works):
        print(f"FAILED: {kernel} was rejected in {dtype}.")
    return all(accepted.values())


def compare(name: str, model: Any, family: Family, work: Workload, repeats: int) -> bool:
    """In bf16 both passes are inexact, so the shared one must be about as close to float32 as padded rows are."""
    piece, dtype = random_group(family, work), model.dtype

    def outcome(run: Pass) -> Outcome:
        policy_logps = run(model, family, piece)
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        model.zero_grad()  # or a change of the model's dtype would change them too
        return [policy_logps], gradients

    def seconds(run: Pass) -> float:
        start = time.perf_counter()
        run(model, family, piece).cpu()  # waits for the GPU
        return time.perf_counter() - start

    with ragged_sdpa():
        with _without_fla(family.layers(model.float())[0].delta_net):
            exact = outcome(padded)
        model.to(dtype)
        ours, theirs = (distances(outcome(run), exact) for run in (shared, padded))
        ratios = [seconds(padded) / seconds(shared) for _ in range(repeats)]
    agrees = all(own <= max(1e-4, 2 * other) for own, other in zip(ours, theirs, strict=True))
    print(
        f"{name}: parity in {dtype} {'holds' if agrees else 'FAILS'}. Relative error of log-probs and gradient: "
        f"shared {ours[0]:.1e}, {ours[1]:.1e}; padded {theirs[0]:.1e}, {theirs[1]:.1e}. Forward and backward "
        f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f}) as fast as one batch of padded rows; "
        f"arithmetic {arithmetic_ratio(work, model.config):.2f}×.",
        flush=True,
    )
    return agrees


def _without_fla(net: Any) -> AbstractContextManager[Any]:
    """Where it is installed, Transformers uses its kernel, which is not meant for float32."""
    if net is None:
        return nullcontext()
    return patch(f"{type(net).__module__}.torch_chunk_gated_delta_rule", torch_delta_rule(net))


def build_model(size: ModelSize, dtype: torch.dtype = DTYPE) -> tuple[Any, Family]:
    with DEVICE:
        model, processor = tiny.build(size.kind, size.text, size.vision)
    model.to(dtype).gradient_checkpointing_enable()  # rounded now, so that float32 holds the same weights
    return model.train(), load_family(model.config, processor)


def random_group(family: Family, work: Workload) -> Piece:
    images = [tiny.noise_image(number, size) for number, size in enumerate(work.images)]
    letters = work.prompt_tokens - len(family.encode(tiny.example("", images)).ids)  # each is one token
    prompt = family.encode(tiny.example("".join(map(chr, torch.randint(97, 123, (letters,)).tolist())), images))
    written = [torch.randint(TEXT_TOKENS, (length,)).tolist() for length in work.lengths]
    return Piece(prompt, [Completion.of(ids, None, truncated=False) for ids in written])


def shared(model: Any, family: Family, piece: Piece) -> Tensor:
    row = pack([piece], DEVICE)
    with segmented_tower(model, family), shared_prompt(model, PackedLayout.of([piece])) as attender:
        inputs = {"position_ids": family.position_ids(row.positions), **family.image_inputs([piece.prompt], DEVICE)}
        hidden = model.model(row.input_ids, use_cache=False, attender=attender, **inputs).last_hidden_state
        return backward(model, hidden[0], row.targets[0])


def padded(model: Any, family: Family, piece: Piece) -> Tensor:
    inputs = padded_rows(family, [(piece.prompt, row) for row in piece.rows], device=DEVICE)
    labels = inputs.pop("labels")[:, 1:]
    hidden = model.model(**inputs, use_cache=False).last_hidden_state[:, :-1]
    return backward(model, hidden[labels >= 0], labels[labels >= 0])


def backward(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    def head(states: Tensor, ids: Tensor) -> Tensor:
        return model.lm_head(states).float().log_softmax(-1).gather(1, ids[:, None])[:, 0]

    chunks = zip(hidden.split(1024), targets.split(1024), strict=True)
    policy_logps = torch.cat([checkpoint(head, *chunk, use_reentrant=False) for chunk in chunks])
    model.zero_grad()
    (policy_logps * torch.linspace(-1, 1, len(targets), device=DEVICE)).mean().backward()
    return policy_logps.detach()


def distances(found: Outcome, wanted: Outcome) -> list[float]:
    def relative(ours: list[Tensor], theirs: list[Tensor]) -> float:
        error = sum(float((a.float() - b).square().sum()) for a, b in zip(ours, theirs, strict=True))
        return (error / sum(float(b.square().sum()) for b in theirs)) ** 0.5

    return list(map(relative, found, wanted))


if __name__ == "__main__":
    sys.exit(main())
