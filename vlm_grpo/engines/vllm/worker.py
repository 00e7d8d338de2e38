"""Runs inside each of vLLM's workers: takes a sync's buckets, and accounts for every tensor."""

import logging
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from vlm_grpo.engines.vllm.buckets import Bucket, chain, unpack
from vlm_grpo.engines.vllm.carriers import NcclReceiver, read_ipc, read_shared
from vlm_grpo.engines.vllm.cpu_seeds import spare_unfinished_prompts
from vlm_grpo.engines.vllm.launch import LOAD_FORMAT
from vlm_grpo.engines.vllm.messages import ADAPTER_ID
from vlm_grpo.errors import EngineError

REMEDY = "Try --vllm_model_impl transformers, or pass --use_vllm false"
LORA_MATRICES = (".lora_A.weight", ".lora_B.weight")

# It warns of each layer that a sync leaves out. We leave them out on purpose, and check for ourselves.
logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").setLevel(logging.ERROR)


@register_model_loader(LOAD_FORMAT)
class DummyParameters(DummyModelLoader):
    """vLLM's own dummy loader also scrambles buffers that no sync restores, such as Qwen's pixel mean and deviation."""

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        constants = [(buffer, buffer.clone()) for buffer in model.buffers()]
        super().load_weights(model, model_config)
        for buffer, value in constants:
            buffer.copy_(value)


class Reload:
    """One sync. vLLM rebuilds each layer that gets a tensor, so a layer must get all of its tensors or none.

    An adapter that the engine applies itself counts as one layer.
    """

    def __init__(self, model: Any, targets: dict[str, set[str]], whole: bool) -> None:
        self.model, self.whole = model, whole
        self.targets = targets  # the engine's parameters that each of the trainer's tensors fills
        self.received: set[str] = set()
        self.adapter: dict[str, Tensor] = {}
        self.checksum = 0
        self._reloading = ExitStack()
        self._needed: set[str] | None = None  # the engine's parameters, once a tensor of the base model has come

    def load(self, bucket: Bucket, flat: Tensor) -> None:
        tensors = dict(unpack(bucket, flat))
        self.received.update(tensors)
        self.checksum = chain(self.checksum, bucket)
        for name in [name for name in tensors if name.endswith(LORA_MATRICES)]:
            self.adapter[name], self.targets[name] = tensors.pop(name).cpu(), {"adapter.weight"}
        if tensors:
            self._load_base(tensors)

    def finish(self, checksum: int, model_config: Any) -> dict[str, str]:
        """Check the sync, and return the engine's layer for each of the trainer's tensors."""
        if checksum != self.checksum:
            raise RuntimeError(f"the sync's checksum is {self.checksum:08x}, and the trainer's is {checksum:08x}")
        layers = {name: min(targets).rpartition(".")[0] for name, targets in self.targets.items()}
        touched = {layers[name] for name in self.received}
        missing = {name for name in layers if name not in self.received and (self.whole or layers[name] in touched)}
        if self._needed and model_config.quantization is None:  # a quantised engine makes parameters of its own
            missing |= self._needed.difference(*self.targets.values())
        if missing:
            raise EngineError(f"needs {_some(missing)}, which the sync left out. {REMEDY}")
        if self._needed:
            with self._reloading:
                finalize_layerwise_reload(self.model, model_config)
                _repack_tied_heads(self.model)
                _repack_experts(module for name, module in self.model.named_modules() if name in touched)
        if self.adapter:
            _apply_adapter(self.model, self.adapter)
            self.adapter = {}
        return layers

    def _load_base(self, tensors: dict[str, Tensor]) -> None:
        if self._needed is None:
            self._reloading.enter_context(_without_lora_layers(self.model))
            self._needed = {name for name, _ in self.model.named_parameters()}
            initialize_layerwise_reload(self.model)
        if tensors.keys() <= self.targets.keys():
            expected = set().union(*(self.targets[name] for name in tensors))
            if skipped := expected - self.model.load_weights(list(tensors.items())):
                raise EngineError(f"did not load {_some(skipped)}. {REMEDY}")
        else:  # the first sync loads one tensor at a time, to learn where each goes
            for name, tensor in tensors.items():
                self.targets[name] = self._load_one(name, tensor)

    def _load_one(self, name: str, tensor: Tensor) -> set[str]:
        try:
            targets = self.model.load_weights([(name, tensor)])
        except (ValueError, KeyError, AssertionError) as error:
            raise EngineError(f"cannot load {name} {tuple(tensor.shape)}: {str(error)[:200]}. {REMEDY}") from error
        if not targets:
            raise EngineError(f"has no place for the policy's {name}. {REMEDY}")
        return set(targets)


