"""A run's model as one folder that Transformers and vLLM serve as it was trained."""

import filecmp
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from vlm_grpo.checkpoints.digests import values_digest
from vlm_grpo.checkpoints.folders import MANIFEST, newest_whole, read_manifest, share_weights
from vlm_grpo.families import adapters, family_from_pretrained
from vlm_grpo.families.pretrained import load_model
from vlm_grpo.families.stored import BASE_DIGEST, stored_tensors
from vlm_grpo.families.weight_names import engine_view
from vlm_grpo.runlog.settings import trained_settings, write_settings
from vlm_grpo.terminal import tell

UNUSED, INDEX = "model-unused.safetensors", "model.safetensors.index.json"
HEAD = "lm_head.weight"  # a tied one may be stored or not


def export(run: Path, folder: Path, dtype: torch.dtype | None, trust_remote_code: bool, revision: str | None) -> None:
    """With no `dtype`, nothing is rounded."""
    family = family_from_pretrained(str(run), trust_remote_code=trust_remote_code, revision=revision)
    settings, is_adapter = trained_settings(run), adapters.adapter_config(str(run))
    model = load_model(str(run), torch.float32 if is_adapter else "auto", trust_remote_code, revision)
    trained_dtype = torch.bfloat16 if settings.get("dtype") == "bfloat16" else model.dtype
    if is_adapter:
        _check_base(run, model)
        start = stored_tensors(*adapters.base_of(str(run), revision))
        model, lost = adapters.merge(model, dtype or torch.float32)
    else:
        _restore_masters(run, model)
        start = stored_tensors(settings.get("model_name_or_path") or str(run), settings.get("model_revision"))
        trained = revert_weight_conversion(model, model.state_dict())  # under the files' names
        names = [name for name in start if name in trained and trained[name].shape == start[name].shape]
        old, new = (adapters.sampled([tensors[name] for name in names]) for tensors in (start, trained))
        lost = adapters.lost_to_rounding(old, new, dtype or model.dtype)
        adapters.cast(model, dtype or model.dtype)
    if model.dtype == torch.float32 and lost >= adapters.LOST_SHARE:
        tell(
            f"Load this model in float32. In bfloat16, which vLLM uses by default, {lost:.0%} of the weights that "
            "training changed round back to their old values."
        )
    engine_view(family, model, trained_dtype).build_into(model)
    model.save_pretrained(folder)
    family.processor.save_pretrained(folder)
    keep_unused(start, folder)
    write_settings(settings, folder)
    share_weights(folder)


def _check_base(run: Path, model: PeftModel) -> None:
    """For an adapter with no BASE_DIGEST. A checkpoint has the digest of its base as the run had loaded it."""
    checkpoint = run if (run / MANIFEST).is_file() else newest_whole(run.parent if run.name == "adapter" else run)[0]
    manifest = read_manifest(checkpoint) if checkpoint and not (run / BASE_DIGEST).is_file() else {}
    settings, config = manifest.get("settings", {}), model.active_peft_config
    changes = [settings.get(name, True) for name in ("load_in_4bit", "load_in_8bit")]
    if any(changes) or settings.get("cast_lm_head_to_fp32") or config.bias != "none":
        return  # the run may have loaded other values than the files hold
    base = [weight for name, weight in model.named_parameters() if ".default." not in name]
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    if manifest["weights"]["start"] not in (values_digest((w.to(d) for w in base), manifest["ranks"]) for d in dtypes):
        raise adapters.other_base(str(run), model.name_or_path)


def _restore_masters(run: Path, model: PreTrainedModel) -> None:
    """In 16 bits, DeepSpeed saves a rounded model. What it has learnt is in the optimiser's state, in float32."""
    files = [path.name for path in run.glob("model*.safetensors")]
    for latest in [] if model.dtype == torch.float32 else [*run.glob("latest"), *run.glob("checkpoint-*/latest")]:
        if filecmp.cmpfiles(run, latest.parent, files, shallow=False)[0] == files:
            from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

            with redirect_stdout(sys.stderr):
                masters = get_fp32_state_dict_from_zero_checkpoint(latest.parent, exclude_frozen_parameters=True)
            adapters.cast(model, torch.float32).load_state_dict(masters, strict=False)
            return


def keep_unused(start: dict[str, Tensor], folder: Path) -> None:
    """The starting model's tensors that Transformers does not load, such as Qwen3.5's layers for speculation."""
    saved = {name for name in stored_tensors(str(folder)) if not name.endswith(HEAD)}
    unused = {name: tensor for name, tensor in start.items() if name not in saved and not name.endswith(HEAD)}
    if unused and saved <= start.keys():  # otherwise the two have different names for the same tensors
        save_file(unused, folder / UNUSED, {"format": "pt"})
        if (folder / INDEX).is_file():
            index = json.loads((folder / INDEX).read_bytes())
            index["weight_map"] |= dict.fromkeys(unused, UNUSED)
            (folder / INDEX).write_text(json.dumps(index, indent=2))
