"""The shared prompt on every kind of layer: against stock TRL, against padded rows, and against `generate`."""

import functools
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from peft import LoraConfig
from trl import GRPOTrainer
from trl.trainer.utils import add_fused_lm_head

from tests import tiny
from tests.engines.hf.test_engine import SEEDS, assert_same
from tests.packing import models
from tests.training.fixtures import assert_close, gradients, history, make_trainer, stock_rows
from vlm_grpo.engines.hf.engine import TransformersEngine, generate_plainly
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import family_from_pretrained, load_family
from vlm_grpo.families.lora_targets import with_targets
from vlm_grpo.packing.layout import Piece
from vlm_grpo.packing.logps import packed_scores, padded_scores
from vlm_grpo.records import Completion, Example, Sampling

SPLIT = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
each_model = pytest.mark.parametrize("name", models.MODELS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: models.save(name, tmp_path_factory.mktemp(name)))


def rows_for(name, rows):
    """Stock cannot pass on LLaVA-OneVision's count of images per row, so for that model each row has one."""
    return stock_rows(models.MODELS[name][0] in tiny.VISION_KINDS, [0, 3, 0, 3] if name == "llava_onevision" else rows)


@pytest.fixture(autouse=True)
def stock_takes_one_vision_rows(monkeypatch):
    stocks = GRPOTrainer._get_per_token_logps_and_entropies

    def without_counts(*arguments, batch_num_images=None, **keywords):
        return stocks(*arguments, **keywords)

    monkeypatch.setattr(GRPOTrainer, "_get_per_token_logps_and_entropies", without_counts)


def opened(folder):
    """The model, its family and prompts, two of them shorter than a delta net's convolution."""
    model, family = tiny.load(folder), family_from_pretrained(folder)
    examples = [*tiny.mixed_examples(family.has_tower)[:2], Example(2, "Row 2", "a"), Example(3, "Row 3", "abc")]
    return model, family, [family.encode(example) for example in examples]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "batch"),
    [*((name, SPLIT) for name in models.MODELS), *((name, {}) for name in ("qwen3_5_moe", "gemma4", "mixtral"))],
)
def test_the_gradient_equals_stocks_with_split_groups_and_whole_ones(saved, tmp_path, name, batch, monkeypatch):
    """Micro-batches of 4 hold parts of two groups. A balancing loss depends on that, so both sides split alike."""
    flags = {"beta": 0.3, "rows": rows_for(name, [0, 1, 3, 1])} | batch
    ours, stock = (make_trainer(saved(name), tmp_path / str(stock), stock=stock, **flags) for stock in (False, True))
    for reorder in ("shuffle_sequence_dict", "permute_sequence_dict"):
        monkeypatch.setattr(f"trl.trainer.grpo_trainer.{reorder}", lambda rows, *_: rows)
    tokens, means, compute_loss = [], {"kl": [], "entropy": []}, stock._compute_loss

    def counted(model, inputs):
        loss = compute_loss(model, inputs)
        tokens.append(int(inputs["completion_mask"].sum()))
        for key, values in means.items():
            values.append(stock._metrics["train"][key][-1])
        return loss

    monkeypatch.setattr(stock, "_compute_loss", counted)
    assert_close(gradients(ours), gradients(stock))
    assert ours.passes.packed and ours.model.is_gradient_checkpointing
    for key, values in means.items():  # we log a mean over the update's tokens, and stock one of micro-batches' means
        assert history(ours, key) == pytest.approx([fmean(values, tokens)], rel=1e-4), key
    if stock.aux_loss_enabled:
        assert history(ours, "aux_loss") == pytest.approx(history(stock, "aux_loss"), rel=1e-4)


def completion(ids):
    return Completion.of(ids, None, truncated=False)


