"""The images and label files that a data set holds and no split uses, each with the reason."""

import os
from collections import defaultdict

from detr_yaml.data.formats.discovery import Layout
from detr_yaml.data.images import IMAGE_SUFFIXES
from detr_yaml.data.table import Annotations


def left_out(layout: Layout, read: dict[str, Annotations]) -> dict[str, list[str]]:
    """By reason. Which images a split uses is known only once it is read, so with any unread, only labels count."""
    used = {file for reader in layout.readers.values() for file in reader.files()}
    seen = dict(layout.seen)
    if read.keys() == layout.readers.keys():
        images = {path for annotations in read.values() for path in annotations.paths}
        used |= images
        for folder in filter(os.path.isdir, {path.rpartition(os.sep)[0] for path in images}):
            for name in os.listdir(folder):  # noqa: PTH208
                if (path := f"{folder}{os.sep}{name}") not in used and _is_image(name):
                    seen.setdefault(path, "no split has them")
    else:
        seen = {path: reason for path, reason in seen.items() if not _is_image(os.path.basename(path))}  # noqa: PTH119
    reasons = defaultdict(list)
    for path in sorted(seen.keys() - used):
        reasons[seen[path]].append(path)
    return dict(reasons)


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")
