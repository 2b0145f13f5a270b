"""Writing without ever losing what is there."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

METADATA_KEY = "detr_yaml"  # under which an exported file holds what must travel with it
EXPORT_SUFFIXES = {"onnx": ".onnx", "openvino": ".xml", "torch": ".pt2"}


def is_exported(model: str | Path) -> bool:
    return Path(model).suffix in EXPORT_SUFFIXES.values()


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_folder() -> Path:
    """Where derived files live, so that users' data folders stay untouched."""
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root) / "detr-yaml"


def distinct(names: list[str]) -> list[str]:
    """The names, with -2, -3 and so on wherever they would collide, even on a file system that ignores case."""
    taken, counts, result = {name.casefold() for name in names}, dict[str, int](), []
    for name in names:
        key = name.casefold()
        counts[key] = counts.get(key, 0) + 1
        if counts[key] > 1:
            while f"{key}-{counts[key]}" in taken:
                counts[key] += 1
            name = f"{name}-{counts[key]}"
            taken.add(name.casefold())
        result.append(name)
    return result


def relative_names(paths: list[str]) -> list[str]:
    """Each path below the folder that all share."""
    absolute = [os.path.abspath(path) for path in paths]  # noqa: PTH100
    root = os.path.commonpath([os.path.dirname(path) for path in absolute]) if paths else ""  # noqa: PTH120
    return [path[len(root) :].lstrip(os.sep) for path in absolute]


def digest(value: Any) -> str:
    """Of plain data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def sources_in(data: str) -> list[str]:
    """The paths that `data=` lists with commas. One path that exists may have commas of its own."""
    if Path(data).expanduser().exists():
        return [data]
    return [part.strip(" '\"") for part in data.strip("[]").split(",") if part.strip()] or [data]
