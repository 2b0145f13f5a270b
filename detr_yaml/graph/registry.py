"""What a module's name means, and loading the drop-in files that define some."""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import itertools
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

from torch import nn

import detr_yaml.nn as built_in
from detr_yaml.config.modules import INPUT_WIDTH, Definition, library
from detr_yaml.config.rows import Row, names_a_pyramid
from detr_yaml.nn.backbones import Timm
from detr_yaml.nn.protocol import Factory, is_drop_in
from detr_yaml.utils.errors import Location, UserError, did_you_mean, import_extra


def _is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


_DROP_IN_PREFIX = "detr_yaml_drop_in_"
BUILT_IN: dict[str, Factory] = {name: getattr(built_in, name) for name in built_in.__all__}
TORCH: dict[str, Factory] = {name: value for name, value in vars(nn).items() if _is_module_class(value)}


class Defined:
    """Stands for the class of a module that is written as rows. Its signature is the definition's."""

    def __init__(self, definition: Definition, registry: "Registry") -> None:
        self.definition, self.registry = definition, registry
        self.__name__, self.__doc__ = definition.name, definition.doc
        defaults = {"c1": Parameter.empty} | definition.args
        kind = Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = Signature([Parameter(name, kind, default=value) for name, value in defaults.items()])
        if definition.expansion:
            self.expansion = definition.expansion

    def __repr__(self) -> str:
        return self.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        given = dict(self.__signature__.bind(*args, **kwargs).arguments)
        return self.registry.compose(self.definition, {INPUT_WIDTH: given.pop("c1")} | given)


class Registry:
    """Names resolve in `modules:`, the imports, the built-ins, `torch.nn`, and as paths into torchvision and timm."""

    compose: Callable[[Definition, dict[str, Any]], nn.Module]  # set by whoever is building a row

    def __init__(self, imports: Iterable[Path] = (), modules: Mapping[str, Definition] | None = None) -> None:
        self.files, self.modules = list(imports), modules or {}
        self.used_modules: dict[str, Definition] = {}
        self.drop_in_lookups = 0
        self.imported: dict[str, Factory] = {}
        self.file_of: dict[str, str] = {}
        self.callables: dict[str, Callable[..., Any]] = {}  # what training options may name
        for path in self.files:
            if not path.is_file():
                raise UserError(f"imports: no such file: {path}")
            for name, value in _load(path.resolve(), code_digest(path)).items():
                self.callables[name] = value
                is_own_function = inspect.isfunction(value) and value.__module__.startswith(_DROP_IN_PREFIX)
                if _is_module_class(value) or is_own_function:
                    self.imported[name], self.file_of[name] = value, Path(inspect.getfile(value)).name
        self.used: dict[str, str] = {}  # the drop-ins asked for so far, and their files' names

    def find(self, name: str) -> Factory | None:
        if definition := self.modules.get(name) or (name not in self.imported and library().get(name)):
            self.used_modules[name] = definition
            return Defined(definition, self)
        if name in self.imported:
            self.used[name] = self.file_of[name]
            self.drop_in_lookups += 1
            return self.imported[name]
        if name in BUILT_IN:
            return BUILT_IN[name]
        if name.startswith(("torchvision.", "timm.")):
            return _library_class(name)
        return TORCH.get(name.removeprefix("torch.").removeprefix("nn."))

    def resolve(self, name: str, first_row: bool = False) -> Factory:
        if factory := self.find(name):
            return factory
        known = [*self.modules, *self.imported, *BUILT_IN, *library(), *(f"nn.{name}" for name in TORCH)]
        if first_row and names_a_pyramid(name) and name not in map(str.lower, known):
            timm = import_extra("timm", "timm", f"looking up the backbone {name}")
            if timm.is_model(name):
                return functools.partial(Timm, name)
            known += timm.list_models()
        raise LookupError(f"unknown module {name!r}{did_you_mean(name, known)}")

    def shadowing(self) -> list[str]:
        """A line for each drop-in in use that has taken a built-in's name."""
        own = {name: "`modules:`" for name, each in self.used_modules.items() if each != library().get(name)}
        return [
            f"{name} is the one in {file}, not the built-in module of that name"
            for name, file in (self.used | own).items()
            if name in BUILT_IN or name in TORCH or name in library()
        ]

    def origin(self, row: Row) -> list[str]:
        """For a message about a row: which file each of its drop-ins came from."""
        names = [name for name in (row.module, *row.args, *row.kwargs.values()) if isinstance(name, str)]
        files = {name: self.file_of[name] for name in names if name in self.imported}
        return [f"{name} is the one in {file}" for name, file in files.items()]

    def blame(self, error: BaseException) -> list[str]:
        """The line of the user's own code, if any, that an error came through last."""
        files = {str(path.resolve()) for path in self.files}
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
        return [f"raised at {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-1:]]


def _library_class(path: str) -> Factory | None:
    """Classes only: a model file must not be able to call a library's functions."""
    package, _, name = path.rpartition(".")
    if path.startswith("timm."):
        import_extra("timm", "timm", path)
    with contextlib.suppress(ImportError):
        value = getattr(importlib.import_module(package), name, None)
        return value if _is_module_class(value) else None
    return None


@functools.cache
def _load(path: Path, digest: str) -> dict[str, Callable[..., Any]]:
    """The classes and functions that a Python file offers. `digest` makes an edited file load again."""
    spec = importlib.util.spec_from_file_location(
        f"{_package_around(path, digest)}.{path.stem.replace('.', '_')}", path
    )
    if spec is None:
        raise UserError(f"imports: {path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with _importing_neighbours_of(path):
            # Not through the loader, whose bytecode cache misses an edit that keeps the size within a second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = (lines[-1] if lines else getattr(error, "lineno", 1)) or 1
        raise Location(str(path), line).error(f"importing this file failed: {type(error).__name__}: {error}") from error
    return {name: value for name, value in vars(module).items() if not name.startswith("_") and is_drop_in(value)}


def _package_around(path: Path, digest: str) -> str:
    """Empty stand-ins for the packages that hold a file, so that its relative imports work and no `__init__` runs."""
    folders = [path.parent, *itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents[1:])]
    name = f"{_DROP_IN_PREFIX}{zlib.crc32(bytes(path)):x}_{digest}"
    for depth, folder in enumerate(reversed(folders)):
        name += f".{folder.name.replace('.', '_')}" if depth else ""
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(folder)]
    return name


_neighbours: dict[str, tuple[Path, Path, bytes]] = {}  # by module name: its drop-in's folder, its file and its code


@contextlib.contextmanager
def _importing_neighbours_of(path: Path) -> Iterator[None]:
    """Python keeps one module for each name, which may be another folder's, or may since have been edited."""
    folder = path.parent
    if any(
        root != folder or not file.is_file() or file.read_bytes() != code for root, file, code in _neighbours.values()
    ):
        for name in _neighbours:
            sys.modules.pop(name, None)
        _neighbours.clear()
    known, no_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.append(str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = no_bytecode
        for name in sys.modules.keys() - known:
            stem = folder.joinpath(*name.split("."))
            for file in (Path(f"{stem}.py"), stem / "__init__.py"):
                if getattr(sys.modules[name], "__file__", None) == str(file):
                    _neighbours[name] = folder, file, file.read_bytes()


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
