"""What every family has in common. It is all that a text-only model needs."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.families.layers import Layer, layers_of, why_not_packable
from vlm_grpo.families.prompting import prompt_text
from vlm_grpo.families.template import SEAM, Processor, Template
from vlm_grpo.records import Clip, Example, Group, Media, Prompt, Span

Shown = Sequence[Image.Image | Clip]  # resized, and in the order of the text
Expanded = tuple[list[int], dict[str, Tensor]]  # the ids with each placeholder expanded, and the tower's inputs

FILLER = -1  # the row number of a prompt that only keeps the ranks in step
IGNORED = -100  # the label of a position that is not scored
PER_TOKEN = ("token_type_ids", "mm_token_type_ids")  # of a processor's outputs, those that are not for the tower
DEFAULT_MAX_PIXELS = 1280 * 28 * 28  # 1,280 tokens per image for Qwen2-VL
BOX_CONVENTIONS = {"qwen2_5_vl": "resized", "gemma4": "thousandths_yx"} | dict.fromkeys(
    ("qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "internvl", "glm4v"), "thousandths"
)


def no_video(config: PreTrainedConfig, subject: str) -> DataError:
    return DataError(
        f"{subject}, but video is not supported for {config.model_type}. "
        "Choose a Qwen vision model or SmolVLM2, or give the frames as images."
    )


class Family:
    """Turns examples into one kind of model's inputs.

    By default, an image is scaled to the pixel limits, and the model's own processor then cuts it.
    """

    counts_exactly = False  # whether `_image_tokens` is the count, or only a lower bound
    takes_video = False
    text_placeholders: tuple[str, ...] = ()  # that the chat template writes, and that are no tokens
    processor_options: dict[str, bool] = {}  # for the image processor
    tower_inputs: tuple[str, ...] = ("pixel_values",)  # what the model takes of the image processor's outputs
    token_types: tuple[str, ...] = ()  # the model's inputs that mark the image tokens of padded rows
    whole_image_kinds: tuple[str, ...] = ()  # the kinds of layer in which an image's tokens all see each other
    splits_features = False  # whether the model wants a tuple of tensors of features, and not one tensor
    tower_takes_segments = False  # whether the tower's attention is told where each image and window ends
    vllm_takes_several_images = True  # whether vLLM gives such a row the tokens that the processor does

    def __init__(
        self,
        config: PreTrainedConfig,
        processor: Processor,
        *,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        max_prompt_length: int | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.config = config
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.has_tower = hasattr(processor, "image_processor")
        self.max_prompt_length = max_prompt_length
        self.context_length: int = getattr(config.get_text_config(), "max_position_embeddings", 1 << 31)
        self.box_convention = BOX_CONVENTIONS.get(config.model_type)  # in which it writes boxes; None if unknown
        placeholder_ids = (
            getattr(config, name, None) for name in ("image_token_id", "video_token_id", "audio_token_id")
        )
        self.banned_ids: tuple[int, ...] = tuple(token for token in placeholder_ids if token is not None)
        placeholders = [*self.tokenizer.convert_ids_to_tokens(list(self.banned_ids)), *self.text_placeholders]
        self.template = Template(processor, placeholders, chat_template_kwargs or {})
        if self.has_tower:
            # Limits that were given are saved with the processor, and are the defaults when it is opened again.
            if min_pixels or max_pixels:
                processor.image_processor.trained_pixels = [min_pixels, max_pixels]
            self._limit_pixels(*getattr(processor.image_processor, "trained_pixels", (None, None)))

    # ---- prompts

    def encode(self, example: Example) -> Prompt:
        if example.videos:
            raise no_video(self.config, f"{example.origin} has a video")
        self.check_sees(example, example.images, "it has images")
        text = self._prompt_text(example)
        lacks_start = isinstance(example.prompt, str) and not text.startswith(self.tokenizer.bos_token or "\0")
        engine_ids = self.template.tokenize(text, add_special_tokens=lacks_start)
        if not engine_ids:
            raise DataError(f"{example.origin}: the prompt is empty. Give it a question, or remove the row.")
        if example.images:
            image_tokens = self._image_tokens(example)  # before any pixel is decoded
            tokens = len(engine_ids) - len(example.images) + image_tokens
            self._check_length(example, tokens, image_tokens, self.counts_exactly)
        return self._prompt(example, text, self._span(example, text, engine_ids, example.images, {}))

    def planned_tokens(self, example: Example) -> tuple[int, int] | None:
        """The length of a prompt with videos, and its visual tokens, without decoding them. None for other rows."""
        return None

    def visual_tokens(self, ids: Sequence[int]) -> int:
        return sum(token in self.banned_ids for token in ids)

    def encode_reply(self, example: Example, text: str, images: Sequence[Image.Image] = ()) -> Span:
        """What the model reads between two of its turns. `text` is rendered, with one placeholder per image."""
        return self._span(example, text, self.template.tokenize(text), images, {})

    def vision_of(self, example: Example, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        """A reply's `vision` again, from its images as they were resized."""
        return self._shown_alone(example, images)[1] if images else {}

    def filler(self, with_image: bool) -> Prompt:
        """A tiny prompt, for a rank that must call the model (and its tower) only because the other ranks do."""
        images = [self._resize(Image.new("RGB", (64, 64), "white"))] if with_image and self.has_tower else []
        example = Example(FILLER, "The filler", [], images)
        ids, vision = self._shown_alone(example, images) if images else ([self.tokenizer.eos_token_id] * 2, {})
        positions = self._positions(ids, vision, images)
        return Prompt(ids, [], vision, example=example, text="", engine_ids=ids, positions=positions)

    def _span(
        self, example: Example, text: str, engine_ids: list[int], images: Sequence[Image.Image], clips: dict[int, Clip]
    ) -> Span:
        """`clips` are by their places among the images and clips."""
        media = [Media(self._resize(image), image.size) for image in images]
        shown: list[Image.Image | Clip] = [each.image for each in media]
        for place, clip in clips.items():
            shown.insert(place, clip)
        ids, vision = self._expand(example, text, shown) if shown else (engine_ids, {})
        positions = self._positions(ids, vision, shown)
        return Span(ids, media, vision, list(clips.values()), engine_ids=engine_ids, positions=positions)

    def _prompt(self, example: Example, text: str, span: Span) -> Prompt:
        self._check_length(example, len(span.ids), self.visual_tokens(span.ids))
        return Prompt(**vars(span), example=example, text=text.replace(SEAM, ""))

    def _shown_alone(self, example: Example, images: Sequence[Image.Image]) -> Expanded:
        text = self.template.render([{"role": "user", "content": [{"type": "image"}] * len(images)}])
        return self._expand(example, text, images)

    def stop_ids(self, generation_config: GenerationConfig) -> tuple[int, ...]:
        declared = getattr(generation_config, "eos_token_id", None)
        ids = [self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        return tuple(dict.fromkeys(token for token in ids if token is not None))

    def decode(self, groups: Sequence[Group]) -> list[list[str]]:
        return [[self.template.decode(completion.ids) for completion in group.completions] for group in groups]

    def check_sees(self, example: Example, images: Sequence[Image.Image], subject: str) -> None:
        if images and not self.has_tower:
            raise DataError(
                f"{example.origin}: {subject}, but {self.config.model_type} is a text-only model. "
                "Choose a vision-language model, or give it text alone."
            )

    def check_not_huge(
        self, example: Example, text: str, subject: str, flag: str = "", limit: int | None = None
    ) -> None:
        """Before `text` is tokenised. `flag` names the limit on its tokens, by default the prompt's."""
        flag, limit = (flag, limit) if flag else ("max_prompt_length", self.max_prompt_length)
        if self.template.is_far_over(text, limit or self.context_length):
            bound = f"{flag}={limit}" if limit else f"the model's {self.context_length:,}"
            raise DataError(
                f"{example.origin}: {subject} has {len(text):,} characters, far over {bound} tokens. Shorten it."
            )

    def _prompt_text(self, example: Example) -> str:
        text = prompt_text(self.template, example)
        self.check_not_huge(example, text, "the prompt")
        return text

    def _check_length(self, example: Example, tokens: int, image_tokens: int, is_exact: bool = True) -> None:
        if self.max_prompt_length is None or tokens <= self.max_prompt_length:
            return
        kind, limit = ("visual", "video_total_pixels or max_frames") if example.videos else ("image", "max_pixels")
        share = f" {image_tokens:,} of them {kind} tokens," if image_tokens else ""
        remedy = f"Lower {limit}" if image_tokens else "Shorten it"
        raise DataError(
            f"{example.origin}: the prompt is {'' if is_exact else 'at least '}{tokens:,} tokens,{share} over "
            f"max_prompt_length={self.max_prompt_length}. {remedy}, raise the limit, or pass --skip_bad_rows."
        )

    def check_vllm_images(self, in_row: int, from_tools: int) -> None:
        if (images := in_row + from_tools) > 1 and not self.vllm_takes_several_images:
            raise ConfigError(
                f"A row {'and its tools can have' if from_tools else 'has'} {images} images, and vLLM gives this "
                "model other tokens than Transformers does for a row with more than one. Pass --use_vllm false."
            )
        if images and self.whole_image_kinds and not torch.cuda.is_available():
            raise ConfigError("On a CPU, vLLM lacks this model's two-way attention in images. Pass --use_vllm false.")

    # ---- model inputs

    def why_not_packable(self) -> str | None:
        """Why a group cannot share its prompt on this model, or None if it can."""
        return why_not_packable(self.config.get_text_config())

    def layers(self, model: nn.Module) -> list[Layer]:
        return layers_of(model, self.whole_image_kinds)

    @property
    def takes_features(self) -> bool:
        """Whether the model can be given `image_features` in place of pixels."""
        return self.has_tower

    @property
    def whole_image_ids(self) -> tuple[int, ...]:
        """The tokens that make up an image, if any layer needs to know."""
        return (self.config.image_token_id,) if self.whole_image_kinds else ()

    def model_ids(self, input_ids: Tensor) -> Tensor:
        """The ids that the model takes beside `image_inputs`."""
        return input_ids

    def position_ids(self, positions: Tensor) -> Tensor:
        """[A, rows, T] in the shape that the model takes."""
        return positions[0]

    def image_inputs(self, spans: Sequence[Span], device: torch.device) -> dict[str, Any]:
        """The keywords that carry images and videos, or a frozen tower's features of them, into the model."""
        spans = [span for span in spans if span.vision]
        if not spans:
            return {}
        if all(span.cache for span in spans):
            features = torch.cat([span.cache["features"] for span in spans], dim=1).to(device)
            return {"mm_encoder_outputs": {"image": self._tower_output(features)}}
        return {name: tensor.to(device) for name, tensor in self._join_vision(spans).items()}

    def collate(
        self,
        prompts: Sequence[Prompt],
        dummy_image: bool = False,
        device: torch.device | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> dict[str, Any]:
        """One right-padded row per prompt. With `dummy_image`, a batch with no image gets a last row that has one."""
        device = device or torch.device("cpu")
        if dummy_image and self.has_tower and not any(span.vision for prompt in prompts for span in prompt.spans):
            prompts = [*prompts, self.filler(with_image=True)]
        longest = max(len(prompt.ids) for prompt in prompts)
        width = longest + -longest % (pad_to_multiple_of or 1)

        def padded(rows: list[list[int]], value: int) -> Tensor:
            return torch.stack([pad(torch.tensor(row), (0, width - len(row)), value=value) for row in rows]).to(device)

        input_ids = padded([prompt.ids for prompt in prompts], self.tokenizer.eos_token_id)
        return {
            "input_ids": self.model_ids(input_ids),
            "attention_mask": padded([[1] * len(prompt.ids) for prompt in prompts], 0),
            **self.image_inputs([span for prompt in prompts for span in prompt.spans], device),
            **self._row_inputs(prompts, input_ids),
        }

    def save_for_engine(self, folder: str | Path) -> None:
        """Write the config and a processor that makes of `Prompt.images` the pixels that the policy sees."""
        self.config.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    # ---- the vision tower

    def tower(self, model: PreTrainedModel) -> list[nn.Module]:
        """All that stands beside the language model: the encoder, the projector, and any weight of their own."""
        if not self.has_tower:
            return []
        decoder, head = model.get_decoder(), model.get_output_embeddings()
        parent = next(module for module in model.modules() if decoder in module.children())
        loose = list(parent.parameters(recurse=False))
        beside = [module for module in parent.children() if module not in (decoder, head)]
        return [*beside, nn.ParameterList(loose)] if loose else beside

    def image_features(self, model: PreTrainedModel, span: Span) -> Tensor:
        """[levels, image tokens, width]. Qwen3-VL's tower has further levels, which feed the first decoder layers."""
        output = model.base_model.get_image_features(**self.image_inputs([span], model.device), return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([torch.cat(list(level)) for level in levels])

    def _tower_output(self, features: Tensor) -> SimpleNamespace:
        """`image_features` in the form that the model takes as `mm_encoder_outputs`."""
        first, *deeper = [(level,) if self.splits_features else level[None] for level in features]
        return SimpleNamespace(pooler_output=first, deepstack_features=deeper)

    # ---- where families differ

    def _limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        self.min_pixels = min_pixels or 1
        self.max_pixels = max_pixels or max(DEFAULT_MAX_PIXELS, self.min_pixels)

    def _image_tokens(self, example: Example) -> int:
        """The tokens that its images become, from their sizes alone."""
        sizes = [self._target_size(*image.size)[::-1] for image in example.images]
        return sum(self.processor._get_num_multimodal_tokens(image_sizes=sizes).num_image_tokens)

    def _resize(self, image: Image.Image) -> Image.Image:
        """The image within the limits, and decoded."""
        return image.resize(self._target_size(*image.size))

    def _target_size(self, width: int, height: int) -> tuple[int, int]:
        scale = math.sqrt(min(max(width * height, self.min_pixels), self.max_pixels) / (width * height))
        return max(1, int(width * scale)), max(1, int(height * scale))

    def _expand(self, example: Example, text: str, shown: Shown, **options: bool) -> Expanded:
        options |= self.processor_options
        processed = self.processor.image_processor(images=[list(shown)], return_tensors="pt", **options)
        ids = self._expanded_ids(example, text, processed, len(shown))
        return ids, {name: processed[name] for name in self.tower_inputs}

    def _expanded_ids(self, example: Example, text: str, processed: Mapping[str, object], count: int) -> list[int]:
        first, *rest = self._split(example, text, "image", count)
        expanded = (self.processor.replace_image_token(processed, number) + part for number, part in enumerate(rest))
        return self.template.tokenize(first + "".join(expanded))

    def _split(self, example: Example, text: str, kind: str, count: int) -> list[str]:
        """The text around its `count` placeholders for an image, or for a video."""
        parts = text.split(getattr(self.processor, f"{kind}_token"))
        if len(parts) != count + 1:
            raise DataError(
                f"{example.origin} has {count} {kind}(s), but the chat template wrote {len(parts) - 1} placeholder(s). "
                f"Give the row a conversational prompt, with its {kind}s in a user turn, and use a chat template that "
                f"takes {kind}s."
            )
        return parts

    def _positions(self, ids: list[int], vision: dict[str, Tensor], shown: Shown) -> Tensor:
        return torch.arange(len(ids))[None]

    def _join_vision(self, spans: Sequence[Span]) -> dict[str, Tensor]:
        names = [name for name in spans[0].vision if name not in PER_TOKEN]
        return {name: _pad_and_join([span.vision[name] for span in spans]) for name in names}

    def _row_inputs(self, prompts: Sequence[Prompt], input_ids: Tensor) -> dict[str, Tensor]:
        """What padded rows need for each token beside its id."""
        return {name: (input_ids == self.config.image_token_id).long() for name in self.token_types}


def _pad_and_join(tensors: list[Tensor]) -> Tensor:
    """Join along the first axis, padding the others with zeros as processors do for a batch."""
    if len({tensor.shape[1:] for tensor in tensors}) == 1:
        return torch.cat(tensors)
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    padded = [tensor.new_zeros(len(tensor), *shape) for tensor in tensors]
    for target, tensor in zip(padded, tensors, strict=True):
        target[tuple(slice(size) for size in tensor.shape)] = tensor
    return torch.cat(padded)
