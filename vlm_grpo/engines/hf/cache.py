"""A key-value cache that holds each prompt once, and the attention that reads it."""

from collections.abc import Sequence
from itertools import chain, count
from math import inf

import torch
from torch import Tensor

from vlm_grpo.families.layers import Layer

GROWTH = 256  # positions added to the completions' cache when it is full


class GroupCache:
    """For B live rows, each after one of N prefixes. They are always the first rows of the completions' cache.

    Keys are kept in float32, as a flash kernel keeps its scores: Qwen2's are too large for half precision.
    """

    def __init__(self, layers: Sequence[Layer], prefix_lengths: Sequence[int], device: torch.device) -> None:
        self.layers, self.prefix_lengths, self.device = layers, tuple(prefix_lengths), device
        self.step = self.max_tokens = 0  # the columns that are filled, and the most that will be
        self.starts: Tensor | None = None  # [B], the column of each row's first key, unless it is 0 for all
        self.shared: dict[int, list[Tensor]] = {}  # a layer's keys and values, [N, H, P, D]
        self.own: dict[int, list[Tensor]] = {}  # the same, [rows, H, capacity, D]
        lengths = torch.tensor(self.prefix_lengths, device=device)
        # [N, 1, 1, P], how far each key is before its prompt's last token; 0 or less for padding
        self.distances = (lengths[:, None] - torch.arange(max(prefix_lengths), device=device))[:, None, None]
        self.padding = self.distances <= 0 if len(set(prefix_lengths)) > 1 else None

    def seat(self, prefixes: Sequence[int], most_rows: int) -> None:
        """Say which prefix each live row follows, and how many rows they can fork into."""
        counters = [count() for _ in self.prefix_lengths]
        seats = [next(counters[prefix]) for prefix in prefixes]
        self.prefix_of, self.seat_of = torch.tensor([prefixes, seats]).long().to(self.device, non_blocking=True)
        self.seats, self.most_rows = max(seats, default=0) + 1, most_rows

    def keep(self, places: Sequence[int]) -> Tensor:
        """Row i goes on with the keys that were in `places[i]`. Returns those as a tensor."""
        holes = [hole for hole, place in enumerate(places) if place != hole]
        moved, kept = (torch.tensor(each).long().to(self.device, non_blocking=True) for each in (holes, places))
        sources = kept[moved]
        for cache in chain.from_iterable(self.own.values()) if holes else ():
            cache[moved, :, : self.step] = cache[sources, :, : self.step]
        self.starts = None if self.starts is None else self.starts[kept]
        return kept

    def decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        """The attention for one new token per live row, [B, H, D]."""
        own_keys, own_values = self._append(layer, key.float(), value)
        if (window := self.layers[layer].window) is not None:
            own_keys, own_values = own_keys[:, :, -window:], own_values[:, :, -window:]
        query = (query.float() * scale).unflatten(1, (key.size(1), -1))  # [B, H, queries a key head, D]
        own_scores = query @ own_keys.mT
        if self.starts is not None:
            columns = torch.arange(self.step + 1 - own_keys.size(2), self.step + 1, device=key.device)
            own_scores.masked_fill_(columns < self.starts[:, None, None, None], -torch.inf)
        is_out_of_sight = self.starts is None and self.step + 1 >= (window or inf)
        if layer not in self.shared or is_out_of_sight:  # the first, with prompts of one token
            return (own_scores.softmax(-1).to(value.dtype) @ own_values).flatten(1, 2)
        shared_keys, shared_values = self.shared[layer]
        shared_scores = self._by_prompt(query) @ shared_keys.mT
        if self.padding is not None:
            shared_scores.masked_fill_(self.padding, -torch.inf)
        shared_scores = self._by_row(shared_scores)
        if window is not None and self.step + shared_keys.size(2) >= window:
            drawn = self.step if self.starts is None else self.step - self.starts[:, None, None, None]
            shared_scores.masked_fill_(self.distances[self.prefix_of] >= window - drawn, -torch.inf)
        weights = torch.cat([shared_scores, own_scores], -1).softmax(-1).to(value.dtype)
        shared_weights, own_weights = weights.split([shared_keys.size(2), own_keys.size(2)], -1)
        return (self._by_row(self._by_prompt(shared_weights) @ shared_values) + own_weights @ own_values).flatten(1, 2)

    def _append(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer not in self.own:
            self.own[layer] = [new.new_empty(self.most_rows, new.size(1), 0, new.size(2)) for new in (key, value)]
        caches = self.own[layer]
        for number, new in enumerate((key, value)):
            if caches[number].size(2) == self.step:
                more = new.new_empty(self.most_rows, new.size(1), min(GROWTH, self.max_tokens - self.step), new.size(2))
                caches[number] = torch.cat([caches[number][: self.most_rows], more], dim=2)
            caches[number][: len(new), :, self.step] = new
        return [cache[: len(key), :, : self.step + 1] for cache in caches]

    def _by_prompt(self, by_row: Tensor) -> Tensor:
        """[B, H, q, X] as [N, H, seats * q, X], so that one product per prompt serves all of its rows."""
        if len(self.prefix_lengths) == 1:
            return by_row.transpose(0, 1).flatten(1, 2)[None]
        full = by_row.new_zeros(len(self.prefix_lengths), self.seats, *by_row.shape[1:])
        full[self.prefix_of, self.seat_of] = by_row
        return full.transpose(1, 2).flatten(2, 3)

    def _by_row(self, by_prompt: Tensor) -> Tensor:
        if len(self.prefix_lengths) == 1:
            return by_prompt[0].unflatten(1, (self.seats, -1)).transpose(0, 1)
        return by_prompt.unflatten(2, (self.seats, -1))[self.prefix_of, :, self.seat_of]
