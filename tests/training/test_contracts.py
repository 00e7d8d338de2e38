"""What we borrow from TRL and Transformers beyond their public interface. Check a new release against it."""

import inspect

import pytest
from deepspeed import DeepSpeedEngine
from trl import GRPOTrainer
from trl.trainer.utils import get_peak_flops

from vlm_grpo import VLMGRPOTrainer


def names(function):
    return list(inspect.signature(function).parameters)


OVERRIDDEN = [
    name
    for cls in VLMGRPOTrainer.__mro__[: VLMGRPOTrainer.__mro__.index(GRPOTrainer)]
    for name, value in vars(cls).items()
    if inspect.isfunction(value) and hasattr(GRPOTrainer, name) and "kwargs" not in names(value)
]


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_an_override_takes_the_parents_arguments(name):
    assert names(getattr(VLMGRPOTrainer, name)) == names(getattr(GRPOTrainer, name))


def test_the_private_methods_that_we_override_still_exist():
    private = {"_save_checkpoint", "_load_optimizer_and_scheduler", "_get_output_dir", "_determine_best_metric"}
    assert private | {"_send_telemetry"} <= set(OVERRIDDEN)


def test_the_loss_is_trls_own_and_reaches_the_model_through_one_method():
    assert VLMGRPOTrainer._compute_loss is GRPOTrainer._compute_loss
    source = inspect.getsource(GRPOTrainer._compute_loss)
    assert source.count("self._get_per_token_logps_and_entropies(") == 1 and "model(" not in source


def test_deepspeed_lets_us_place_the_step():
    assert "def backward(self, loss, retain_graph=False, scale_wrt_gas=True)" in inspect.getsource(DeepSpeedEngine)
    assert names(DeepSpeedEngine.set_gradient_accumulation_boundary) == ["self", "is_boundary"]
    assert names(DeepSpeedEngine.was_step_applied) == ["self"]


def test_trl_knows_a_gpus_peak_rate_by_our_name_for_the_dtype():
    assert get_peak_flops("NVIDIA H100 80GB HBM3", "bfloat16") == pytest.approx(989e12, rel=0.01)
