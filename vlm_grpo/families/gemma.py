"""Gemma 3 and 4: sliding windows, and images whose tokens see each other in both directions."""

from vlm_grpo.families.base import Family
from vlm_grpo.families.layers import FULL, SLIDING

TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # per image: all that Gemma 4 takes


class Gemma3(Family):
    """Every image becomes one square of a fixed number of tokens."""

    processor_options = {"do_pan_and_scan": False}
    token_types = ("token_type_ids",)
    whole_image_kinds = FULL, SLIDING


class Gemma4(Family):
    """Every image is scaled to fill a budget of tokens."""

    tower_inputs = ("pixel_values", "image_position_ids")
    token_types = ("mm_token_type_ids",)
    splits_features = True

    @property
    def whole_image_kinds(self) -> tuple[str, ...]:  # type: ignore[override]
        return (SLIDING,) if self.config.text_config.use_bidirectional_attention == "vision" else ()

    def _limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """The limits choose the budget: the nearest to the processor's own that lies between them."""
        processor = self.processor.image_processor
        token = (processor.patch_size * processor.pooling_kernel_size) ** 2
        budgets = [budget for budget in TOKEN_BUDGETS if budget * token <= (max_pixels or budget * token)]
        budgets = [budget for budget in budgets if budget * token >= (min_pixels or 0)] or budgets[-1:]
        own = processor.max_soft_tokens
        processor.max_soft_tokens = min(budgets or TOKEN_BUDGETS[:1], key=lambda budget: abs(budget - own))
        super()._limit_pixels(min_pixels, max_pixels)
        self.max_pixels = max_pixels or max(self.max_pixels, processor.max_soft_tokens * token)
