"""Which label file belongs to which image, for formats that have a file for each."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from detr_yaml.data.paths import stem_of
from detr_yaml.errors import UserError

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels")
_IMAGE_FOLDERS = ("images", "jpegimages")
_MIRROR_FOLDERS = {".txt": ("labels", "Labels"), ".xml": ("Annotations", "annotations", "labels")}
_OTHER_FOLDERS = ("labels", "Labels", "annotations", "Annotations", "label", "txt")  # that tools are told to save in


@dataclass
class Pairing:
    labels: dict[str, str] = field(default_factory=dict)  # by image
    seen: set[str] = field(default_factory=set)  # every label file in the folders that were used
    copies: set[str] = field(default_factory=set)  # the images of folders that hold only namesakes: previews or masks


def pair_labels(images: list[str], suffix: str) -> Pairing:
    """In the `labels` folder that mirrors an image's own, or beside it; failing both, in another folder nearby."""
    by_folder, listings = defaultdict[str, list[str]](list), dict[Path, dict[str, str]]()
    for image in images:
        by_folder[image.rpartition(os.sep)[0]].append(image)

    def found_in(places: list[Path], inside: list[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for place in reversed(places):  # so that the first has the last word
            if place not in listings:
                listings[place] = _listing(place, suffix)
            if files := listings[place]:
                found |= {image: files[stem] for image in inside if (stem := stem_of(image)) in files}
        return found

    pairing, elsewhere = Pairing(), dict[str, dict[str, str]]()
    for folder, inside in by_folder.items():
        own = Path(folder)
        places = [*_mirrors(own, suffix), own]
        if found := found_in(places, inside):
            pairing.labels |= found
        else:
            elsewhere[folder] = found_in([base / name for base in (own, own.parent) for name in _OTHER_FOLDERS], inside)
        pairing.seen.update(file for place in places for file in listings[place].values())

    taken, names = set(pairing.labels.values()), set(map(stem_of, pairing.labels))
    owners: dict[str, str] = {}
    for folder, found in elsewhere.items():
        if found and all(
            found.get(image) in taken or (image not in found and stem_of(image) in names) for image in by_folder[folder]
        ):
            pairing.copies.update(by_folder[folder])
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


def _mirrors(folder: Path, suffix: str) -> list[Path]:
    parts, names = folder.parts, _MIRROR_FOLDERS.get(suffix, _MIRROR_FOLDERS[".xml"])
    places = [at for at in reversed(range(len(parts))) if parts[at].lower() in _IMAGE_FOLDERS]
    return [Path(*parts[:at], name, *parts[at + 1 :]) for at in places for name in names]


def _listing(folder: Path, suffix: str) -> dict[str, str]:
    """A folder's label files, by stem."""
    if not folder.is_dir():
        return {}
    names = [name for name in os.listdir(folder) if name.lower().endswith(suffix) and name[0] != "."]  # noqa: PTH208
    found = {name[: -len(suffix)]: f"{folder}{os.sep}{name}" for name in names if name.lower() not in NAME_FILES}
    return {unquote(stem): path for stem, path in found.items() if "%" in stem} | found
