"""Large splits are read and inspected once. The result is kept outside the data folder, until any file changes."""

import contextlib
import gc
import hashlib
import json
import os
import zipfile
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from detr_yaml import __version__
from detr_yaml.data.formats.discovery import Reader
from detr_yaml.data.image_io import IMAGE_SUFFIXES, inspect_images
from detr_yaml.data.table import Annotations
from detr_yaml.utils.files import atomic_write, cache_folder

_WORTH_KEEPING = 1_000  # images


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsing makes millions of objects and no cycles, so Python's collector would only walk them again and again."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


def read_split(reader: Reader) -> tuple[Annotations, np.ndarray]:
    """A split's annotations, and what `inspect_images` finds of its images."""
    files = reader.files()
    key = hashlib.sha256(ascii((__version__, reader, [each.type for each in fields(Annotations)])).encode())
    key.update(_checksums_of(files))
    name = hashlib.sha256(ascii((reader.format, files[:1], len(files))).encode()).hexdigest()[:24]
    path = cache_folder() / f"{name}.npz"

    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
        if stored["key"].tobytes() == key.digest():
            text = json.loads(stored["text"].tobytes())
            annotations = Annotations(sizes=stored["sizes"], boxes=stored["boxes"], **text)
            if stored["images"].tobytes() == _state_of(annotations.paths):
                return annotations, stored["facts"]

    with _collector_paused():
        annotations = reader.read()
    annotations.sizes = np.asarray(annotations.sizes, np.float64).reshape(-1, 2)
    annotations.boxes = np.asarray(annotations.boxes, np.float64).reshape(-1, 8)
    images = _state_of(annotations.paths)
    facts = inspect_images(annotations.paths, annotations.problems)
    # A missing image may turn up anywhere, so a split with problems is always read again.
    if len(annotations.paths) >= _WORTH_KEEPING and not annotations.problems:
        text = {f.name: getattr(annotations, f.name) for f in fields(annotations) if f.name not in ("sizes", "boxes")}
        blobs = {"key": key.digest(), "images": images, "text": json.dumps(text).encode()}
        arrays = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
        arrays |= {"sizes": annotations.sizes, "boxes": annotations.boxes, "facts": facts}
        with contextlib.suppress(OSError):  # a read-only home costs only time
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                np.savez(file, allow_pickle=False, **arrays)
    return annotations, facts


def _checksums_of(paths: list[str]) -> bytes:
    """Labels are read whole, since an edit may keep a file's size and time."""
    checksums = array("q")
    for path in paths:
        if path.lower().endswith(IMAGE_SUFFIXES):
            continue
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                checksums.append(zlib.crc32(file.read()))
        except (OSError, ValueError):
            checksums.append(-1)
    return hashlib.sha256(checksums).digest()


def _state_of(paths: list[str]) -> bytes:
    states = array("q")
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116
            states.extend((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except (OSError, ValueError):
            states.append(-1)
    return hashlib.sha256(states).digest()
