import pytest
import torch
from peft import LoraConfig

from tests import tiny
from tests.training.fixtures import assert_close, gradients, make_trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "lora"), [("qwen2_vl", False), ("text", True)])
def test_a_tied_head_is_computed_in_float32(kind, lora, tmp_path):
    folder = tiny.save(kind, tmp_path / "tied", text={"tie_word_embeddings": True})

    def trainer(name, cast):
        torch.manual_seed(0)
        keywords = {"peft_config": LoraConfig(r=2, target_modules=["q_proj"])} if lora else None
        return make_trainer(folder, tmp_path / name, keywords=keywords, beta=0.3, cast_lm_head_to_fp32=cast)

    assert_close(gradients(trainer("cast", True)), gradients(trainer("plain", False)))

    ids, errors = torch.arange(40)[None], {}
    for cast in (True, False):
        model = trainer(f"half-{cast}", cast).model.bfloat16().eval()  # as DeepSpeed would hold it
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        with torch.no_grad():
            plain = model(input_ids=ids, output_hidden_states=True)
            fused = model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs
            exact = plain.hidden_states[-1].float() @ model.get_output_embeddings().weight.float().T
            wanted = (exact[:, :-1] / 0.7).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        errors[cast] = [(plain.logits - exact).abs().max(), (fused - wanted).abs().max()]
    assert max(errors[True]) < 1e-5 < min(errors[False])
