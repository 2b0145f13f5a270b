"""Which label file belongs to which image, for formats that have a file for each."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from detr_yaml.data.paths import split_of, stem_of
from detr_yaml.utils.errors import UserError

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels")
_IMAGE_FOLDERS = ("images", "jpegimages")
_MIRROR_FOLDERS = {".txt": ("labels", "Labels"), ".xml": ("Annotations", "annotations", "labels")}
# Those that tools are told to save in, and KITTI's and DOTA's.
_OTHER_FOLDERS = ("labels", "Labels", "annotations", "Annotations", "label", "txt", "label_2", "labelTxt")
_BACKGROUND_FOLDER = re.compile(r"(?<![a-z])(neg|negatives?|backgrounds?|bg)(?![a-z])", re.IGNORECASE)


@dataclass
class Pairing:
    labels: dict[str, str] = field(default_factory=dict)  # by image
    seen: set[str] = field(default_factory=set)  # every label file in the folders that were used


def pair_labels(images: list[str], suffix: str) -> Pairing:
    """In the `labels` folder that mirrors an image's own, or beside it; failing both, in another folder nearby."""
    listings: dict[Path, dict[str, str]] = {}

    def found_in(sources: list[Path], inside: list[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for source in reversed(sources):  # so that the first has the last word
            if source not in listings:
                listings[source] = _listing(source, suffix)
            if files := listings[source]:
                found |= {image: files[stem] for image in inside if (stem := stem_of(image)) in files}
        return found

    pairing, elsewhere = Pairing(), dict[str, dict[str, str]]()
    for folder, inside in by_folder(images).items():
        own = Path(folder)
        sources = [*mirrors(own, suffix), own]
        if found := found_in(sources, inside):
            pairing.labels |= found
        else:
            elsewhere[folder] = found_in([base / name for base in (own, own.parent) for name in _OTHER_FOLDERS], inside)
        pairing.seen.update(file for source in sources for file in listings[source].values())

    taken = set(pairing.labels.values())
    owners: dict[str, str] = {}
    for folder, found in elsewhere.items():
        for image, file in found.items():
            if file not in taken and os.path.dirname(owners.setdefault(file, image)) != folder:  # noqa: PTH120
                raise UserError(
                    f"{file} could belong to {owners[file]} or to {image}\n"
                    "hint: put each label file beside its image, or under a `labels` folder that mirrors `images`"
                )
            if file not in taken:
                pairing.labels[image] = file
                pairing.seen.update(listings[Path(file).parent].values())
    return pairing


def by_folder(paths: list[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for path in paths:
        folders[path.rpartition(os.sep)[0]].append(path)
    return folders


def copies_among(images: list[str], labelled: set[str], root: Path) -> set[str]:
    """Unlabelled images that are no backgrounds: masks, previews and rotated copies, named like their originals."""
    folders = by_folder(images)
    splits = {folder: split_of(folder, root) for folder in folders}
    bare = {folder: inside for folder, inside in folders.items() if labelled.isdisjoint(inside)}
    originals = {(splits[folder], stem_of(image)) for folder in folders.keys() - bare for image in folders[folder]}
    originals |= {(None, stem) for _, stem in originals}
    but_for_suffix = {image.rpartition(".")[0] for image in labelled}
    copies = {image for image in images if image not in labelled and image.rpartition(".")[0] in but_for_suffix}
    for folder, inside in bare.items():
        only_namesakes = all((splits[folder], stem_of(image)) in originals for image in inside)
        is_labelme_export = folder.endswith("_json") and {"img", "label"} <= set(map(stem_of, inside))
        if is_labelme_export or (only_namesakes and not _BACKGROUND_FOLDER.search(folder.removeprefix(str(root)))):
            copies.update(inside)
    return copies


def mirrors(folder: Path, suffix: str) -> list[Path]:
    parts, names = folder.parts, _MIRROR_FOLDERS.get(suffix, _MIRROR_FOLDERS[".xml"])
    indices = [at for at in reversed(range(len(parts))) if parts[at].lower() in _IMAGE_FOLDERS]
    return [Path(*parts[:at], name, *parts[at + 1 :]) for at in indices for name in names]


def _listing(folder: Path, suffix: str) -> dict[str, str]:
    """A folder's label files, by stem."""
    if not folder.is_dir():
        return {}
    names = [name for name in os.listdir(folder) if name.lower().endswith(suffix) and name[0] != "."]  # noqa: PTH208
    found = {name[: -len(suffix)]: f"{folder}{os.sep}{name}" for name in names if name.lower() not in NAME_FILES}
    return {unquote(stem): path for stem, path in found.items() if "%" in stem} | found
