"""A key-value cache that holds each prompt once, and the attention that reads it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlm_grpo.packing.attention import attend
from vlm_grpo.packing.hooks import Attender
from vlm_grpo.packing.layout import Layout

GROWTH = 256  # positions added to the completions' cache when it is full


class GroupCache:
    """For N prompts of n completions each. The B live rows are always the first of the completions' cache."""

    def __init__(self, prefix_lengths: Sequence[int], n: int, max_tokens: int, device: torch.device) -> None:
        self.prefix_lengths = tuple(prefix_lengths)
        self.n, self.max_tokens = n, max_tokens
        self.step = 0
        self.rows = torch.arange(len(prefix_lengths) * n, device=device)  # [B], which row each live one is
        self.shared: dict[int, Tensor] = {}  # a layer's [2, N, H, P, D]
        self.own: dict[int, Tensor] = {}  # a layer's [2, B, H, capacity, D]
        lengths = torch.tensor(self.prefix_lengths, device=device)
        padding = torch.arange(max(prefix_lengths), device=device) >= lengths[:, None]
        self.padding = padding[:, None, None] if padding.any() else None  # [N, 1, 1, P]

    def prefill(self, prompts: range) -> Attender:
        """The attention for a packed row of these prompts' prefixes. It keeps their keys and values."""
        lengths = tuple(self.prefix_lengths[number] for number in prompts)
        layout = Layout(lengths, ((),) * len(lengths))

        def attender(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
            if layer not in self.shared:
                shape = (len(self.prefix_lengths), key.size(1), max(self.prefix_lengths), key.size(2))
                self.shared[layer] = key.new_zeros(2, *shape)
            for number, part in zip(prompts, torch.stack([key, value]).split(lengths, dim=1), strict=True):
                self.shared[layer][:, number, :, : part.size(1)] = part.transpose(1, 2)
            return attend(query, key, value, layout, scale)

        return attender

    def decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        """The attention for one new token a live row, [B, H, D]."""
        own_keys, own_values = self._append(layer, key, value)
        query = (query * scale).unflatten(1, (key.size(1), -1))  # [B, H, queries a key head, D]
        own_scores = query @ own_keys.mT
        if layer not in self.shared:  # prompts of one token
            return (own_scores.softmax(-1, torch.float32).to(query.dtype) @ own_values).flatten(1, 2)
        shared_keys, shared_values = self.shared[layer]
        shared_scores = self._by_prompt(query) @ shared_keys.mT
        if self.padding is not None:
            shared_scores.masked_fill_(self.padding, -torch.inf)
        weights = torch.cat([self._by_row(shared_scores), own_scores], -1).softmax(-1, torch.float32).to(query.dtype)
        shared_weights, own_weights = weights.split([shared_keys.size(2), self.step + 1], -1)
        return (self._by_row(self._by_prompt(shared_weights) @ shared_values) + own_weights @ own_values).flatten(1, 2)

    def advance(self, finished: Tensor) -> Tensor:
        """End a step and drop the finished rows. Returns the places that the rows now live had before."""
        self.step += 1
        places = torch.arange(len(finished), device=finished.device)
        live = len(finished) - int(finished.sum())
        if live == len(finished):
            return places
        # Only the last rows move, into the holes: the rest of the cache is not copied.
        holes, movers = places[:live][finished[:live]], places[live:][~finished[live:]]
        for layer, cache in self.own.items():
            cache[:, holes, :, : self.step] = cache[:, movers, :, : self.step]
            self.own[layer] = cache[:, :live]
        places[holes] = movers
        self.rows = self.rows[places[:live]]
        return places[:live]

    def _append(self, layer: int, key: Tensor, value: Tensor) -> Tensor:
        cache = self.own.get(layer)
        if cache is None or cache.size(3) == self.step:
            grown = key.new_empty(2, *key.shape[:2], min(self.step + GROWTH, self.max_tokens), key.size(2))
            if cache is not None:
                grown[:, :, :, : self.step] = cache
            cache = self.own[layer] = grown
        cache[0, :, :, self.step], cache[1, :, :, self.step] = key, value
        return cache[:, :, :, : self.step + 1]

    def _by_prompt(self, by_row: Tensor) -> Tensor:
        """[B, H, q, X] as [N, H, n * q, X], so that one product a prompt serves all of its rows."""
        if len(self.prefix_lengths) == 1:
            return by_row.transpose(0, 1).flatten(1, 2)[None]
        full = by_row.new_zeros(len(self.prefix_lengths) * self.n, *by_row.shape[1:])
        full[self.rows] = by_row
        return full.unflatten(0, (-1, self.n)).transpose(1, 2).flatten(2, 3)

    def _by_row(self, by_prompt: Tensor) -> Tensor:
        if len(self.prefix_lengths) == 1:
            return by_prompt[0].unflatten(1, (len(self.rows), -1)).transpose(0, 1)
        return by_prompt.unflatten(2, (self.n, -1))[self.rows // self.n, :, self.rows % self.n]
