"""What a data set holds, and what is wrong with it."""

import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from detr_yaml.data.advice import advise, most_boxes, nearly_blank
from detr_yaml.data.dataset import faults, load_dataset, shared_images
from detr_yaml.data.depth import check_channels, measure_range, range_text, usual_channels
from detr_yaml.data.formats.discovery import discover
from detr_yaml.data.pixels import ImageFormat, viewable
from detr_yaml.data.table import DataSet, Split
from detr_yaml.options.commands import CheckOptions
from detr_yaml.report import pictures
from detr_yaml.utils.errors import UserError, counted, listing
from detr_yaml.utils.log import log


def _shared(dataset: DataSet) -> dict[tuple[str, str], list[tuple[str, str]]]:
    pairs = itertools.combinations(dataset.splits.values(), 2)
    return {(one.name, other.name): found for one, other in pairs if (found := shared_images(one, other))}


def approve(dataset: DataSet, skip_bad: bool) -> None:
    """Say what was repaired or is doubtful, and refuse what cannot be used."""
    for note in dataset.notes:
        log.info(note)
    if found := faults(dataset, skip_bad):
        raise UserError("\n".join(found))
    for split in dataset.splits.values():
        counts = split.samples.counts()
        facts = [counted(len(counts), "image"), counted(counts.sum(), "box", "boxes")]
        if not counts.all():
            facts.append(counted((counts == 0).sum(), "background"))
        log.info(
            f"{split.name}: "
            + "; ".join([", ".join(facts), *(f"{what}: {count:,}" for what, count in split.repairs.items())])
        )
        if split.problems:
            log.warning(f"leaving out {len(split.problems)} images:{listing(split.problems, 1000)}")
    for (one, other), pairs in _shared(dataset).items():
        lines = listing((f"{a} = {b}" if a != b else a for a, b in pairs), 5)
        log.warning(f"{len(pairs)} images of {other} are also in {one}, and the overlap inflates AP:{lines}")


def crowding(split: Split, queries: int, tile: int | None = None) -> str | None:
    counts = most_boxes(split.samples, tile)
    if counts.max(initial=0) <= queries:
        return None
    return (
        f"{split.name} has {counted((counts > queries).sum(), 'image')} with more boxes than the {queries} queries"
        f"{' in a tile' if tile else ''} (up to {counts.max()}), so some must be missed, and denoising is capped. "
        f"To raise the limit, train with queries={-(-counts.max() // 100) * 100}"
    )


def check(options: CheckOptions) -> dict[str, Any]:
    if not options.data:
        raise UserError("check needs data=PATH: a data set's folder, data.yaml or COCO JSON")
    dataset = load_dataset(options.data, discover(options.data))
    distinct = {
        path: count
        for split in dataset.splits.values()
        for path, count in zip(split.samples.paths, split.samples.counts().tolist())
    }
    sheet = options.new_folder("check") / "labels.jpg"
    learnt = next(iter(dataset.splits.values()))
    channels = usual_channels(dataset, learnt)
    image_format = ImageFormat.of(channels, options.pixel_range or measure_range(learnt, channels))
    _draw_labels(sheet, dataset, image_format)
    warnings = [crowding(split, options.queries) for split in dataset.splits.values()]
    if image_format.pixel_range:
        warnings.append(range_text(image_format.pixel_range))
    mismatches = [_mismatch(split, image_format, dataset.channels) for split in dataset.splits.values()]
    return {
        "data": options.data,
        "format": dataset.format,
        "channels": image_format.channels,
        "pixel_range": image_format.pixel_range,
        "names": dataset.names,
        "images": len(distinct),
        "boxes": sum(distinct.values()),
        "splits": {
            name: _describe(split, dataset.names, options.queries) | {"nearly_blank": nearly_blank(split, image_format)}
            for name, split in dataset.splits.items()
        },
        "advice": advise(learnt.samples) if learnt.samples.counts().any() else None,
        "left_out": dataset.left_out,
        "shared": [
            {"splits": list(names), "images": [list(pair) for pair in pairs]}
            for names, pairs in _shared(dataset).items()
        ],
        "notes": dataset.notes + list(filter(None, warnings)),
        "faults": faults(dataset) + list(filter(None, mismatches)),
        "contact_sheet": str(sheet) if sheet.exists() else None,
    }


def _mismatch(split: Split, image_format: ImageFormat, stated: int | None) -> str | None:
    try:
        check_channels(split, image_format, stated)
    except UserError as error:
        return str(error)
    return None


def _describe(split: Split, names: list[str], queries: int) -> dict[str, Any]:
    samples, counts = split.samples.keep_boxes(~split.samples.crowd), split.samples.counts()
    sides = np.sqrt((samples.boxes[:, 2:] - samples.boxes[:, :2]).prod(1))
    return {
        "images": len(samples),
        "boxes": len(samples.labels),
        "crowd_boxes": int(split.samples.crowd.sum()),
        "backgrounds": int((counts == 0).sum()),
        "classes": dict(zip(names, np.bincount(samples.labels, minlength=len(names)).tolist())),
        "box_sizes": dict(
            zip(("small", "medium", "large"), np.bincount(np.digitize(sides, (32, 96)), minlength=3).tolist())
        ),
        "median_box_side": round(float(np.median(sides)), 1) if len(sides) else None,
        "most_boxes": int(counts.max(initial=0)),
        "images_over_queries": int((counts > queries).sum()),
        "repairs": dict(split.repairs),
        "unreadable": split.problems,
    }


def _draw_labels(path: Path, dataset: DataSet, image_format: ImageFormat) -> None:
    cells = []
    for split in dataset.splits.values():
        samples, labelled = split.samples, np.flatnonzero(split.samples.counts())
        for image in np.random.default_rng(0).permutation(labelled)[: 12 // len(dataset.splits)]:
            own = (samples.owners == image) & ~samples.crowd
            with suppress(UserError):  # one with other channels is among the faults
                pixels = viewable(image_format.read(samples.paths[image]))
                cells.append(pictures.Cell(pixels, samples.boxes[own], samples.labels[own], title=split.name))
    if cells:
        pictures.save_sheet(path, cells, dataset.names)
