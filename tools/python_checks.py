"""The shipped Python must parse as 3.9, and import only torch and the standard library at load."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

OLDEST_PYTHON = (3, 9)


def problems(package: Path) -> Iterator[str]:
    """Imports inside a function are free, and so are the modules that only such imports reach."""
    trees = {}
    for path in sorted(package.rglob("*.py")):
        try:
            trees[path] = ast.parse(path.read_bytes(), feature_version=OLDEST_PYTHON)
        except SyntaxError as error:
            yield f"{path.name} is not Python 3.9: {error.msg}"
    ever = {file for path, tree in trees.items() for file in _own_files(path, ast.walk(tree))}
    at_load: set[Path] = set()
    reached = (trees.keys() - ever) | {package / "__init__.py"}
    while reached := (reached & trees.keys()) - at_load:
        at_load |= reached
        reached = {file for path in reached for file in _own_files(path, _run_at_load(trees[path]))}
    for path in sorted(at_load):
        for module in _outside_modules(_run_at_load(trees[path])):
            if module.partition(".")[0] not in {"torch", *sys.stdlib_module_names}:
                yield f"{path.name} imports {module}, which is neither torch nor the standard library"


def _run_at_load(node: ast.AST) -> Iterator[ast.AST]:
    is_for_types = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
    if not isinstance(node, ast.FunctionDef) and not is_for_types:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _run_at_load(child)


def _outside_modules(nodes: Iterator[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield str(node.module)


def _own_files(path: Path, nodes: Iterator[ast.AST]) -> Iterator[Path]:
    """The files that relative imports in `path` may name."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.level > 0:
            for alias in node.names:
                module = path.parents[node.level - 1]
                for part in filter(None, [*(node.module or "").split("."), alias.name]):
                    module /= part
                    yield from (module.with_suffix(".py"), module / "__init__.py")
