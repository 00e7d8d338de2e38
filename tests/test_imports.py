"""The import rules between the package's folders."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "vlm_grpo"
PARTS = {path.name for path in PACKAGE.iterdir()}


def imports(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    found = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return found + [f"{node.module}.{a.name}" for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names]


def parts_importing(library):
    users = (p for p in PACKAGE.rglob("*.py") if any(f"{name}.".startswith(f"{library}.") for name in imports(p)))
    return {path.relative_to(PACKAGE).parts[0] for path in users}


@pytest.mark.parametrize(
    ("library", "parts"),
    [
        ("trl", {"training", "cli", "tools", "config", "distributed", "methods"}),
        ("accelerate", {"training", "config", "grpo"}),
        ("deepspeed", {"distributed", "engines", "checkpoints"}),
        ("vllm", {"engines"}),
        ("vlm_grpo.training", {"training", "cli", "demo", "__init__.py"}),
    ],
)
def test_a_library_is_imported_only_where_it_belongs(library, parts):
    assert set() < parts_importing(library) <= parts <= PARTS


@pytest.mark.parametrize("part", ["rewards", "data", "sampling", "runlog", "report"])
def test_a_folder_that_needs_no_model_imports_no_torch(part):
    assert part in PARTS and "packing" in parts_importing("torch")
    assert part not in parts_importing("torch")


def test_only_the_families_look_at_a_models_type():
    users = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py") if ".model_type" in path.read_text()}
    assert users == {"families"}
