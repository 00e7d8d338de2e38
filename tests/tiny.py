"""Tiny random models of each family, with the real processors over a byte alphabet."""

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from vlm_grpo.data.layouts.refs import read_video_ref
from vlm_grpo.data.video import Video, VideoSampling
from vlm_grpo.records import Example

FAMILIES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm", "text"]
QWEN3_NAMES = {"qwen3_vl": "Qwen3VL", "qwen3_vl_moe": "Qwen3VLMoe", "qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe"}
VISION_KINDS = ["qwen2_vl", "qwen2_5_vl", *QWEN3_NAMES, "smolvlm", "smolvlm2", "llava"]
VISION_KINDS += ["gemma3", "gemma4", "internvl", "llava_onevision", "glm4v"]
QWEN_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
SMOL_TOKENS = ["<|im_start|>", "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
VIDEO_KINDS = ["qwen2_vl", "qwen2_5_vl", *QWEN3_NAMES, "smolvlm2"]


def chat_template(image):
    return (
        "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
        "{% for part in message['content'] %}{% if part['type'] == 'image' %}"
        + image
        + ("{% elif part['type'] == 'video' %}" + QWEN_VIDEO if image == QWEN_IMAGE else "")
        + "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )


def byte_tokenizer(special, image=""):
    vocabulary = {character: number for number, character in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = tf.Qwen2Tokenizer(vocab=vocabulary, merges=[], eos_token="<|im_end|>", padding_side="left")
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    tokenizer.chat_template = chat_template(image)
    return tokenizer


def text_settings(tokenizer, changes):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 8192,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **changes,
    }


def special_layers(kind):
    """Small experts and delta nets, for the kinds that have them."""
    settings = {}
    if "moe" in kind:
        settings |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        settings |= {"router_aux_loss_coef": 0.5} | ({"shared_expert_intermediate_size": 64} if "3_5" in kind else {})
    if kind == "qwen3_vl_moe":
        settings |= {"norm_topk_prob": True}  # as in the Hub's configs; only vLLM reads it
    if kind.startswith("qwen3_5"):
        settings |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
        settings |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        settings |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    return settings


def make_sensitive(model):
    """A new delta net forgets within a token or two, and its convolution adds little. That would hide a lost state."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-5, -3)
        elif name.endswith("mm_input_projection_weight"):  # Gemma 3's starts as zeros, which would hide its images
            weight.data.normal_(0, 0.1)
        elif name.endswith("q_norm.weight") and "gemma4" in model.config.model_type:
            # Its only scaling of the scores: at 1, rounding errors grow layer by layer.
            weight.data /= len(weight) ** 0.5
        elif name.endswith("linear_attn.conv1d.weight"):
            weight.data.normal_(0, 1)
    return model


def qwen(kind, text, vision):
    tokenizer = byte_tokenizer(QWEN_TOKENS, QWEN_IMAGE)
    text = text_settings(tokenizer, text)
    width, head = text["hidden_size"], text["hidden_size"] // text["num_attention_heads"]
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [head // 8, head * 3 // 16, head * 3 // 16]}
    text["rope_parameters"] = rope
    tower = {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": width}
    patch = 14
    if kind == "qwen2_vl":
        name, video, tower = "Qwen2VL", tf.Qwen2VLVideoProcessor, {"embed_dim": 64, "hidden_size": width}
    elif kind == "qwen2_5_vl":
        name, video = "Qwen2_5_VL", tf.Qwen2VLVideoProcessor
        tower |= {"fullatt_block_indexes": [1], "window_size": 56}
    else:
        name, video, patch = QWEN3_NAMES[kind], tf.Qwen3VLVideoProcessor, 16
        tower |= {"num_position_embeddings": 64}
        text = special_layers(kind) | {"head_dim": head} | text
        if kind.startswith("qwen3_5"):  # which rotates a quarter of each head
            rope |= {"mrope_interleaved": True, "mrope_section": [head // 16, head // 32, head // 32]}
        else:
            tower |= {"deepstack_visual_indexes": [0]}
            rope |= {"mrope_interleaved": True, "mrope_section": [head * 3 // 16, head * 5 // 32, head * 5 // 32]}
    ids = tokenizer.convert_tokens_to_ids(QWEN_TOKENS[1:])
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    config = getattr(tf, f"{name}Config")(
        text_config=text,
        vision_config={"depth": 2, "num_heads": 1, "patch_size": patch, **tower, **vision},
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        **dict(zip(names, ids, strict=True)),
    )
    processor = getattr(tf, f"{name}Processor", tf.Qwen3VLProcessor)(
        image_processor=tf.Qwen2VLImageProcessor(patch_size=patch),
        tokenizer=tokenizer,
        video_processor=video(),
        chat_template=tokenizer.chat_template,
    )
    return getattr(tf, f"{name}ForConditionalGeneration"), config, processor


def smolvlm(kind, text, vision):
    tokenizer = byte_tokenizer(SMOL_TOKENS, "<image>")
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    name = "Idefics3" if kind == "smolvlm" else "SmolVLM"
    config = getattr(tf, f"{name}Config")(
        text_config={"model_type": "llama", **text_settings(tokenizer, text)},
        vision_config={**tower, "image_size": 64, "patch_size": 16, **vision},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    processor = getattr(tf, f"{name}Processor")(
        image_processor=getattr(tf, f"{name}ImageProcessor")(**sizes),
        tokenizer=tokenizer,
        image_seq_len=4,
        chat_template=tokenizer.chat_template,
        **({} if kind == "smolvlm" else {"video_processor": tf.SmolVLMVideoProcessor()}),
    )
    return getattr(tf, f"{name}ForConditionalGeneration"), config, processor


def llava(kind, text, vision):
    """A family that the package does not know."""
    tokenizer = byte_tokenizer(["<|im_start|>", "<image>"], "<image>")
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = tf.LlavaConfig(
        text_config=tf.LlamaConfig(**text_settings(tokenizer, text)),
        vision_config=tf.CLIPVisionConfig(**tower, image_size=32, patch_size=16),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    processor = tf.LlavaProcessor(
        image_processor=tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer=tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tokenizer.chat_template,
    )
    return tf.LlavaForConditionalGeneration, config, processor


def causal(kind, text, vision):
    tokenizer = byte_tokenizer(["<|im_start|>"])
    config = tf.AutoConfig.for_model(
        "qwen2" if kind == "text" else kind, **text_settings(tokenizer, special_layers(kind) | text)
    )
    return tf.AutoModelForCausalLM.from_config, config, tokenizer


def build(kind, text=None, vision=None, seed=0):
    """A model and its processor. `kind` is one of VISION_KINDS, "text" or a causal model type."""
    from tests.tiny_families import BUILDERS

    builders = {"smolvlm": smolvlm, "smolvlm2": smolvlm, "llava": llava} | BUILDERS
    builder = qwen if kind.endswith("_vl") or kind in QWEN3_NAMES else builders.get(kind, causal)
    construct, config, processor = builder(kind, dict(text or {}), dict(vision or {}))
    torch.manual_seed(seed)
    return make_sensitive(construct(config)), processor


def save(kind, folder, **options):
    model, processor = build(kind, **options)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def load(folder):
    config = tf.AutoConfig.from_pretrained(folder)
    return getattr(tf, config.architectures[0]).from_pretrained(folder)


def noise_image(seed, size=(84, 56)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def noise_video(seed, size=(64, 32), frames=12, fps=0.7, **sampling):
    """By default every frame is sampled, and the clip is far longer in time than it is wide in tokens."""
    images = [noise_image(1000 * seed + number, size) for number in range(frames)]
    return Video(
        read_video_ref(images), VideoSampling(**{"fps": fps, "frame_list_fps": fps, **sampling}), f"Row {seed}"
    )


def example(question="What is it?", images=(), index=0, solution="1", videos=(), order=None):
    """`order` lists the kinds of the parts before the question. By default the images come first."""
    kinds = order or ["image"] * len(images) + ["video"] * len(videos)
    messages = [{"role": "user", "content": [*({"type": kind} for kind in kinds), {"type": "text", "text": question}]}]
    columns = {"solution": solution}
    return Example(index, f"Row {index}", messages, list(images), question, solution, columns, list(videos))


def video_examples():
    """One video; two videos with an image between them and after them; an image alone; and text."""
    videos = [noise_video(1, (40, 70), frames=5, fps=3.0), noise_video(2, frames=4, fps=0.13)]
    images = [noise_image(4), noise_image(5, (70, 100))]
    return [
        example("What happens?", videos=[noise_video(0)]),
        example("Which is first?", images, 1, videos=videos, order=["video", "image", "video", "image"]),
        example("What is it?", [noise_image(0)], 2),
        example("Add 2 and 3.", [], 3),
    ]


def mixed_examples(with_images=True):
    """One, two and no images; the first and last have the same text and differ in their pixels alone."""
    images = [[noise_image(0)], [noise_image(1, (70, 100)), noise_image(2)], [], [noise_image(3)]]
    questions = ["What is it?", "What has changed?", "Add 2 and 3.", "What is it?"]
    return [example(questions[row], images[row] if with_images else [], row) for row in range(4)]
