"""A whole data set: its splits under one list of classes, the checks before using it, and choosing from it."""

import filecmp
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from detr_yaml.data.formats.cache import read_split
from detr_yaml.data.formats.coco import CocoReader, id_key
from detr_yaml.data.formats.discovery import Layout, Reader, left_out
from detr_yaml.data.formats.one_file import OneFileReader
from detr_yaml.data.formats.pairing import by_folder
from detr_yaml.data.hold_out import hold_out
from detr_yaml.data.paths import UNSPLIT, image_ids
from detr_yaml.data.repair import other_convention, place_boxes, repair
from detr_yaml.data.table import Annotations, DataSet, Repairs, Samples, Split
from detr_yaml.options.commands import ClassOptions
from detr_yaml.utils import limits
from detr_yaml.utils.classes import clean_name, indices_of, look_alikes
from detr_yaml.utils.errors import UserError, counted, listing
from detr_yaml.utils.output_folder import OUTPUT_MARK, listed_results

_LEARNT_OR_SCORED = ("train", UNSPLIT, "val")
_ORDER = (*_LEARNT_OR_SCORED, "test")
_SINGLE_CLASS = "object"


def load_dataset(origin: str, layout: Layout, splits: Iterable[str] = _ORDER, numbered: bool = False) -> DataSet:
    """Classes are matched across files by name. With `numbered`, each has the same index whichever splits are read."""
    wanted = set(splits)
    is_partly_split = {UNSPLIT, "val"} <= layout.readers.keys() and not wanted.isdisjoint(_LEARNT_OR_SCORED)
    wanted |= {UNSPLIT} if is_partly_split else set()
    read = {
        name: list(map(read_split, layout.readers[name]))
        for name in _ORDER
        if name in wanted and name in layout.readers
    }
    parts = {name: [annotations for annotations, _ in own] for name, own in read.items()}
    earlier = {}
    if numbered:
        unread = (name for name in _LEARNT_OR_SCORED if name in layout.readers and name not in read)
        earlier = {name: [reader.read() for reader in layout.readers[name]] for name in unread}
    names = _class_names(parts | earlier)
    if len(names) > limits.CLASSES:
        raise UserError(f"{origin} has {len(names):,} classes, past the limit of {limits.CLASSES:,}")
    if picture := _result_among([path for part in itertools.chain(*parts.values()) for path in part.paths]):
        raise UserError(
            f"{picture} is a picture that detr-yaml drew, which must not be learnt from or scored\n"
            "hint: put the labels with the original images"
        )
    unused = left_out(layout, parts)
    notes = list(layout.notes)
    for name in read:
        notes += [
            f"{name} is {reader.file}"
            for reader in layout.readers[name]
            if isinstance(reader, CocoReader | OneFileReader)
        ]
    for why, files in unused.items():
        notes.append(f"leaving out {counted(len(files), 'file')}, since {why}:{listing(files, 5)}")
    for annotations in itertools.chain(*parts.values()):
        listed = Counter(clean_name(name) for _, name in annotations.categories)
        notes += [f"{n} classes are named {name!r}; they count as one" for name, n in listed.items() if n > 1]
    for name, own in read.items():
        for reader, found in zip(layout.readers[name], own):
            _check_convention(reader, *found)
    built = {name: _joined([_split(name, *found, names) for found in own]) for name, own in read.items()}
    if is_partly_split:
        built = _with_hold_out(built, set(splits), notes)
    kind = " and ".join(dict.fromkeys(reader.format for own in layout.readers.values() for reader in own))
    doubts = [
        f"{part.without_a_file:,} of the {len(part.paths):,} images of {name} have no label file, so they count as "
        "backgrounds: move away any that are still to be labelled"
        for name, own in parts.items()
        for part in own
        if len(part.paths) > part.without_a_file > len(part.paths) / 2
    ]
    doubts += [f"{' and '.join(map(repr, group))} count as different classes" for group in look_alikes(names)]
    return DataSet(origin, kind, names, built, list(dict.fromkeys(notes)), doubts, layout.channels, unused)


def _with_hold_out(splits: dict[str, Split], wanted: set[str], notes: list[str]) -> dict[str, Split]:
    """Where only some sources have a val split, the others' images are dealt to the two sides."""
    unsplit = splits.pop(UNSPLIT)
    train, val = hold_out(unsplit)
    notes.append(f"holding out {counted(len(val.samples), 'image')} of the sources that have no val split")
    for part in (replace(train, problems=unsplit.problems), val):
        if part.name in wanted:
            splits[part.name] = _joined([splits[part.name], part] if part.name in splits else [part])
    return {name: splits[name] for name in _ORDER if name in splits}


def _result_among(paths: list[str]) -> str | None:
    for folder, inside in by_folder(paths).items():
        for owner in (each for each in (Path(folder), *Path(folder).parents) if (each / OUTPUT_MARK).exists()):
            if drawn := {str(owner / name) for name in listed_results(owner)}.intersection(inside):
                return min(drawn)
    return None


def _class_names(parts: dict[str, list[Annotations]]) -> list[str]:
    """As the first file lists them or, where no file numbers them, by the alphabet. Those only in `test` come last."""
    names: list[str] = []
    for splits in (_LEARNT_OR_SCORED, ("test",)):
        categories = [category for split in splits for part in parts.get(split, []) for category in part.categories]
        found = [clean_name(name) for _, name in categories]
        names += sorted(found) if all(identifier is None for identifier, _ in categories) else found
    return list(dict.fromkeys(names))


