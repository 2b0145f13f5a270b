"""What a data set holds, what is wrong with it, and which options suit it."""

import csv
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.dataset import faults, load_dataset, shared_images
from detr_yaml.data.depth import check_channels, evenly_spread, preprocessing_for, range_text
from detr_yaml.data.formats.discovery import discover
from detr_yaml.data.pixels import is_flat, read_image, viewable
from detr_yaml.data.table import DataSet, Samples, Split
from detr_yaml.options.commands import CheckOptions
from detr_yaml.report import pictures
from detr_yaml.report.text import as_csv_text
from detr_yaml.utils.errors import UserError, counted, first_of, listing
from detr_yaml.utils.log import log
from detr_yaml.utils.sizes import size_text, with_aspect

_STEP, _SMALLEST, _USUAL, _LARGEST = 32, 320, 640, 1024  # of imgsz
_ENOUGH_PIXELS = 16  # for the side of an object: two cells of the finest level
_WIDE = 1.5
_MOST_LOOKED_AT = 1000
_FEW_BOXES = 10

FindSuspects = Callable[[DataSet, CheckOptions, Path], list[dict[str, Any]]]


def _shared(dataset: DataSet) -> dict[tuple[str, str], list[tuple[str, str]]]:
    pairs = itertools.combinations(dataset.splits.values(), 2)
    return {(one.name, other.name): found for one, other in pairs if (found := shared_images(one, other))}


def validate_dataset(dataset: DataSet, skip_bad: bool) -> None:
    """Say what was repaired or is doubtful, and refuse what cannot be used."""
    for note in dataset.notes:
        log.info(note)
    for doubt in dataset.doubts:
        log.warning(doubt)
    if found := faults(dataset, skip_bad):
        raise UserError("\n".join(found))
    for split in dataset.splits.values():
        counts = split.samples.counts()
        facts = [counted(len(counts), "image"), counted(counts.sum(), "box", "boxes")]
        if not counts.all():
            facts.append(counted((counts == 0).sum(), "background"))
        repairs = "".join(f"; {what}: {count:,}" for what, count in split.repairs.items())
        log.info(f"{split.name}: {', '.join(facts)}{repairs}")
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
        f"{split.name} has {counted(int((counts > queries).sum()), 'image')} with more boxes than the {queries} queries"
        f"{' in a tile' if tile else ''} (up to {counts.max()}), so some must be missed, and denoising is capped. "
        f"To raise the limit, train with queries={-(-counts.max() // 100) * 100}"
    )


def check(options: CheckOptions, find_suspects: FindSuspects | None = None) -> dict[str, Any]:
    """`find_suspects` is for `model=`, and is passed in since it needs torch."""
    if not options.data:
        raise UserError("check needs data=PATH: a data set's folder, data.yaml or COCO JSON")
    dataset = load_dataset(options.data, discover(options.data))
    splits, distinct = dataset.splits, dict[str, int]()
    for split in splits.values():
        distinct.update(zip(split.samples.paths, split.samples.counts().tolist()))
    folder = options.output_folder("check", inputs=distinct)
    folder.clear()
    sheet = folder.file("labels.jpg")
    learnt = next(iter(dataset.splits.values()))
    preprocessing = preprocessing_for(dataset, learnt, options.pixel_range)
    _draw_labels(sheet, dataset, preprocessing)
    warnings = [crowding(split, options.queries) for split in dataset.splits.values()]
    if preprocessing.pixel_range:
        warnings.append(range_text(preprocessing.pixel_range))
    mismatches = [_mismatch(split, preprocessing, dataset.channels) for split in dataset.splits.values()]
    shared, by_image = _shared(dataset), folder.file("images.csv")
    _write_images_table(by_image, dataset)
    report = {
        "data": options.data,
        "format": dataset.format,
        "channels": preprocessing.channels,
        "pixel_range": preprocessing.pixel_range,
        "names": dataset.names,
        "images": len(distinct),
        "boxes": sum(distinct.values()),
        "splits": {name: _describe(split, dataset.names, options, preprocessing) for name, split in splits.items()},
        "advice": advise(learnt.samples) if learnt.samples.counts().any() else None,
        "left_out": dataset.left_out,
        "shared": [{"splits": list(names), "images": list(map(list, pairs))} for names, pairs in shared.items()],
        "notes": dataset.notes + dataset.doubts + list(filter(None, warnings)) + _scarce_classes(dataset),
        "faults": faults(dataset) + list(filter(None, mismatches)),
        "contact_sheet": str(sheet) if sheet.exists() else None,
        "images_table": str(by_image),
    }
    if find_suspects and options.model and not any(mismatches):
        drawn = folder.file("suspects.jpg")
        report["suspects"] = find_suspects(dataset, options, drawn)
        report["suspects_sheet"] = str(drawn) if drawn.exists() else None
    return report


