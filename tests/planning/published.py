"""The sizes in the published config.json of each recipe's model, and its parameter count."""

import json


def _text(width, inner, layers, heads, key_heads, tied, vocabulary=151936):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    heads = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return sizes | heads | {"tie_word_embeddings": tied, "torch_dtype": "bfloat16", "use_sliding_window": False}


_MROPE = {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
_TOWER = {"depth": 32, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}
CONFIGS = {
    "Qwen/Qwen2-VL-7B-Instruct": {
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "model_type": "qwen2_vl",
        **_text(3584, 18944, 28, 28, 4, tied=False, vocabulary=152064),
        **_MROPE,
        "vision_config": _TOWER | {"embed_dim": 1280, "mlp_ratio": 4, "hidden_size": 3584},
    },
    "Qwen/Qwen2.5-VL-3B-Instruct": {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        **_text(2048, 11008, 36, 16, 2, tied=True),
        **_MROPE,
        "vision_config": _TOWER
        | {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048, "hidden_act": "silu"}
        | {"window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]},
    },
    "Qwen/Qwen3-1.7B": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        **_text(2048, 6144, 28, 16, 8, tied=True),
        "head_dim": 128,
    },
    "Qwen/Qwen2.5-Math-1.5B": {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        **_text(1536, 8960, 28, 12, 2, tied=True),
    },
}
CONFIGS["Qwen/Qwen2.5-VL-7B-Instruct"] = {
    **CONFIGS["Qwen/Qwen2.5-VL-3B-Instruct"],
    **_text(3584, 18944, 28, 28, 4, tied=False, vocabulary=152064),
    "vision_config": CONFIGS["Qwen/Qwen2.5-VL-3B-Instruct"]["vision_config"] | {"out_hidden_size": 3584},
}
SEVEN_B, THREE_B = list(CONFIGS)[:2]
_COUNTS = [8_291_375_616, 3_754_622_976, 1_720_574_976, 1_543_714_304, 8_292_166_656]
PARAMETERS = dict(zip(CONFIGS, _COUNTS, strict=True))


def _qwen3_5(width, inner, layers, heads, value_heads):
    text = _text(width, inner, layers, heads, 4, tied=False, vocabulary=248320) | {"head_dim": 256}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads, "mamba_ssm_dtype": "float32"}
    parts = {"text_config": text, "vision_config": {"out_hidden_size": width}}
    return {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5", **parts}


# These have the published models' main sizes, and Transformers' defaults for the rest.
HYBRID_9B, HYBRID_27B, THIRTY_TWO_B = "Qwen/Qwen3.5-9B", "Qwen/Qwen3.5-27B", "Qwen/Qwen2.5-VL-32B-Instruct"
CONFIGS[HYBRID_9B] = _qwen3_5(4096, 12288, 32, 16, 32)
CONFIGS[HYBRID_27B] = _qwen3_5(5120, 17408, 64, 24, 48)
for name, sizes in {"2B": (2048, 6144, 28, 16), "4B": (2560, 9728, 36, 32)}.items():
    CONFIGS[f"Qwen/Qwen3-VL-{name}-Instruct"] = {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "text_config": _text(*sizes, 8, tied=True),
        "vision_config": {"out_hidden_size": sizes[0]},
    }
CONFIGS[THIRTY_TWO_B] = {
    **CONFIGS[THREE_B],
    **_text(5120, 27648, 64, 40, 8, tied=False, vocabulary=152064),
    "vision_config": CONFIGS[THREE_B]["vision_config"] | {"out_hidden_size": 5120},
}


def config_folder(name, parent):
    """A folder that holds nothing but the model's config.json."""
    folder = parent / name.split("/")[-1]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return str(folder)
