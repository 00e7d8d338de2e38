"""From flags to tools."""

from functools import partial
from types import SimpleNamespace

import pytest

from tests.launching import flags, write_rows
from vlm_grpo.cli import main
from vlm_grpo.errors import ConfigError
from vlm_grpo.rewards import zoom_reward
from vlm_grpo.tools import Toolbox

SOURCE = '''
def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One number.
        b: Another.
    """
    return a + b

def bare(a): ...

class Game:
    def reset(self, **row): ...
    def get_reward(self): ...
    def _private(self): ...
    def move(self) -> str:
        """Move."""

    @property
    def costly(self):
        raise AssertionError

class NoReset: ...
'''


@pytest.fixture
def of(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    return lambda **flags: Toolbox.of(SimpleNamespace(**flags))


def test_names_and_files_are_loaded(of):
    assert of(tools=["own.py:add", "zoom"]).names == ["add", "image_zoom_in_tool"]
    assert of(environment=["a=zoom", "b=own.py:Game"]).names == ["image_zoom_in_tool", "move"]
    rewards, weights = of(environment=["own.py:Game"]).with_rewards(["none"], None)
    assert ([reward.__name__ for reward in rewards], weights) == (["Game"], None)
    assert not of() and not of(environment=["none"], max_tool_calling_iterations=3)


@pytest.mark.parametrize("reward", ["zoom", zoom_reward, partial(zoom_reward)], ids=["name", "function", "partial"])
def test_the_zoom_reward_needs_a_tool(of, reward):
    assert of(tools=["zoom"]).with_rewards([reward], None) == ([reward], None)
    with pytest.raises(ConfigError, match="always 0 with no tools. Pass --environment zoom"):
        of(environment=["none"]).with_rewards(["accuracy", reward], None)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_command_refuses_the_zoom_reward_with_no_tool(command, tiny_model, tmp_path, capsys):
    given = flags(model_name_or_path=tiny_model(), dataset_name=write_rows(tmp_path), output_dir=tmp_path / "out")
    assert main([command, *given, "--reward_funcs", "accuracy", "zoom"]) == 1
    assert "always 0 with no tools" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tools": ["crop"]}, "no tool named 'crop'. Use zoom"),
        ({"tools": ["own.py"]}, "Write own.py:NAME"),
        ({"tools": ["other.py:add"]}, "The tool 'other.py:add': there is no file"),
        ({"environment": ["own.py:Gam"]}, "It has: add, bare, Game"),
        ({"tools": ["own.py:bare"]}, "`bare` cannot be described.*no docstring"),
        ({"tools": ["own.py:add"] * 2}, "Two tools are named add"),
        ({"environment": ["own.py:NoReset"]}, "NoReset has no `reset`"),
        ({"environment": ["own.py:add"]}, "add is missing a required argument: 'a'.*goes in --tools"),
        ({"tool_call_format": "hermes", "max_tool_images": 8}, "tool_call_format=hermes has no effect"),
        ({"environment": ["zoom", "own.py:Game"]}, "Give each a name"),
        ({"tools": ["zoom"], "tool_timeout": float("nan")}, "tool_timeout=nan"),
        ({"max_tool_calling_iterations": 2}, "no effect here. Pass --tools or --environment"),
        ({"tools": ["own.py:add"], "zoom_pixels": 4096}, "no effect here. Pass --environment zoom"),
    ],
)
def test_what_cannot_work_is_refused_with_a_remedy(of, flags, message):
    with pytest.raises(ConfigError, match=message):
        of(**flags)
