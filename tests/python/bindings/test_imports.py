"""The package's modules import each other in one direction only."""

import ast
import graphlib
from collections.abc import Iterator
from pathlib import Path

import pytest

BINDINGS = Path(__file__).parents[3] / "bindings"
MODULES = {
    ".".join(path.relative_to(BINDINGS).with_suffix("").parts).removesuffix(".__init__"): path
    for path in BINDINGS.rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def imports_of(path: Path) -> Iterator[str]:
    """Those inside functions count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.module and node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULES else node.module


@pytest.mark.quick
def test_no_modules_import_each_other_in_a_cycle():
    graph = {name: MODULES.keys() & imports_of(path) for name, path in MODULES.items()}
    assert "torch_simple_trace._build" in graph["torch_simple_trace._switches"]
    graphlib.TopologicalSorter(graph).prepare()  # its CycleError names the modules
