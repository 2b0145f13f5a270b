"""Telling whether drop-in code has changed, without running it."""

import ast
import hashlib
from pathlib import Path


def code_digest(path: Path) -> str:
    """Of a Python file and the files beside it that it imports. Comments, layout and location do not count."""
    digest, files = hashlib.sha256(), [path]
    for file in files:
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # importing it will say what is wrong
            digest.update(file.read_bytes())
            continue
        digest.update(ast.unparse(tree).encode())
        files += [found for found in _imported_files(tree, file, path.parent) if found not in files]
    return digest.hexdigest()[:16]


def _imported_files(tree: ast.AST, file: Path, root: Path) -> list[Path]:
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [root.joinpath(*alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = file.absolute().parents[node.level - 1] if node.level else root
            module = package.joinpath(*(node.module or "").split("."))
            modules += [module, *(module / alias.name for alias in node.names)]
    candidates = [file for module in modules for file in (Path(f"{module}.py"), module / "__init__.py")]
    # A model file may lie in a clone's root, but the product's own code is no drop-in.
    return [
        file for file in dict.fromkeys(candidates) if file.is_file() and not file.is_relative_to(root / "detr_yaml")
    ]
