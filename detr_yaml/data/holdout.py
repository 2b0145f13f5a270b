"""Validation images for a data set that has none, and finding the same ones again."""

import os
import zlib
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from detr_yaml.data.table import Split

_SHARE, _MOST = 0.2, 5_000


def hold_out(split: Split) -> tuple[Split, Split]:
    """Training and validation splits from one. The draw ignores the run's seed, so that runs can be compared."""
    labelled = split.samples.counts() > 0
    if labelled.sum() < 2:
        return replace(split, name="train"), replace(split, name="val")
    held = np.zeros(len(labelled), bool)
    random = np.random.default_rng(0)
    for group, least in ((np.flatnonzero(labelled), 1), (np.flatnonzero(~labelled), 0)):
        count = round(len(group) * min(_SHARE, _MOST / len(labelled)))
        held[random.permutation(group)[: max(count, least)]] = True
    return split.keep_images("train", ~held), split.keep_images("val", held)


def record_of(split: Split) -> list[int]:
    """A number for each image, from its file's name and content. It holds whatever becomes of the labels."""
    names = (zlib.crc32(os.fsencode(PurePath(path).name)) for path in split.samples.paths)
    return [fingerprint ^ name for fingerprint, name in zip(split.fingerprints.tolist(), names)]


def recorded_images(split: Split, record: list[int] | str) -> Split | None:
    """Those of the split's images that a run held out, if there are any."""
    if isinstance(record, str):  # format 1 has only a digest of the labels that the draw was made from
        return hold_out(split)[1] if record == split.samples.digest() else None
    held = np.isin(record_of(split), record)
    return split.keep_images("val", held) if held.any() else None
