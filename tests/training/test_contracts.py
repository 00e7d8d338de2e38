"""What we borrow from TRL and Transformers beyond their public interface. Check a new release against it."""

import inspect
import re
from pathlib import Path

import pytest
from deepspeed import DeepSpeedEngine
from trl import GRPOTrainer, SFTTrainer
from trl.trainer.utils import get_peak_flops

import vlm_grpo
from vlm_grpo import VLMGRPOTrainer
from vlm_grpo.training.sft.trainer import VLMSFTTrainer


def names(function):
    return list(inspect.signature(function).parameters)


def methods_of(trainer, parent):
    """What our own classes among the trainer's bases define."""
    ours = [cls for cls in trainer.__mro__ if cls.__module__.startswith("vlm_grpo.")]
    return [(parent, name, value) for cls in ours for name, value in vars(cls).items() if inspect.isfunction(value)]


METHODS = methods_of(VLMGRPOTrainer, GRPOTrainer) + methods_of(VLMSFTTrainer, SFTTrainer)
SOURCE = "".join(path.read_text() for path in Path(vlm_grpo.__file__).parent.rglob("*.py"))


@pytest.mark.parametrize(("parent", "name", "method"), METHODS, ids=[f"{p.__name__}.{n}" for p, n, _ in METHODS])
def test_a_method_overrides_one_that_the_parent_still_has_or_is_our_own(parent, name, method):
    """If the parent renames a method, nothing calls our override any more, and only this test notices."""
    if not hasattr(parent, name):
        assert f"super().{name}" not in inspect.getsource(method), "it calls a parent's method that is gone"
        assert re.search(rf"(self|trainer)\.{name}\b", SOURCE), "neither the parent nor the package calls it"
    elif "kwargs" not in names(method) and "options" not in names(method):
        assert names(method)[: len(names(getattr(parent, name)))] == names(getattr(parent, name))


def test_deepspeed_lets_us_place_the_step():
    assert "def backward(self, loss, retain_graph=False, scale_wrt_gas=True)" in inspect.getsource(DeepSpeedEngine)
    assert names(DeepSpeedEngine.set_gradient_accumulation_boundary) == ["self", "is_boundary"]
    assert names(DeepSpeedEngine.was_step_applied) == ["self"]


def test_trl_knows_a_gpus_peak_rate_by_our_name_for_the_dtype():
    assert get_peak_flops("NVIDIA H100 80GB HBM3", "bfloat16") == pytest.approx(989e12, rel=0.01)
