"""The decoding loop. Turns may begin at different times, and a plain completion is an episode of one turn."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vlm_grpo.engines.base import Job, Ticket
from vlm_grpo.engines.hf import cache as caches
from vlm_grpo.engines.hf.memory import CachedState, net_memory
from vlm_grpo.engines.hf.sampler import Row, Sampler
from vlm_grpo.engines.hf.states import DeltaStates
from vlm_grpo.families import Family
from vlm_grpo.packing.delta_net import own_recurrence
from vlm_grpo.packing.hooks import own_attention
from vlm_grpo.records import Completion, Continued


class Batch:
    """The rows' own keys all end in the same column of one `GroupCache`, and `starts` says where each begins."""

    sampler: Sampler

    def __init__(self, model: PreTrainedModel, family: Family) -> None:
        self.model, self.family, self.layers = model, family, family.layers(model)
        self.rows: list[Row] = []
        self.prefixes: dict[Ticket, CachedState] = {}
        self.stacked: dict[CachedState, int] = {}  # each prefix's place in the cache
        self.cache = caches.GroupCache(self.layers, [0], model.device)
        self.states = DeltaStates()

    @property
    def members(self) -> int:
        """The completions under way, which is the most rows that there can come to be."""
        return sum(len(row.members) for row in self.rows)

    def join(self, jobs: Sequence[tuple[Ticket, Job, CachedState, CachedState]]) -> None:
        """Each job comes with the memory of its prefix, and that of all but the last of its own tokens."""
        if not self.rows:
            self.sampler = Sampler(jobs[0][1].sampling, self.model.device)
        self.prefixes = {row.ticket: self.prefixes[row.ticket] for row in self.rows}
        self.prefixes |= {ticket: prefix for ticket, _, prefix, _ in jobs}
        self.rows += [Row.of(ticket, job) for ticket, job, _, _ in jobs]
        old = self.cache
        self._join_prefixes()
        self._join_keys(old, [past for *_, past in jobs])
        for net in (layer.delta_net for layer in self.layers if layer.delta_net):
            found = [net_memory(net, prefix, past) for *_, prefix, past in jobs]
            self.states.add(net.layer_idx, *map(torch.stack, zip(*found, strict=True)))

    def step(self) -> list[tuple[Row, Completion, CachedState | None]]:
        """Draw one token per completion. Returns the rows that end, and for a turn the memory of all but that token."""
        rows, axes = self.rows, len(self.rows[0].job.prompt.positions)
        # A prompt ends in text, whose position is the same on every axis.
        inputs = [(row.token, row.job.prompt.positions.numpy()[0, -1] + len(row.ids)) for row in rows]
        tokens, positions = torch.tensor(inputs).to(self.model.device, non_blocking=True).T
        with own_attention(self.model), own_recurrence(self.layers, self.states.decode):
            output = self.model(
                input_ids=tokens[None],
                position_ids=self.family.position_ids(positions.expand(axes, 1, -1)),
                attender=self.cache.decode,
                use_cache=False,
            )
        self.cache.step += 1
        draws = self.sampler.draw(output.logits[0], rows)
        grown = [(place, each) for place, row in enumerate(rows) for each in row.extend(draws[place])]
        finished = [(row, ended, self._memory(row, place)) for place, row in grown if (ended := row.completion)]
        if finished or len(grown) > len(rows):
            self._keep([(place, row) for place, row in grown if not row.completion])
        return finished

    def _keep(self, live: list[tuple[int, Row]]) -> None:
        """Each row comes with the place of its keys. One row stays in each place, and only the others are copied."""
        staying = {place: (place, row) for place, row in reversed(live) if place < len(live)}
        moving = (pair for pair in live if staying.get(pair[0]) != pair)
        ordered = [staying.get(place) or next(moving) for place in range(len(live))]
        self.rows, places = [row for _, row in ordered], [place for place, _ in ordered]
        self._seat_rows()
        kept = self.cache.keep(places)
        self.states.keep(kept)
        self.sampler.keep(kept)

    def _length(self, row: Row) -> int:
        """The tokens after the prefix that the model has read."""
        return len(row.job.prompt.ids) - 1 - self.prefixes[row.ticket].length + len(row.ids)

    def _memory(self, row: Row, place: int) -> CachedState | None:
        if not isinstance(row.job.prompt, Continued) or row.token not in row.job.sampling.stop_ids:
            return None
        memory, cache, states = CachedState(self._length(row)), self.cache, self.states
        own = slice(cache.step - memory.length, cache.step)
        memory.keys = {layer: [part[place, :, own].clone() for part in pair] for layer, pair in cache.own.items()}
        memory.nets = {n: [states.inputs[n][place].clone(), states.states[n][place].clone()] for n in states.states}
        return memory

    def _seat_rows(self) -> None:
        self.cache.seat([self.stacked[self.prefixes[row.ticket]] for row in self.rows], self.members)

    def _join_prefixes(self) -> None:
        """A new cache, with the prefixes that the rows read. It has no keys of the rows' own yet."""
        prefixes, shared = list(dict.fromkeys(self.prefixes.values())), self.cache.shared
        if self.stacked.keys() != set(prefixes):
            for leaving in self.stacked.keys() - prefixes:  # its views would keep the whole old stack
                leaving.keys = {layer: [part.clone() for part in pair] for layer, pair in leaving.keys.items()}
            shared.clear()
            self.stacked, shared = {prefix: place for place, prefix in enumerate(prefixes)}, _stacked(prefixes)
        self.cache = caches.GroupCache(self.layers, [prefix.length for prefix in self.stacked], self.model.device)
        self.cache.shared = shared
        self._seat_rows()

    def _join_keys(self, old: caches.GroupCache, pasts: Sequence[CachedState]) -> None:
        """The first rows have their keys in `old`, and the rest in `pasts`."""
        cache, stayed = self.cache, len(self.rows) - len(pasts)
        lengths = list(map(self._length, self.rows))
        room = max(row.job.sampling.max_tokens - len(row.ids) for row in self.rows)
        cache.step, cache.max_tokens = max(lengths), max(lengths) + room
        cache.starts = cache.step - cache.prefix_of.new_tensor(lengths) if len(set(lengths)) > 1 else None
        width, kept = cache.step + min(room, caches.GROWTH), max(lengths[:stayed], default=0)
        for layer in {*(old.own if kept else ()), *(layer for past in pasts for layer in past.keys)}:
            before = old.own.pop(layer, [])
            like = before[1] if kept else next(past.keys[layer][1] for past in pasts if past.keys)
            cache.own[layer] = _blank(like, self.members, width)
            for new, part in zip(cache.own[layer], before if kept else (), strict=False):
                new[:stayed, :, cache.step - kept : cache.step] = part[:stayed, :, old.step - kept : old.step]
            for place, past in enumerate(pasts, stayed):
                for new, part in zip(cache.own[layer], past.keys.get(layer, ()), strict=False):
                    new[place, :, cache.step - past.length : cache.step] = part


def _stacked(prefixes: Sequence[CachedState]) -> dict[int, list[Tensor]]:
    """The prefixes' keys as the cache takes them. Each prefix is left with views of those, and so is held once."""
    longest, shared = max(prefixes, key=lambda prefix: prefix.length), {}
    for layer in list(longest.keys):
        shared[layer] = _blank(longest.keys[layer][1], len(prefixes), longest.length)
        for number, prefix in enumerate(prefixes):
            if prefix.length:
                pairs = zip(shared[layer], prefix.keys[layer], strict=True)
                prefix.keys[layer] = [stack[number, :, : prefix.length].copy_(part) for stack, part in pairs]
    return shared


def _blank(values: Tensor, rows: int, width: int) -> list[Tensor]:
    """Keys and values of zeros, with the heads and the type of `values`."""
    shape = (rows, values.size(-3), width, values.size(-1))
    return [values.new_zeros(shape, dtype=torch.float32), values.new_zeros(shape)]