@each_model
def test_log_probs_equal_padded_rows_and_one_completion_never_changes_anothers(saved, name):
    model, family, prompts = opened(saved(name))
    add_fused_lm_head(model)
    generator = torch.Generator().manual_seed(0)
    lengths = [(1, 70, 9), (12, 2), (7, 1), (3, 8)]
    pieces = [
        Piece(prompt, [completion(torch.randint(200, (n,), generator=generator).tolist()) for n in own])
        for prompt, own in zip(prompts, lengths, strict=True)
    ]

    @torch.no_grad()
    def logps(run, pieces):
        with run(model, model, family, pieces) as scores:
            return scores.logps

    found = logps(packed_scores, pieces)
    torch.testing.assert_close(found, logps(padded_scores, pieces), rtol=0, atol=2e-5)
    first, second, third = pieces[0].rows
    changed = logps(packed_scores, [replace(pieces[0], rows=[first, completion(second.ids[::-1]), third]), *pieces[1:]])
    assert (changed - found)[1:71].abs().max() > 0.01
    torch.testing.assert_close(
        changed[[0, *range(71, len(found))]], found[[0, *range(71, len(found))]], rtol=0, atol=2e-6
    )


@each_model
def test_the_engine_prefills_each_prompt_once_and_samples_what_generate_does(saved, name):
    model, family, prompts = opened(saved(name))
    sampling = Sampling(3, 14, tuple(range(20)), family.banned_ids, temperature=0.7)
    wanted, tokens = generate_plainly(model, family, prompts, sampling, SEEDS), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].numel()))
    engine = TransformersEngine(model, family)
    assert_same(engine.sample(prompts, sampling, SEEDS), wanted)
    sampled = sum(len({tuple(one.ids[:at]) for one in group for at in range(len(one.ids))}) for group in wanted)
    assert sum(tokens) == sum(len(prompt.ids) - 1 for prompt in prompts) + sampled
    assert_same(engine.sample(prompts[2:3], sampling, SEEDS[2:3]), wanted[2:3])  # nothing to prefill


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (kind, _) in models.MODELS.items() if kind in tiny.VISION_KINDS])
def test_lora_with_a_frozen_tower_that_runs_once_per_prompt(saved, tmp_path, name):
    rows = rows_for(name, range(4))

    def trainer(**flags):
        config = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        lora = {"peft_config": with_targets(config, tiny.load(saved(name)))}  # stock's would leave out the experts
        flags |= {"max_steps": 2, "num_iterations": 2, "learning_rate": 0.5}  # with a KL, stock would thaw the tower
        return make_trainer(saved(name), tmp_path / str("stock" in flags), keywords=lora, rows=rows, **flags)

    ours, calls = trainer(freeze_vision_tower=True), []
    stock = trainer(stock=True)
    decoder = {*stock.model.get_decoder().parameters()}
    for weight in stock.model.parameters():
        weight.requires_grad &= weight in decoder
    ours.family.tower(ours.passes.policy)[0].register_forward_hook(lambda *_: calls.append(1))
    assert_close(gradients(ours), gradients(stock))
    assert len(calls) == sum(map(bool, rows["images"]))


def test_an_attention_keyword_that_we_do_not_implement_is_refused():
    model, tokenizer = tiny.build("gemma2", {"head_dim": 64})  # it caps its scores, and is not listed as packable
    family = load_family(model.config, tokenizer)
    add_fused_lm_head(model)
    pieces = [Piece(family.encode(tiny.example()), [completion([1])])]
    with pytest.raises(ConfigError, match="softcap.*--share_prompt false"), packed_scores(model, model, family, pieces):
        pass
    assert "gemma2" in family.why_not_packable()


@pytest.mark.slow
def test_without_the_shared_prompt_none_of_our_attention_runs(saved, tmp_path, monkeypatch):
    for replaced in ("hooks.swapped_attention", "delta_net._forward"):
        monkeypatch.setattr(f"vlm_grpo.packing.{replaced}", None)
    flags = {"keywords": {"rollout_func": None}, "freeze_vision_tower": True, "beta": 0.1}
    trainer = make_trainer(saved("qwen3_5"), tmp_path, share_prompt=False, **flags)
    trainer.train()
    assert history(trainer, "rollout/logp_gap")[0] < 1e-4
