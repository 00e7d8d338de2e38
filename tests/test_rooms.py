"""The import rules between the package's rooms."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "vlm_grpo"


def imports(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    found = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return found + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]


def rooms_importing(library):
    users = (p for p in PACKAGE.rglob("*.py") if any(f"{name}.".startswith(f"{library}.") for name in imports(p)))
    return {path.relative_to(PACKAGE).parts[0] for path in users}


@pytest.mark.parametrize(
    ("library", "rooms"),
    [
        ("trl", {"training"}),
        ("accelerate", {"training"}),
        ("deepspeed", {"training"}),
        ("vllm", {"rollout"}),
        ("vlm_grpo.training", {"training", "evaluation", "cli", "demo", "__init__.py"}),
    ],
)
def test_a_library_stays_in_its_rooms(library, rooms):
    assert rooms_importing(library) <= rooms


def test_rooms_that_need_no_model_import_no_torch():
    assert "packing" in rooms_importing("torch")
    assert not rooms_importing("torch") & {"rewards", "data", "sampling", "runlog", "report", "health"}


def test_only_the_families_look_at_a_models_type():
    users = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py") if ".model_type" in path.read_text()}
    assert users == {"families"}
