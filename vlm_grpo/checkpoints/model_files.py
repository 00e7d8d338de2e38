"""The model's own files: reading its weights back, and the model card."""

import re
from pathlib import Path

from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from transformers import PreTrainedConfig, PreTrainedModel

QUICK_START = """## Quick start

```python
from transformers import {loader}, AutoProcessor

model = {loader}.from_pretrained({place!r})
processor = AutoProcessor.from_pretrained({place!r})
```

"""


def load_weights(model: PreTrainedModel | PeftModel, checkpoint: str) -> None:
    """`Trainer` would go on with the weights that it had, in two cases.

    Qwen2-VL and others are saved under older weight names, which only `from_pretrained` translates. And beside a second
    adapter, such as the reference, `Trainer` loads only the adapters in subfolders, which leaves out the trained one.
    """
    if not isinstance(model, PeftModel):
        model.load_state_dict(type(model).from_pretrained(checkpoint, dtype=model.dtype).state_dict())
        return
    for name in model.peft_config:
        folder = Path(checkpoint, "" if name == "default" else name)
        if name in model.active_adapters or folder.is_dir():  # a resume may be the first to have a reference
            set_peft_model_state_dict(model, load_peft_weights(str(folder), "cpu"), name)


def correct_card(card: Path, config: PreTrainedConfig, place: str) -> None:
    """TRL's card says `None` for a model or a base model that is not on the Hub, and its example is for text."""
    loader = "AutoModelForImageTextToText" if hasattr(config, "vision_config") else "AutoModelForCausalLM"
    start = QUICK_START.format(loader=loader, place=place)
    base = f"`{Path(config.name_or_path).name}`" if config.name_or_path else "a local model"
    text = card.read_text(encoding="utf-8").replace("[None](https://huggingface.co/None)", base)
    card.write_text(re.sub(r"(?s)## Quick start\n.*?(?=## Training)", lambda _: start, text), encoding="utf-8")
