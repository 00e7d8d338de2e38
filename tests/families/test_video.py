"""Videos against the real processors and the models' own video path, and the limits on their size."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from data_tools.first_color import write_video
from tests import tiny
from tests.data.clips import open_video
from vlm_grpo.data.video import Video, VideoSampling
from vlm_grpo.errors import DataError
from vlm_grpo.families import check_takes_video, family_from_pretrained, load_family
from vlm_grpo.planning.lengths import longest_prompts
from vlm_grpo.records import Example

QWENS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
KINDS = [*QWENS, "smolvlm2"]


@pytest.fixture
def decoded(monkeypatch):
    """The videos that were decoded."""
    found, sample = [], Video.sample
    monkeypatch.setattr(Video, "sample", lambda video, *more: found.append(video) or sample(video, *more))
    return found


def processed_by(processor, prompt, **options):
    """What the processor makes of the same frames and their true times."""
    metadata = [
        VideoMetadata(count, 1 / clip.timestamps[1], duration=video.duration, frames_indices=list(range(count)))
        for clip, video in zip(prompt.clips, prompt.example.videos, strict=True)
        for count in [len(clip.frames)]
    ]
    text = processor.apply_chat_template(prompt.example.prompt, add_generation_prompt=True)
    media = {"videos": [[np.stack(clip.frames) for clip in prompt.clips]], "images": prompt.images or None}
    options |= {"do_resize": False, "do_sample_frames": False, "video_metadata": metadata}
    return processor(text=[text], **media, return_tensors="pt", **options)


@pytest.mark.parametrize("kind", QWENS)
def test_qwen_gets_the_processors_ids_and_computes_what_its_own_video_path_does(tiny_model, kind):
    family, model = family_from_pretrained(tiny_model(kind)), tiny.load(tiny_model(kind))
    for prompt in map(family.encode, tiny.video_examples()[:2]):
        expected = processed_by(AutoProcessor.from_pretrained(tiny_model(kind)), prompt)
        assert prompt.ids == expected["input_ids"][0].tolist()
        assert family.planned_tokens(prompt.example) == (
            len(prompt.ids),
            int(expected["mm_token_type_ids"].bool().sum()),
        )
        inputs = family.collate([prompt])
        wanted = model(**expected, position_ids=prompt.positions[:, None]).logits
        torch.testing.assert_close(model(**inputs).logits, wanted, rtol=0, atol=1e-5)


def test_smolvlm2_gets_the_processors_ids_and_pixels(tiny_model):
    family = family_from_pretrained(tiny_model("smolvlm2"))
    prompt = family.encode(tiny.example(videos=[tiny.noise_video(0, frames=11, fps=0.15)]))
    expected = processed_by(AutoProcessor.from_pretrained(tiny_model("smolvlm2")), prompt)
    assert prompt.ids == expected["input_ids"][0].tolist()
    assert torch.equal(prompt.vision["pixel_values"], expected["pixel_values"])
    assert family.planned_tokens(prompt.example) == (len(prompt.ids), 11 * 4)
    assert "Frame from 01:06:" in family.tokenizer.decode(prompt.ids)


@pytest.mark.parametrize("kind", QWENS)
def test_positions_equal_transformers_while_a_clip_is_wider_than_it_is_long(tiny_model, kind):
    family, model = family_from_pretrained(tiny_model(kind)), tiny.load(tiny_model(kind))
    video = tiny.noise_video(0, (320, 64), frames=6, fps=2.0)
    prompt = family.encode(tiny.example(images=[tiny.noise_image(0)], videos=[video], order=["video", "image"]))
    processed = dict(processed_by(family.processor, prompt))
    given = {name: value for name, value in processed.items() if "grid" in name or name.endswith("ids")}
    assert torch.equal(prompt.positions, model.model.get_rope_index(**given)[0][:, 0])


@pytest.mark.parametrize(("kind", "last"), [("qwen2_vl", 7), ("qwen2_5_vl", 7 * 4 * 4)])
def test_text_goes_on_after_the_largest_position_of_a_long_clip(tiny_model, kind, last):
    """Eight pairs of frames, 4 s apart. The tiny Qwen2.5-VL counts 4 positions per second."""
    family = family_from_pretrained(tiny_model(kind))
    prompt = family.encode(tiny.example(videos=[tiny.noise_video(0, (56, 56), frames=16, fps=0.5)]))
    start = prompt.ids.index(family.config.video_token_id)
    assert prompt.positions[0, start + 8 * 4 - 1] == start + last
    assert prompt.positions[:, start + 8 * 4].tolist() == [start + last + 1] * 3


@pytest.mark.parametrize("fps", [0.7, 0.13, 2.9, 1e-4])
def test_qwen2_5_vl_tells_the_engine_a_rate_that_survives_bf16_and_stays_within_its_table(tiny_model, fps):
    family = family_from_pretrained(tiny_model("qwen2_5_vl"))
    prompt = family.encode(tiny.example(videos=[tiny.noise_video(0, fps=fps)]))
    [clip], config = prompt.clips, family.config
    seconds = torch.tensor(2 / VideoMetadata(**clip.metadata).sampled_fps)
    assert seconds == seconds.bfloat16().float()
    assert prompt.positions.max() < config.text_config.max_position_embeddings
    assert fps == 1e-4 or seconds == pytest.approx(2 / fps, rel=0.004)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_wide_clip_fits_the_default_prompt_length(tiny_model, tmp_path, decoded, kind):
    write_video(tmp_path / "long.mp4", [tiny.noise_image(0, (8, 8)).resize((1280, 720))] * 40, 1 / 60)
    example = tiny.example(videos=[open_video(str(tmp_path / "long.mp4"))])
    tokens, visual = family_from_pretrained(tiny_model(kind)).planned_tokens(example)
    assert visual < tokens <= 4096 and not decoded
    assert visual == 32 * 4 if kind == "smolvlm2" else 1300 < visual <= 2048


@pytest.mark.parametrize("size", [(1, 1), (900, 2), (3, 700), (333, 257)])
@pytest.mark.parametrize("kind", KINDS)
def test_any_shape_and_a_single_frame_stay_within_the_budget(tiny_model, decoded, kind, size):
    family = family_from_pretrained(tiny_model(kind))
    for frames in (1, 7):
        video = tiny.noise_video(0, size, frames, total_pixels=5 * 64 * 64)
        prompt = family.encode(tiny.example(videos=[video]))
        [clip] = prompt.clips
        assert 0 < sum(frame.width * frame.height for frame in clip.frames) <= 5 * 64 * 64
        assert len(clip.timestamps) == len(clip.frames) and prompt.positions.size(1) == len(prompt.ids)
    assert len(decoded) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_that_is_too_long_is_refused_before_decoding(tiny_model, decoded, kind):
    example = tiny.example(videos=[tiny.noise_video(0)])
    tokens, _ = family_from_pretrained(tiny_model(kind)).planned_tokens(example)
    with pytest.raises(DataError, match=f"Row 0: the prompt is {tokens} tokens.*video_total_pixels"):
        family_from_pretrained(tiny_model(kind), max_prompt_length=tokens - 1).encode(example)
    assert not decoded
    assert len(family_from_pretrained(tiny_model(kind), max_prompt_length=tokens).encode(example).ids) == tokens


@pytest.mark.parametrize("kind", ["qwen2_vl", "smolvlm2"])
def test_a_placeholder_in_a_question_stays_text(tiny_model, kind):
    family, question = family_from_pretrained(tiny_model(kind)), "Is <video> or <|video_pad|> here?"
    prompt = family.encode(tiny.example(question, videos=[tiny.noise_video(0)]))
    assert question in family.tokenizer.decode(prompt.ids, skip_special_tokens=True) and question in prompt.text


def test_beside_a_video_smolvlm2_takes_a_tools_image_as_one_tile_too(tiny_model):
    family, image = family_from_pretrained(tiny_model("smolvlm2")), tiny.noise_image(0, (200, 200))
    for example, tiles in ((tiny.example(), 5), (tiny.example(videos=[tiny.noise_video(0)]), 1)):
        reply = family.encode_reply(example, "<image>", [image])
        assert reply.vision["pixel_values"].size(1) == tiles
        assert torch.equal(family.vision_of(example, reply.images)["pixel_values"], reply.vision["pixel_values"])


def test_a_prompt_with_no_place_for_its_video_is_refused(tiny_model):
    example = Example(0, "Row 0", "<|video_pad|>What?", videos=[tiny.noise_video(0)])
    with pytest.raises(DataError, match="Row 0 has 1 video.*wrote 0 placeholder"):
        family_from_pretrained(tiny_model()).encode(example)


def test_an_image_with_no_place_beside_a_video_is_refused_before_decoding(tiny_model, decoded):
    example = tiny.example(images=[tiny.noise_image(0)], videos=[tiny.noise_video(0)], order=["video"])
    with pytest.raises(DataError, match="Row 0 has 1 image.*wrote 0 placeholder"):
        family_from_pretrained(tiny_model()).encode(example)
    assert not decoded


@pytest.mark.parametrize("kind", ["text", "smolvlm", "glm4v", "gemma4", "llava"])
def test_a_family_with_no_video_refuses_it_from_the_config_alone(kind):
    model, processor = tiny.build(kind)
    with pytest.raises(DataError, match=f"video is not supported for {model.config.model_type}"):
        check_takes_video(model.config)
    with pytest.raises(DataError, match="Row 0 has a video"):
        load_family(model.config, processor).encode(replace(tiny.example(), videos=[None]))


def test_planning_decodes_only_the_clips_that_are_longer_than_any_before(tiny_model, decoded):
    family = family_from_pretrained(tiny_model())
    frames = [[tiny.noise_image(0)] * count for count in (4, 10, 6, 10, 8)]
    examples = [tiny.example(videos=[open_video(each, VideoSampling())]) for each in frames]
    assert [prompt.example for prompt in longest_prompts(examples, family, skips_faults=False)] == [examples[1]] * 2
    assert len(decoded) == 2
