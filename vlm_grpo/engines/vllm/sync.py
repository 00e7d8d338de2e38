"""The weight sync: brings the ranks' vLLM engines to the policy's current weights, starting them if need be."""

import torch
from torch import nn

from vlm_grpo.engines.vllm.blueprint import Blueprint
from vlm_grpo.engines.vllm.buckets import chain, pack
from vlm_grpo.engines.vllm.fleet import Fleet
from vlm_grpo.engines.vllm.weights import PolicyWeights, gathered, values
from vlm_grpo.families import Family
from vlm_grpo.families.weight_names import EngineView, engine_view


class WeightSync:
    """Every rank makes the same calls."""

    def __init__(self, fleet: Fleet, family: Family, model: nn.Module) -> None:
        self.fleet, self.settings, self.family, self.model = fleet, fleet.settings, family, model
        self.held: int | None = None  # the engine's version; None if it needs every weight
        self.route: str | None = None
        self._asleep = False
        self._layers: dict[str, str] = {}  # the engine's layer for each of the policy's tensors
        self._view = EngineView()
        self._trained: set[str] = set()  # as of the last sync

    def publish(self, version: int) -> bool:
        """Returns whether the engines needed it."""
        states = self.fleet.ranks.gather((self.held, bool(self.fleet.folders), self.fleet.blueprint))
        if all(held == version for held, _, _ in states):
            return False
        self.wake()
        if not all(connected for _, connected, _ in states):
            self.held, blueprint = None, Blueprint.of(self.model, self.family, self.settings)
            if any(connected or launched != blueprint for _, connected, launched in states):  # else it began early
                self._make_room()
                self.fleet.launch(self.family, blueprint)
            weights = PolicyWeights(self.model)
            self._view = engine_view(self.family, weights.model, weights.dtype, self.settings.model_impl)
            self.route = self.route or self.fleet.best_route(weights.device)
            self.fleet.connect(weights.device, self.route)
        self._send(version)
        self.held = version
        return True

    def sleep(self) -> None:
        """Free a colocated engine's GPU memory. Frozen weights wait in host memory, so that none is sent again."""
        if self.settings.sleep and all(self.fleet.ranks.gather(self.held is not None and not self._asleep)):
            keep = not all(weight.requires_grad for weight in self.model.parameters())
            self.fleet.call("sleep", keep)
            self.held, self._asleep = self.held if keep else None, True

    def wake(self) -> None:
        """Before a call that wakes the engine."""
        if self._asleep:
            self._make_room()
        self._asleep = False

    def close(self) -> None:
        self.held, self._asleep = None, False
        self.fleet.close()

    def _send(self, version: int) -> None:
        blueprint = self.fleet.blueprint
        assert blueprint is not None
        weights, dtype = PolicyWeights(self.model, merged=not blueprint.lora), getattr(torch, blueprint.dtype)
        wanted = {weight.name for weight in weights.weights if not weight.name.startswith(self._view.unused)}
        trained = weights.trained() & wanted
        names = wanted if self.held is None else self._with_layer_mates(trained | self._trained)
        self.held, checksum = None, 0
        self.fleet.call("begin_sync")
        for part in weights.buckets(names, self.settings.bucket_mb * 2**20 / dtype.itemsize):
            with gathered(part), self.fleet.together():
                if self.fleet.is_owner:
                    bucket, flat = pack(self._view.select(values(part)), dtype)
                    self.fleet.send_bucket(bucket, flat)
                    checksum = chain(checksum, bucket)
                    del flat
            self.fleet.wait()
        layers = self.fleet.call("finish_sync", version, checksum)
        self._layers, self._trained = {name: layers[self._view.name(name)] for name in wanted}, trained

    def _with_layer_mates(self, names: set[str]) -> set[str]:
        """vLLM fuses layers, such as q, k and v, and reloads a fused layer, or an adapter, only as a whole."""
        layers = {self._layers.get(name) for name in names}
        return names | {name for name, layer in self._layers.items() if layer in layers}

    def _make_room(self) -> None:
        """A colocated engine can take only the memory that the trainer's allocator has handed back."""
        if self.settings.colocated:
            torch.cuda.empty_cache()
