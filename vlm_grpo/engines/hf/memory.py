"""What the model remembers of the tokens that it has read, and how it reads more after them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vlm_grpo.families import Family
from vlm_grpo.packing.delta_net import convolve, grouped_heads, own_recurrence
from vlm_grpo.packing.delta_rule import rule_for
from vlm_grpo.packing.features import cache_features, lacking_features
from vlm_grpo.packing.hooks import own_attention
from vlm_grpo.packing.kernels import Segments
from vlm_grpo.packing.layout import PackedLayout, runs_of
from vlm_grpo.packing.windows import attend_in, attend_segments
from vlm_grpo.records import Prompt, Span

PREFILL_TOKENS = 4096  # tokens prefilled together
SEEN_TOKENS = 4 * PREFILL_TOKENS  # and the most that they look back on, since those keys are copied


@dataclass(eq=False)
class CachedState:
    """Of a prefix, or of an episode's own tokens after one. Both fields are by layer, and empty with no tokens."""

    length: int = 0
    keys: dict[int, list[Tensor]] = field(default_factory=dict)  # keys and values, [H, length, D]
    nets: dict[int, list[Tensor]] = field(default_factory=dict)  # the convolution's last inputs, and the state


class CacheRead(NamedTuple):
    """Tokens that follow `prefix` and `memory`, and are to be added to `memory`."""

    prefix: CachedState
    memory: CachedState
    ids: list[int]
    positions: Tensor  # [A, tokens]
    spans: list[Span]  # those whose images are among the tokens

    @property
    def seen(self) -> int:
        return self.prefix.length + self.memory.length + len(self.ids)


def prefix_of(prompt: Prompt, into: CachedState) -> CacheRead:
    """The last token is left for the first step of decoding."""
    return CacheRead(CachedState(), into, prompt.ids[:-1], prompt.positions[:, :-1], prompt.spans)


def read(model: PreTrainedModel, family: Family, readings: Sequence[CacheRead], frozen_tower: bool) -> None:
    if frozen_tower:
        cache_features(model, family, lacking_features([span for reading in readings for span in reading.spans]))
    for batch in _batches([reading for reading in readings if reading.ids]):
        reader = _Reader(model, family, batch)
        ids = torch.tensor([[token for reading in batch for token in reading.ids]], device=model.device)
        positions = torch.cat([reading.positions for reading in batch], dim=1)[:, None].to(model.device)
        with own_attention(model), own_recurrence(reader.layers, reader.recur):
            model(
                input_ids=family.model_ids(ids),
                position_ids=family.position_ids(positions),
                **family.image_inputs([span for reading in batch for span in reading.spans], model.device),
                attender=reader.attend,
                use_cache=False,
                logits_to_keep=1,
            )
        for reading in batch:
            reading.memory.length += len(reading.ids)


def net_memory(net: Any, prefix: CachedState, memory: CachedState) -> list[Tensor]:
    """Where a delta net stands after both, [lead-in, W] and [H, K, V]."""
    if found := memory.nets.get(net.layer_idx) or prefix.nets.get(net.layer_idx):
        return found
    inputs = net.conv1d.weight.new_zeros(net.conv_kernel_size - 1, net.conv_dim)
    return [inputs, inputs.new_zeros(net.num_v_heads, net.head_k_dim, net.head_v_dim, dtype=torch.float32)]


def _batches(readings: Sequence[CacheRead]) -> Iterator[list[CacheRead]]:
    batch: list[CacheRead] = []
    for reading in readings:
        both = [*batch, reading]
        if batch and (sum(len(r.ids) for r in both) > PREFILL_TOKENS or sum(r.seen for r in both) > SEEN_TOKENS):
            yield batch
            both = [reading]
        batch = both
    if batch:
        yield batch


class _Reader:
    """The attention and the recurrence for one packed row of readings."""

    def __init__(self, model: PreTrainedModel, family: Family, readings: Sequence[CacheRead]) -> None:
        self.layers, self.readings = family.layers(model), readings
        self.lengths = tuple(len(reading.ids) for reading in readings)
        self.seen = tuple(reading.seen for reading in readings)
        image_ids = family.whole_image_ids
        self.images = tuple(runs_of(reading.ids, image_ids) for reading in readings) if image_ids else ()

    def attend(self, number: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        for reading, *new in zip(self.readings, key.split(self.lengths), value.split(self.lengths), strict=True):
            new = [part.transpose(0, 1) for part in new]
            old = reading.memory.keys.get(number) or [part[:, :0] for part in new]
            reading.memory.keys[number] = [torch.cat(pair, dim=1) for pair in zip(old, new, strict=True)]
        layer = self.layers[number]
        if self.seen == self.lengths:  # prefixes, which take the causal kernel with no mask
            layout = PackedLayout(self.lengths, ((),) * len(self.lengths), self.images)
            return attend_in(layer, layout, query, key, value, scale)
        held = [memory.keys[number] for r in self.readings for memory in (r.prefix, r.memory) if number in memory.keys]
        keys, values = (torch.cat([pair[n].transpose(0, 1) for pair in held]).to(value.dtype) for n in range(2))
        images = self.images if layer.whole_images and any(self.images) else ()
        segments = Segments(self.lengths, self.seen, True, scale, layer.window)
        return attend_segments(query, keys, values, segments, dropout, images)

    def recur(self, net: Any, projections: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        lead = net.conv_kernel_size - 1
        leads, states = zip(*(net_memory(net, r.prefix, r.memory) for r in self.readings), strict=True)
        rows = [torch.cat([a.to(b.dtype), b]) for a, b in zip(leads, projections.split(self.lengths), strict=True)]
        # A row's first outputs look back into the row before it, and are left out.
        spaced = torch.cat([projections.new_zeros(lead, projections.size(1)), *rows])
        convolved = torch.cat([part[lead:] for part in convolve(net, spaced[None])[0].split(list(map(len, rows)))])
        rule = rule_for(net, convolved.device, convolved.dtype)
        output, finals = rule(*grouped_heads(net, convolved), log_decay, beta, self.lengths, torch.stack(states))
        for reading, row, final in zip(self.readings, rows, finals, strict=True):
            reading.memory.nets[net.layer_idx] = [row[-lead:].clone(), final.clone()]
        return output
