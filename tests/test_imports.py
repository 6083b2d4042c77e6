"""Imports point one way, including those inside functions."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parent.parent / "stepadapt"
# A module may import only from its own part of the package, or from a part in an earlier layer.
LAYERS = [
    {"core"},
    {"directions", "models", "checkpoints"},
    {"averaging", "diagnostics", "plot"},
    {"rules", "tuning"},
    {"optimizers"},
    {"__init__"},
    {"bench"},
    {"__main__"},
]


def read_import_graph():
    """Maps each of the package's modules to those that it imports."""
    paths = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts): path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }

    def resolve_module(name):
        """The module that is, or defines, `name`; or "" for another package's."""
        if not name or name in paths:
            return name
        if f"{name}.__init__" in paths:
            return f"{name}.__init__"
        return resolve_module(name.rpartition(".")[0])

    def list_imports(module):
        for node in ast.walk(ast.parse(paths[module].read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(source, module.rpartition(".")[0])
                yield from (f"{source}.{alias.name}" for alias in node.names)

    return {module: set(map(resolve_module, list_imports(module))) - {""} for module in paths}


@pytest.fixture(scope="module")
def graph():
    graph = read_import_graph()
    assert "stepadapt.plot" in graph["stepadapt.tuning"]  # an import inside a function
    return graph


def test_no_modules_import_each_other(graph):
    graphlib.TopologicalSorter(graph).prepare()  # raises `CycleError` with the cycle


def test_imports_point_to_earlier_layers(graph):
    index_by_part = {part: index for index, layer in enumerate(LAYERS) for part in layer}

    def is_allowed(*modules):
        source, target = (module.split(".")[1] for module in modules)
        return source == target or index_by_part[target] < index_by_part[source]

    assert [(a, b) for a in graph for b in graph[a] if not is_allowed(a, b)] == []


def test_importing_the_package_loads_no_extras():
    code = "import sys, stepadapt; print([m for m in ('flax', 'matplotlib') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
