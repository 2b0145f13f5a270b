"""Validation images for a data set that has no val split. Each image keeps its side as the set grows."""

import hashlib
import os
import re
import zlib
from pathlib import PurePath

import numpy as np

from detr_yaml.data.paths import stem_of
from detr_yaml.data.table import Split

Record = list[int] | str  # a number for each image that was held out, or a digest of the labels of a seeded draw
_FRACTION, _MOST = 0.2, 5_000
_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}")


def hold_out(split: Split, earlier: Record | None = None, exactly: bool = False) -> tuple[Split, Split]:
    """Training and validation splits from one. The draw ignores the run's seed, so that runs can be compared.

    `earlier` is what the starting weights held out. If it came from another draw, they have trained on some of this
    one's images, so theirs stands. With `exactly`, it always does.
    """
    if (split.samples.counts() > 0).sum() < 2:
        return split.keep_images("train", every := np.ones(len(split.samples), bool)), split.keep_images("val", every)
    held, recorded = _drawn(split), recorded_images(split, earlier)
    if recorded.any() and not recorded.all() and (exactly or (recorded & ~held).any()):
        held = recorded
    return split.keep_images("train", ~held), split.keep_images("val", held)


def _drawn(split: Split) -> np.ndarray:
    """(N,) mask. An image's lot depends on that image alone, and copies of one photograph share theirs."""
    labelled, contents = split.samples.counts() > 0, list(map(str, split.fingerprints.tolist()))
    copies = map(_ROBOFLOW_COPY.fullmatch, map(stem_of, split.samples.paths))
    photographs = [copy[1] if copy else content for copy, content in zip(copies, contents)]
    for keys in (photographs, contents, split.samples.paths):  # the later ones serve if all are copies of one
        lots = np.array([int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()[:6]) / 2**48 for key in keys])
        lowest, *others = np.unique(lots[labelled])
        if others:
            break
    # Each side has a labelled image, however few there are.
    return (lots <= lowest) | (lots < min(_FRACTION, _MOST / len(lots), others[-1]))


def record_of(split: Split) -> list[int]:
    """From each file's name and content, so that it holds whatever becomes of the labels."""
    names = (zlib.crc32(os.fsencode(PurePath(path).name)) for path in split.samples.paths)
    return [fingerprint ^ name for fingerprint, name in zip(split.fingerprints.tolist(), names)]


def recorded_images(split: Split, record: Record | None) -> np.ndarray:
    """(N,) mask of the images that a run held out."""
    if not isinstance(record, str):
        return np.isin(record_of(split), record or [])
    held, labelled = np.zeros(len(split.samples), bool), split.samples.counts() > 0
    if record == split.samples.digest():
        random = np.random.default_rng(0)
        for group, least in ((np.flatnonzero(labelled), 1), (np.flatnonzero(~labelled), 0)):
            count = round(len(group) * min(_FRACTION, _MOST / len(labelled)))
            held[random.permutation(group)[: max(count, least)]] = True
    return held
