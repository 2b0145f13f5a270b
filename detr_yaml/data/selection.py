"""`classes=` and `single_cls=`: a data set with some of its classes, or with all as one."""

from dataclasses import replace

import numpy as np

from detr_yaml.data.table import DataSet, Samples, Split
from detr_yaml.options.commands import ClassOptions
from detr_yaml.utils.classes import indices_of

_SINGLE_CLASS = "object"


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
