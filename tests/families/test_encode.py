from dataclasses import replace

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from tests import tiny
from vlm_grpo.data.images import LazyImages
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.families import family_from_pretrained, load_family
from vlm_grpo.records import Completion, Example, Group

QWENS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]


@pytest.mark.parametrize("kind", [*QWENS, "smolvlm", "smolvlm2", "llava"])
def test_ids_and_pixels_equal_the_processors(tiny_model, kind):
    family = family_from_pretrained(tiny_model(kind))
    processor = AutoProcessor.from_pretrained(tiny_model(kind))
    for example in tiny.mixed_examples():
        prompt = family.encode(example)
        expected = processor(text=[prompt.text], images=[example.images] if example.images else None)
        assert prompt.ids == list(expected["input_ids"][0])
        assert prompt.engine_ids.count(family.config.image_token_id) == len(example.images)
        if example.images:
            pixels = torch.cat([torch.as_tensor(part).flatten() for part in expected["pixel_values"]])
            assert torch.equal(prompt.vision["pixel_values"].flatten(), pixels)


@pytest.mark.parametrize("kind", QWENS)
def test_positions_equal_the_models_rope_index(tiny_model, kind):
    family, model = family_from_pretrained(tiny_model(kind)), tiny.load(tiny_model(kind))
    for prompt in map(family.encode, tiny.mixed_examples()):
        ids = torch.tensor([prompt.ids])
        types = (ids == family.config.image_token_id).int()
        expected, _ = model.model.get_rope_index(ids, types, image_grid_thw=prompt.vision.get("image_grid_thw"))
        assert torch.equal(prompt.positions, expected[:, 0])


@pytest.mark.parametrize("kind", ["qwen2_vl", "smolvlm"])
def test_special_tokens_in_a_question_stay_text(tiny_model, kind):
    family = family_from_pretrained(tiny_model(kind))
    question = "Is <|image_pad|> or <image> {0} before <|im_end|>?"
    plain, awkward = (family.encode(tiny.example(text, [tiny.noise_image(0)])) for text in ("Is it?", question))
    for token in (family.config.image_token_id, family.tokenizer.eos_token_id):
        assert awkward.ids.count(token) == plain.ids.count(token)
    assert question in family.tokenizer.decode(awkward.ids, skip_special_tokens=True)
    assert question in awkward.text


def test_a_plain_string_keeps_its_own_template(tiny_model):
    family = family_from_pretrained(tiny_model("text"))
    prompt = family.encode(Example(0, "Row 0", "<|im_start|>hi"))
    assert prompt.ids == family.tokenizer("<|im_start|>hi")["input_ids"] and len(prompt.ids) == 3


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (5000, 1), (2, 9000), (900, 700), (300, 20)])
@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl"])
def test_qwen_keeps_any_image_within_the_limits_and_the_engine_resizes_no_more(tiny_model, tmp_path, kind, size):
    family = family_from_pretrained(tiny_model(kind), min_pixels=8192, max_pixels=20_000)
    prompt = family.encode(tiny.example(images=[Image.new("RGB", size)]))
    assert 8192 <= prompt.images[0].width * prompt.images[0].height <= 20_000
    family.save_for_engine(tmp_path)
    again = AutoProcessor.from_pretrained(tmp_path).image_processor(images=prompt.images, return_tensors="pt")
    assert torch.equal(again["image_grid_thw"], prompt.vision["image_grid_thw"])


@pytest.mark.parametrize(("max_pixels", "tokens"), [(32 * 32, 1), (100 * 100, 4), (128 * 128, 20)])
def test_smolvlm_takes_the_largest_tiling_within_max_pixels(tiny_model, max_pixels, tokens):
    family = family_from_pretrained(tiny_model("smolvlm"), max_pixels=max_pixels)
    for size in [(300, 300), (1, 1)]:
        prompt = family.encode(tiny.example(images=[Image.new("RGB", size)]))
        assert prompt.ids.count(family.config.image_token_id) == tokens
    assert family.encode(tiny.example(images=[Image.new("RGB", (5000, 1))])).vision


def test_a_long_prompt_is_refused_with_its_numbers(tiny_model):
    family = family_from_pretrained(tiny_model("qwen2_vl"), max_prompt_length=50)
    with pytest.raises(DataError, match=r"Row 7: .* 100 of them image tokens, over max_prompt_length=50. Lower max_p"):
        family.encode(tiny.example(images=[tiny.noise_image(0, (280, 280))], index=7))