def _check_convention(reader: Reader, annotations: Annotations, facts: np.ndarray) -> None:
    if annotations.normalised:
        return
    sizes = np.where(annotations.sizes > 0, annotations.sizes, facts["size"])[annotations.boxes[:, 0].astype(int)]
    known = (sizes > 0).all(1)
    if likely := other_convention(annotations.boxes[known, 2:6], sizes[known], isinstance(reader, CocoReader)):
        raise UserError(f"the boxes of {reader.files()[0]} look like {likely}, as {reader.format} has them")


def _joined(parts: list[Split]) -> Split:
    """One split from several files. Their own ids are kept unless they clash."""
    if len(parts) == 1:
        return parts[0]
    samples, truth = (Samples.joined([getattr(part, name) for part in parts]) for name in ("samples", "truth"))
    if twice := [path for path, count in Counter(samples.paths).items() if count > 1]:
        raise UserError(f"{twice[0]} is labelled in two of the files of the {parts[0].name} split")
    if len(set(map(id_key, samples.ids))) < len(samples):
        samples, truth = (replace(each, ids=image_ids(each.paths)) for each in (samples, truth))
    ids = parts[0].category_ids
    if any(part.category_ids != ids for part in parts):
        ids = list(range(len(ids)))
    facts, repairs = np.concatenate([part.facts for part in parts]), sum((p.repaired for p in parts), Repairs())
    return Split(parts[0].name, samples, truth, ids, facts, repairs, [each for p in parts for each in p.problems])


def _split(name: str, annotations: Annotations, facts: np.ndarray, names: list[str]) -> Split:
    repairs = Repairs((annotations.paths[image], what) for image, what in annotations.skipped)
    classes = {name: index for index, name in enumerate(names)}
    written = place_boxes(annotations, facts, repairs)
    categories = [(identifier, clean_name(name)) for identifier, name in annotations.categories]
    to_class = np.array([classes[name] for _, name in categories], np.int32)
    usable = np.ones(len(written), bool)
    usable[list(annotations.problems)] = False
    written = replace(written, labels=to_class[written.labels]).keep_images(usable)
    samples = repair(written, repairs)
    ids = {name: identifier for identifier, name in categories}
    if all(identifier is None for identifier in ids.values()):
        ids = classes
    problems = [annotations.problems[index] for index in sorted(annotations.problems)]
    truth = written if annotations.scored_as_written else samples
    return Split(name, samples, truth, [ids.get(name) for name in names], facts[usable], repairs, problems)


def faults(dataset: DataSet, skip_bad: bool = False) -> list[str]:
    """What stands in the way of training or scoring on these splits."""
    found = []
    if not skip_bad and (problems := [problem for split in dataset.splits.values() for problem in split.problems]):
        found.append(
            f"{len(problems)} images of {dataset.origin} cannot be used:{listing(problems, 1000)}\n"
            "hint: mend or remove them, or go on without them with skip_bad=true"
        )
    for split in dataset.splits.values():
        name, images = f"the {split.name} split of {dataset.origin}", len(split.samples)
        needs_labels = split.name != "test" or len(dataset.splits) == 1
        if not images and (skip_bad or not split.problems):
            found.append(f"{name} has no images")
        elif images and needs_labels and not split.samples.counts().any():
            found.append(f"{name} has {images} images but no labels at all")
    return found


def shared_images(first: Split, second: Split) -> list[tuple[str, str]]:
    """Pairs of identical files, one from each split."""
    known = dict(zip(first.fingerprints.tolist(), first.samples.paths))
    marked = zip(second.fingerprints.tolist(), second.samples.paths)
    pairs = [(known[mark], path) for mark, path in marked if mark in known]
    return [(one, other) for one, other in pairs if one == other or filecmp.cmp(one, other, shallow=False)]


def new_labels(names: list[str], options: ClassOptions) -> np.ndarray:
    """(C,): what each class becomes; -1 if it is left out."""
    labels = np.full(len(names), -1)
    kept = indices_of(options.classes, names, "the data") if options.classes else list(range(len(names)))
    labels[kept] = 0 if options.single_cls else np.arange(len(kept))
    return labels


def chosen_names(names: list[str], options: ClassOptions) -> list[str]:
    return [name for name, label in zip(names, new_labels(names, options)) if label >= 0]


def single_name(chosen: list[str], options: ClassOptions) -> str:
    """Of the class that stands for several."""
    return "+".join(chosen) if options.classes else _SINGLE_CLASS


def select_classes(dataset: DataSet, options: ClassOptions) -> DataSet:
    """An image that is left with no box stays, as a background."""
    if not (options.classes or options.single_cls):
        return dataset
    labels = new_labels(dataset.names, options)
    kept = np.flatnonzero(labels >= 0)[: 1 if options.single_cls else None]

    def relabelled(samples: Samples) -> Samples:
        samples = replace(samples, labels=labels[samples.labels].astype(np.int32))
        return samples.keep_boxes(samples.labels >= 0)

    def selected(split: Split) -> Split:
        ids = [split.category_ids[index] for index in kept]
        return replace(split, samples=relabelled(split.samples), truth=relabelled(split.truth), category_ids=ids)

    names = chosen_names(dataset.names, options)
    if options.single_cls:
        names = [single_name(names, options)]
    return replace(dataset, names=names, splits={name: selected(split) for name, split in dataset.splits.items()})
