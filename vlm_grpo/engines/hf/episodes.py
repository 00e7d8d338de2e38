"""Which turns of episodes are decoded when, and what is kept of an episode while its tools run.

A group's prefix is read once, and each episode's memory waits for its next turn, so that only the reply is new. An
episode holds a seat from its first turn until its group is released, and there are only so many seats.
"""

import time
from collections.abc import Hashable, Sequence
from dataclasses import replace

from transformers import PreTrainedModel

from vlm_grpo.engines.base import Job, Ticket
from vlm_grpo.engines.hf.batch import Batch
from vlm_grpo.engines.hf.memory import CachedState, CacheRead, prefix_of, read
from vlm_grpo.engines.hf.sampler import Row
from vlm_grpo.families import Family
from vlm_grpo.records import Completion, Continued, Prompt, Sampling, Turn

SLICE = 8  # the steps between two chances to join the batch, since joining takes a prefill and copies the cache
PATIENCE = 1.0  # seconds of having nothing to decode, after which episodes that wait for tools lose their seats


class EpisodeDecoder:
    def __init__(self, model: PreTrainedModel, family: Family, frozen_tower: bool, seats: int, version: int) -> None:
        self.model, self.family, self.frozen_tower, self.seats = model, family, frozen_tower, seats
        self.version = version  # of the weights that made all that is kept here
        self.batch = Batch(model, family)
        self.prefixes: dict[Prompt, CachedState] = {}
        self.parked: dict[CachedState, tuple[Prompt, Hashable]] = {}  # oldest first, with the group and `_history`
        self.begun: dict[Ticket, dict[int, Completion]] = {}  # each job's completions so far
        self.busy_at = time.monotonic()

    def advance(self, jobs: dict[Ticket, Job]) -> dict[Ticket, list[Completion]]:
        """Take in what there is room for, and decode for a short while. `jobs` is all that are open."""
        self._begin(self._seated({ticket: job for ticket, job in jobs.items() if ticket not in self.begun}))
        for _ in range(SLICE):
            if not self.batch.rows:
                break
            for ended in self.batch.step():
                self._end(*ended)
            self.busy_at = time.monotonic()
        whole = [ticket for ticket, found in self.begun.items() if len(found) == jobs[ticket].sampling.n]
        return {ticket: [each for _, each in sorted(self.begun.pop(ticket).items())] for ticket in whole}

    def release(self, prompt: Prompt) -> None:
        self.prefixes.pop(prompt, None)
        self.parked = {memory: place for memory, place in self.parked.items() if place[0] is not prompt}
        if not self.prefixes and not self.batch.rows:
            self.batch = Batch(self.model, self.family)

    def _seated(self, waiting: dict[Ticket, Job]) -> list[tuple[Ticket, Job, CachedState]]:
        """The jobs that begin now, each with what is remembered of its episode."""
        seated: list[tuple[Ticket, Job, CachedState]] = []
        rows, kept = self.batch.members, dict[tuple[Prompt, Hashable], list[CachedState]]()
        for memory, place in self.parked.items():
            kept.setdefault(place, []).append(memory)
        kind = _kind(self.batch.rows[0].job.sampling) if rows else None
        is_stuck = not rows and time.monotonic() - self.busy_at > PATIENCE
        places = {ticket: (_prompt(job).base, _history(_prompt(job).past.turns)) for ticket, job in waiting.items()}
        # Episodes that have a seat go first, then those of open groups, so that groups end and free their seats.
        for ticket in sorted(waiting, key=lambda t: (places[t] not in kept, places[t][0] not in self.prefixes)):
            job = waiting[ticket]
            if kind not in (None, _kind(job.sampling)):
                continue
            if kept.get(places[ticket]) and (memory := kept[places[ticket]].pop()) in self.parked:
                del self.parked[memory]
            elif self._makes_room(rows, job.sampling.n, evicts=is_stuck and rows <= self.seats // 4):
                memory = CachedState()
            else:
                continue
            seated.append((ticket, job, memory))
            rows, kind = rows + job.sampling.n, _kind(job.sampling)
        return seated

    def _makes_room(self, rows: int, more: int, evicts: bool) -> bool:
        """With `evicts`, the episodes that have waited longest make room. They are read again if they come back."""
        while evicts and self.parked and rows + len(self.parked) + more > self.seats:
            prompt, _ = self.parked.pop(next(iter(self.parked)))
            if all(other is not prompt for other, _ in self.parked.values()):
                self.prefixes.pop(prompt, None)
        return rows + len(self.parked) <= max(self.seats - more, 0)

    def _begin(self, seated: Sequence[tuple[Ticket, Job, CachedState]]) -> None:
        if not seated:
            return
        prompts = [_prompt(job) for _, job, _ in seated]
        new = {prompt.base: CachedState() for prompt in prompts if prompt.base not in self.prefixes}
        self.prefixes |= new
        read(self.model, self.family, [prefix_of(*pair) for pair in new.items()], self.frozen_tower)
        unread = [self._unread(prompt, memory) for prompt, (_, _, memory) in zip(prompts, seated, strict=True)]
        read(self.model, self.family, unread, self.frozen_tower)
        self.batch.join([(ticket, job, self.prefixes[_prompt(job).base], memory) for ticket, job, memory in seated])
        self.begun |= {ticket: {} for ticket, _, _ in seated}

    def _end(self, row: Row, completion: Completion, memory: CachedState | None) -> None:
        prompt = _prompt(row.job)
        for member in row.members:
            self.begun[row.ticket][member] = completion
            if memory and prompt.base in self.prefixes:  # each episode goes on in its own way
                own = CachedState(memory.length, memory.keys.copy(), memory.nets.copy())
                self.parked[own] = prompt.base, _history([*prompt.past.turns, *completion.turns])

    def _unread(self, prompt: Continued, memory: CachedState) -> CacheRead:
        part = slice(len(prompt.base.ids) - 1 + memory.length, -1)
        turns = prompt.past.turns[-1:] if memory.length else prompt.past.turns
        replies = [turn.reply for turn in turns if turn.reply]
        return CacheRead(self.prefixes[prompt.base], memory, prompt.ids[part], prompt.positions[:, part], replies)


def _prompt(job: Job) -> Continued:
    assert isinstance(job.prompt, Continued)
    return job.prompt


def _history(turns: Sequence[Turn]) -> Hashable:
    """An episode up to its last reply. Replies count by identity, since equal ids can stand for different images."""
    return tuple(tuple(turn.ids) for turn in turns), tuple(turn.reply for turn in turns[:-1])


def _kind(sampling: Sampling) -> Sampling:
    """What rows must have in common to be drawn together."""
    return replace(sampling, n=1, max_tokens=1, blank_tool_images=False)