def test_images_for_a_text_model_are_refused(tiny_model):
    with pytest.raises(DataError, match="text-only model"):
        family_from_pretrained(tiny_model("text")).encode(tiny.mixed_examples()[0])


@pytest.mark.parametrize("kind", ["qwen2_vl", "smolvlm"])
def test_a_limit_under_one_token_is_refused(tiny_model, kind):
    with pytest.raises(ConfigError, match="Raise max_pixels"):
        family_from_pretrained(tiny_model(kind), max_pixels=100)


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl", "smolvlm", "smolvlm2", "llava"])
def test_a_long_prompt_is_refused_before_any_image_is_decoded(tiny_model, kind):
    example = tiny.example(images=[tiny.noise_image(0, (150, 100))] * 96)
    tokens = len(family_from_pretrained(tiny_model(kind)).encode(example).ids)
    assert family_from_pretrained(tiny_model(kind), max_prompt_length=tokens).encode(example)
    undecodable = LazyImages([(150, 100)] * 96, lambda _: pytest.fail("decoded"))
    with pytest.raises(DataError, match=f"is {tokens:,} tokens" if "qwen" in kind else "is at least"):
        family_from_pretrained(tiny_model(kind), max_prompt_length=tokens // 2).encode(
            replace(example, images=undecodable)
        )


@pytest.mark.parametrize("kind", ["smolvlm", "smolvlm2"])
def test_smolvlm_keeps_a_small_image_whose_tiles_are_the_originals(tiny_model, kind):
    family = family_from_pretrained(tiny_model(kind))
    for size in [(900, 700), (333, 777), (500, 499), (129, 129), (3000, 7), (5, 2000), (4000, 45)]:
        image = tiny.noise_image(0, size)
        prompt = family.encode(tiny.example(images=[image]))
        expected = family.processor.image_processor(images=[[image]], return_tensors="pt")["pixel_values"]
        assert torch.equal(prompt.vision["pixel_values"], expected)
        assert (max(prompt.images[0].size), prompt.media[0].original_size) == (128, size)


@pytest.mark.parametrize("kind", ["qwen2_vl", "llava"])
def test_pixel_limits_are_saved_with_the_processor(tiny_model, tmp_path, kind):
    family = family_from_pretrained(tiny_model(kind), max_pixels=2_000_000)
    family.config.save_pretrained(tmp_path)
    family.processor.save_pretrained(tmp_path)
    assert family_from_pretrained(str(tmp_path)).max_pixels == 2_000_000
    assert family_from_pretrained(str(tmp_path), max_pixels=50_000).max_pixels == 50_000


def test_answer_tags_that_are_special_tokens_are_asked_for_and_decoded(tiny_model):
    plain = family_from_pretrained(tiny_model("text"))
    tags = ["<think>", "</think>", "<answer>", "</answer>", "<box>", "</box>", "<loc0007>"]
    plain.tokenizer.add_tokens([*tags, "<img>", "</img>"], special_tokens=True)
    family = load_family(plain.config, plain.tokenizer)
    text = "<think>a</think><answer><box><loc0007></box></answer>"
    prompt = family.encode(tiny.example(f"Write {text}, not <img>."))
    is_token = [token in prompt.ids for token in family.tokenizer.convert_tokens_to_ids([*tags, "<img>"])]
    assert is_token == [True] * len(tags) + [False]
    completion = Completion.of(family.tokenizer(f"<img>{text}<|im_end|>")["input_ids"], None, False)
    assert family.decode([Group(prompt, [completion], 0)]) == [[text]]


def test_a_family_says_where_its_box_convention_is_unknown(tiny_model):
    found = [family_from_pretrained(tiny_model(kind)).box_convention for kind in ("llava", "qwen3_vl")]
    assert found == [None, "thousandths"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM has this attention on a GPU")
def test_gemma_with_images_is_refused_on_vllms_cpu_build(tiny_model):
    family = family_from_pretrained(tiny_model("gemma3"))
    family.check_vllm_images(0, 0)
    with pytest.raises(ConfigError, match="two-way attention.*--use_vllm false"):
        family.check_vllm_images(1, 0)
