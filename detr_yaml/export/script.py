"""The predict.py beside an ONNX export: standalone.py, with the source of all that it uses from this package."""

import ast
import functools
import importlib.util
from pathlib import Path
from typing import NamedTuple

from detr_yaml import __version__

SCRIPT_NAME = "predict.py"
_ENTRY = "detr_yaml.export.standalone"
# In place of our own, which explain a missing system library and write above progress bars.
_SUBSTITUTES = {
    ("detr_yaml.utils.opencv", "cv2"): "import cv2",
    ("detr_yaml.utils.log", "log"): "import logging as log",
}


class _Module(NamedTuple):
    lines: list[str]
    tree: ast.Module
    statements: dict[str, ast.stmt]  # by each name that they bind


@functools.cache
def _read(module: str) -> _Module:
    spec = importlib.util.find_spec(module)
    assert spec is not None and spec.origin is not None
    source = Path(spec.origin).read_text("utf-8")
    tree = ast.parse(source)
    return _Module(source.splitlines(), tree, {name: each for each in tree.body for name in _names_bound(each)})


def _names_bound(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return []


class _Script:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.definitions: list[str] = []
        self.owners: dict[str, ast.stmt] = {}

    def add(self, module: str, name: str) -> None:
        """The statement that binds that name, after all that it needs."""
        source = _read(module)
        statement = source.statements.get(name)
        if (module, name) in _SUBSTITUTES:
            self.imports.add(_SUBSTITUTES[module, name])
        elif isinstance(statement, ast.ImportFrom) and str(statement.module).startswith("detr_yaml"):
            self.add(str(statement.module), name)
        elif isinstance(statement, ast.ImportFrom):
            self.imports.add(f"from {statement.module} import {name}")
        elif isinstance(statement, ast.Import):
            self.imports.add(ast.unparse(statement))
        elif statement and self.owners.get(name) is not statement:
            assert not self.owners.keys() & set(_names_bound(statement)), f"two modules define {name}"
            self.owners |= dict.fromkeys(_names_bound(statement), statement)
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    self.add(module, node.id)
            first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", [])))
            self.definitions.append("\n".join(source.lines[first - 1 : statement.end_lineno]))


def script_for(model: str) -> str:
    """`model` is the name of the ONNX file that it runs by default."""
    script = _Script()
    script.add(_ENTRY, "main")
    heading = f'"""{ast.get_docstring(_read(_ENTRY).tree)}\n\nIts code is copied from detr-yaml {__version__}.\n"""'
    imports = "\n".join(["from __future__ import annotations\n", *sorted(script.imports)])
    closing = f'if __name__ == "__main__":\n    main(Path(__file__).with_name({model!r}))\n'
    return "\n\n\n".join([f"{heading}\n\n{imports}", *script.definitions, closing])
