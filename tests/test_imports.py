"""The import rules between the package's folders."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "vlm_grpo"
PARTS = {path.name for path in PACKAGE.iterdir()}


def imports(path, for_types=True):
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if for_types or not ast.unparse(node).startswith("if TYPE_CHECKING")]
    nodes = list(ast.walk(tree))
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


LAYERS = [
    *("errors", "atomic", "terminal", "imports", "alarms", "random_state", "records", "markers", "flags"),
    *("distributed", "data", "sampling", "rewards", "families", "packing", "engines", "tools", "tasks", "config"),
    *("planning", "grpo", "methods", "runlog", "report", "checkpoints", "evaluation", "training", "demo", "cli"),
    "__main__",
]


def module_of(name):
    """The file that an imported name stands in, if it is one of ours."""
    path = PACKAGE.parent.joinpath(*name.split("."))
    files = (path.with_suffix(".py"), path / "__init__.py", path.parent.with_suffix(".py"), path.parent / "__init__.py")
    return next(file for file in files if file.exists()) if name.startswith("vlm_grpo.") else None


def test_no_import_points_upward():
    def layer(path):
        return LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))

    inner = set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}
    pairs = [(path, used) for path in inner for used in map(module_of, imports(path)) if used in inner]
    assert pairs and [pair for pair in pairs if layer(pair[0]) < layer(pair[1])] == []


def test_no_files_import_each_other_in_a_cycle():
    graph = {path: set(map(module_of, imports(path, for_types=False))) - {None} for path in PACKAGE.rglob("*.py")}
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_the_algorithm_imports_no_trainer():
    names = {name for path in (PACKAGE / "grpo").glob("*.py") for name in imports(path)}
    assert names and not [name for name in names if name.endswith("Trainer") or name.startswith("trl")]