class WeightReceiver:
    """Mixed into vLLM's worker, as its `worker_extension_cls`."""

    def finish_start(self: Any) -> None:
        spare_unfinished_prompts(self.model_runner)
        # A tensor-parallel worker would exit on SIGTERM, and the trainer may need it for its last checkpoint.
        signal.signal(signal.SIGTERM, lambda *_: None)

    @torch.inference_mode()
    def clear_scratch(self: Any) -> None:
        """Qwen3-VL adds these tensors to text tokens too. They are no buffers, so a sleep leaves junk in them."""
        for scratch in getattr(self.get_model(), "deepstack_input_embeds", ()):
            scratch.zero_()

    def join_nccl(self: Any, port: int, place: int, engines: int) -> None:
        self.nccl_receiver = NcclReceiver(port, self.vllm_config.parallel_config, place, engines)

    def begin_sync(self: Any, whole: bool) -> None:
        targets = self.open_reload.targets if hasattr(self, "open_reload") else {}
        with set_current_vllm_config(self.vllm_config):
            self.open_reload = Reload(self.get_model(), targets, whole)

    @torch.no_grad()
    def load_bucket(self: Any, bucket: Bucket, address: str | dict[str, Any] | None) -> None:
        if address is None:
            flat = self.nccl_receiver.receive(bucket.size, self.device)
        elif isinstance(address, str):
            flat = read_shared(address, bucket.size, self.device)
        else:  # only the first worker shares the sender's GPU
            first = get_tp_group().is_first_rank
            flat = (
                read_ipc(address, self.device)
                if first
                else torch.empty(bucket.size, dtype=torch.uint8, device=self.device)
            )
            flat = get_tp_group().broadcast(flat, src=0)
        with set_current_vllm_config(self.vllm_config):
            self.open_reload.load(bucket, flat)

    @torch.no_grad()
    def finish_sync(self: Any, checksum: int) -> dict[str, str]:
        with set_current_vllm_config(self.vllm_config):
            layers = self.open_reload.finish(checksum, self.vllm_config.model_config)
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()  # the buckets' memory, which a trainer on this GPU needs
        return layers


@contextmanager
def _without_lora_layers(model: nn.Module) -> Iterator[None]:
    """They add `.base_layer` to the names of the weights that they wrap."""
    children = [(parent, name, child) for parent in model.modules() for name, child in parent._modules.items()]
    wrapped = [(parent, name, child) for parent, name, child in children if isinstance(child, BaseLayerWithLoRA)]
    for parent, name, child in wrapped:
        setattr(parent, name, child.base_layer)
    yield
    for parent, name, child in wrapped:
        setattr(parent, name, child)


def _apply_adapter(model: Any, tensors: dict[str, Tensor]) -> None:
    """As vLLM loads one from a folder, but it would pass over a matrix that it has no layer for."""
    manager, mapper = model.lora_manager, getattr(model, "hf_to_vllm_mapper", None)
    rank = manager.lora_config.max_lora_rank
    unscaled = PEFTHelper(r=rank, lora_alpha=rank, target_modules=[])
    adapter = LoRAModel.from_lora_tensors(
        ADAPTER_ID, tensors, unscaled, "cpu", weights_mapper=mapper and mapper.get_rename_mapper()
    )
    manager.remove_adapter(ADAPTER_ID)
    manager.add_adapter(adapter)  # which joins the parts of fused layers
    if strangers := adapter.loras.keys() - manager.modules.keys():
        raise EngineError(f"cannot adapt {_some(strangers)}. Change lora_target_modules, or pass --use_vllm false")
    manager.activate_adapter(ADAPTER_ID)


def _repack_tied_heads(model: nn.Module) -> None:
    """On a CPU, a tied head keeps a packed copy of the embedding, which a reload of the embedding does not renew."""
    seen = set()
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding):
            if id(module.weight) in seen:
                module.quant_method.process_weights_after_loading(module)
            seen.add(id(module.weight))


def _repack_experts(reloaded: Iterable[Any]) -> None:
    """On a CPU, experts run on packed weights, and vLLM packs only the first ones that it loads."""
    for layer in reloaded:
        if getattr(getattr(layer, "quant_method", None), "unquantized_backend", None) is UnquantizedMoeBackend.CPU:
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _some(names: Iterable[str]) -> str:
    first, *rest = sorted(names)
    return f"{first} and {len(rest)} more" if rest else first