def _scarce_classes(dataset: DataSet) -> list[str]:
    """Those with too few boxes to learn, and those that validation would not see."""
    learnt, val, notes = next(iter(dataset.splits.values())), dataset.splits.get("val"), []
    counts = np.bincount(learnt.samples.labels, minlength=len(dataset.names))
    for label in np.flatnonzero((counts > 0) & (counts < _FEW_BOXES)):
        images = np.unique(learnt.samples.owners[learnt.samples.labels == label])
        where = listing((learnt.samples.paths[image] for image in images), 3)
        notes.append(f"{dataset.names[label]} has only {counted(counts[label], 'box', 'boxes')} to learn from:{where}")
    if val:
        scored = np.bincount(val.samples.labels, minlength=len(counts)) > 0
        lacking = {"in val, so AP says nothing of": (counts > 0) & ~scored, "to learn from for": (counts == 0) & scored}
        for words, mask in lacking.items():
            if mask.any():
                notes.append(f"there is no box {words} {first_of([dataset.names[i] for i in np.flatnonzero(mask)])}")
    return notes


def _write_images_table(path: Path, dataset: DataSet) -> None:
    """The images behind the counts."""
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "split", "boxes", "classes", "repairs"])
        for split in dataset.splits.values():
            samples, starts = split.samples, split.samples.starts().tolist()
            repairs = defaultdict(list)
            for (image, what), count in split.repaired.items():
                repairs[image].append(f"{count} {what}")
            for image, start, end in zip(samples.paths, starts, starts[1:]):
                counts = Counter(samples.labels[start:end].tolist())
                classes = "; ".join(f"{count} {dataset.names[label]}" for label, count in counts.items())
                writer.writerow([as_csv_text(image), split.name, end - start, classes, "; ".join(repairs[image])])


def _mismatch(split: Split, preprocessing: Preprocessing, stated: int | None) -> str | None:
    try:
        check_channels(split, preprocessing.channels, stated)
    except UserError as error:
        return str(error)
    return None


def _describe(split: Split, names: list[str], options: CheckOptions, preprocessing: Preprocessing) -> dict[str, Any]:
    samples, counts = split.samples.keep_boxes(~split.samples.crowd), split.samples.counts()
    sides = np.sqrt((samples.boxes[:, 2:] - samples.boxes[:, :2]).prod(1))
    by_size = np.bincount(np.digitize(sides, (32, 96)), minlength=3)
    return {
        "images": len(samples),
        "boxes": len(samples.labels),
        "crowd_boxes": int(split.samples.crowd.sum()),
        "backgrounds": int((counts == 0).sum()),
        "classes": dict(zip(names, np.bincount(samples.labels, minlength=len(names)).tolist())),
        "box_sizes": dict(zip(("small", "medium", "large"), by_size.tolist())),
        "median_box_side": round(float(np.median(sides)), 1) if len(sides) else None,
        "most_boxes": int(counts.max(initial=0)),
        "images_over_queries": int((counts > options.queries).sum()),
        "repairs": dict(split.repairs),
        "unreadable": split.problems,
        "nearly_blank": nearly_blank(split, preprocessing),
    }


