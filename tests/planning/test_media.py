"""`vlm-grpo plan` with videos, and with tools that reply with images."""

import json
import re

import pytest

from data_tools.first_color import write_video
from tests import tiny
from tests.launching import flags
from vlm_grpo.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture
def plan(tiny_model, tmp_path, capsys):
    write_video(tmp_path / "clip.mp4", [tiny.noise_image(0, (112, 56))] * 40, fps=2)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"problem": "What?", "video": "clip.mp4", "solution": "1"}))

    def run(**values):
        """The prompt's tokens, those of them that are visual, and the activations."""
        words = flags(model_name_or_path=tiny_model(), dataset_name=tmp_path / "rows.jsonl", **values)
        words += flags(per_device_train_batch_size=8)
        capsys.readouterr()
        assert main(["plan", *words, "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        counts = re.findall(r"every prompt has ([\d,]+) tokens, (\d+) of them", " ".join(result["assumptions"]))[0]
        return *(int(count.replace(",", "")) for count in counts), result["activations_gib"]

    return run


def test_a_videos_tokens_follow_the_flags(plan):
    (_, all_frames, more), (_, few_frames, less) = plan(), plan(max_frames=4)
    assert (all_frames, few_frames) == (16 * 8, 2 * 8) and more > less


def test_tools_lengthen_the_prompt_and_their_images_take_memory(plan, tmp_path):
    tool = tmp_path / "tool.py"
    tool.write_text('def look() -> str:\n    """Look again."""\n    return ""\n')
    plain, text, images = plan(), plan(tools=f"{tool}:look", max_tool_images=0), plan(tools=f"{tool}:look")
    assert plain[0] < text[0] == images[0] and text[2] < images[2]
