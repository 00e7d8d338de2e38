import pytest
import torch
from torch import nn

from vlm_grpo.packing import cpu_linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN here")
@pytest.mark.parametrize("shape", [(5,), (2, 7), (1, 0)])
def test_outputs_and_gradients_are_those_of_the_plain_layers(monkeypatch, shape):
    monkeypatch.setattr(cpu_linear, "IS_FASTER", True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 400), nn.Linear(400, 300, bias=False).requires_grad_(False), nn.Linear(300, 2))
    x = torch.randn(*shape, 600)[..., ::2].requires_grad_()

    def run():
        output = model(x)
        return output, torch.autograd.grad(output.square().sum(), [x, *model[0].parameters()])

    with cpu_linear.fast_cpu_linear(model) as swapped:
        fast = run()
    assert swapped == 2
    torch.testing.assert_close(fast, run())
    with torch.autocast("cpu"), cpu_linear.fast_cpu_linear(model) as swapped:
        assert swapped == 0