def _draw_labels(path: Path, dataset: DataSet, preprocessing: Preprocessing) -> None:
    cells = []
    for split in dataset.splits.values():
        samples, labelled = split.samples, np.flatnonzero(split.samples.counts())
        for image in np.random.default_rng(0).permutation(labelled)[: 12 // len(dataset.splits)]:
            own = (samples.owners == image) & ~samples.crowd
            with suppress(UserError):  # one with other channels is among the faults
                pixels = viewable(read_image(samples.paths[image], preprocessing))
                cells.append(pictures.Cell(pixels, samples.boxes[own], samples.labels[own], title=split.name))
    if cells:
        pictures.save_sheet(path, cells, dataset.names)


def usual_aspect(samples: Samples) -> float:
    """Width over height."""
    return float(np.exp(np.median(np.log(samples.sizes[:, 0] / samples.sizes[:, 1]))))


def most_boxes(samples: Samples, tile: int | None) -> np.ndarray:
    """(N,) boxes in each image or, with tiles, in the most crowded of a grid of them."""
    if not tile:
        return samples.counts()
    samples, counts = samples.keep_boxes(~samples.crowd), np.zeros(len(samples), np.int64)
    cells = (samples.boxes[:, :2] + samples.boxes[:, 2:]) / 2 // tile
    indices, found = np.unique(np.column_stack([samples.owners, cells]).astype(np.int64), axis=0, return_counts=True)
    np.maximum.at(counts, indices[:, 0], found)
    return counts


def _rounded_up(value: float, step: int) -> int:
    return math.ceil(value / step) * step


def advise(samples: Samples) -> dict[str, Any]:
    """Options by name, and under `reasons` a sentence for each."""
    samples = samples.keep_boxes(~samples.crowd)
    sides = np.sqrt((samples.boxes[:, 2:] - samples.boxes[:, :2]).prod(1))
    image_sides, aspect = np.sqrt(samples.sizes.prod(1, dtype=np.int64)), usual_aspect(samples)
    small, small_fraction = np.quantile(sides, 0.25), np.quantile(sides / image_sides[samples.owners], 0.25)
    native = _rounded_up(float(np.median(image_sides)), _STEP)
    needed = min(_rounded_up(_ENOUGH_PIXELS / small_fraction, _STEP), 2 * native)  # enlarging further shows nothing new
    advice: dict[str, Any] = {"imgsz": min(max(needed, _SMALLEST), max(native, needed)), "rect": False, "tile": None}
    reasons = [
        f"a quarter of the boxes are under {small:.0f} px, and the network should see {_ENOUGH_PIXELS} px of them"
    ]
    if advice["imgsz"] > _LARGEST:
        advice |= {"imgsz": _USUAL, "tile": max(round(_USUAL * small / _ENOUGH_PIXELS / _STEP) * _STEP, _USUAL // 2)}
        reasons.append(f"whole images would need imgsz={needed} for that, so take tiles")
    elif max(aspect, 1 / aspect) >= _WIDE:
        advice["rect"] = True
        shape = size_text(with_aspect(advice["imgsz"], aspect, _STEP))
        reasons.append(f"the usual image is {aspect:.2f} times as wide as high, which rect=true makes imgsz={shape}")
    most = int(most_boxes(samples, advice["tile"]).max())
    advice["queries"] = max(_rounded_up(most, 100), 300)
    reasons.append(f"the most crowded {'tile' if advice['tile'] else 'image'} has {most} boxes")
    return advice | {"reasons": reasons}


def nearly_blank(split: Split, preprocessing: Preprocessing) -> dict[str, Any]:
    """The images in which the network would see hardly any contrast, among those that were looked at."""

    def is_blank(index: int) -> bool:
        try:
            pixels = read_image(split.samples.paths[index], preprocessing)
        except UserError:  # it has other channels, which is reported as a fault
            return False
        return is_flat(pixels)

    indices = np.arange(len(split.samples))
    indices = evenly_spread(indices, split.samples.sizes, _MOST_LOOKED_AT) if len(indices) else indices
    with ThreadPoolExecutor(2) as pool:
        blank = [split.samples.paths[index] for index, found in zip(indices, pool.map(is_blank, indices)) if found]
    return {"looked_at": len(indices), "images": blank}
