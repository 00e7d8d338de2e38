"""One rank's side of its vLLM engines. Requests and finished groups cross as files in an engine's folder."""

import threading
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from vlm_grpo.engines.base import Engine, Ticket
from vlm_grpo.engines.vllm.messages import Folder, Request
from vlm_grpo.records import Completion, Example, Group


class Mailbox(Engine):
    """Each group goes to one engine, with all of its turns, so that its prompt is computed once."""

    def __init__(self, rank: int, flowing: bool = False) -> None:
        """`flowing` engines get groups by load. Others take turns, so that a run does not depend on timing."""
        super().__init__()
        self.rank, self.flowing = rank, flowing
        self.folders: list[Folder] = []
        self._lock = threading.RLock()  # another thread may poll while the engines are replaced
        self._homes: WeakKeyDictionary[Example, int] = WeakKeyDictionary()
        self._sent: set[Ticket] = set()
        self._arrived: dict[Ticket, Group] = {}
        self._next = rank

    @property
    def unsent(self) -> list[Ticket]:
        return [ticket for ticket in list(self.jobs) if ticket not in self._sent]

    def connect(self, folders: Sequence[Folder]) -> None:
        """Send the jobs that wait. New engines get every job that the old ones did not finish."""
        with self._lock:
            if list(folders) != self.folders:
                self._receive()
                self.folders, self._work = list(folders), [folder.work() for folder in folders]
                self._homes.clear()
                self._sent.clear()
            self._next = self._next if self.flowing else self.rank
            for ticket in self.unsent if folders else ():
                self._send(ticket)

    def poll(self) -> dict[Ticket, Group]:
        with self._lock:
            self.connect(self.folders)
            self._receive()
            arrived, self._arrived = self._arrived, {}
        return arrived

    def close(self) -> None:
        self.jobs, self.folders, self._sent, self._arrived = {}, [], set(), {}

    def _receive(self) -> None:
        for name, completions in (each for it in self.folders for each in it.take("group", f"*.{self.rank:05}.")):
            self._sent.remove(ticket := int(name.rpartition(".")[2]))
            self._arrived[ticket] = Group(self.jobs.pop(ticket).prompt, completions, _oldest(completions))

    def _send(self, ticket: Ticket) -> None:
        prompt, sampling, seed = self.jobs[ticket]
        if prompt.example not in self._homes:
            self._homes[prompt.example] = self._choose()
        request = Request(
            prompt.example.origin, prompt.ids, prompt.engine_ids, prompt.images, sampling, seed, prompt.clips
        )
        # An engine admits by name. While it flows, every rank's oldest request should come first.
        name = f"{ticket:012}" * self.flowing + f".{self.rank:05}.{ticket:012}"
        self.folders[self._homes[prompt.example]].put("request", name, request)
        self._sent.add(ticket)

    def _choose(self) -> int:
        places = [(self._next + step) % len(self.folders) for step in range(len(self.folders))]
        self._next += 1
        return min(places, key=self._load) if self.flowing and len(places) > 1 else places[0]

    def _load(self, place: int) -> int:
        """The requests of all ranks."""
        return self._work[place].running + len(self.folders[place].names("request"))


def _oldest(completions: list[Completion]) -> int:
    return min(version for completion in completions for turn in completion.turns for version in turn.versions or ())
