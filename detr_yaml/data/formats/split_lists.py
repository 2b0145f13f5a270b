"""Files that say where each split lies: a data.yaml, and text files that list images."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detr_yaml.data.image_io import IMAGE_SUFFIXES
from detr_yaml.data.paths import ImageFinder, images_under, parts_of, read_lines, split_named
from detr_yaml.utils.document import Mapping, read_yaml
from detr_yaml.utils.errors import Location, UserError, listing, nearest

_ABSENT = ("", "null", "None", "~")


@dataclass(frozen=True)
class Description:
    root: Path
    splits: dict[str, list[Path]]  # folders, lists of images, or a COCO file
    names: dict[int, str] | None
    boxes_first: bool | None  # whether long lines are a box and keypoints, or outlines; None if it does not say
    channels: int | None


def description_in(folder: Path) -> Path | None:
    files = [file for file in sorted(folder.glob("[!.]*")) if file.suffix.lower() in (".yaml", ".yml")]
    files = [
        file for file in files if file.stem.lower() in ("data", "dataset") or b"\nnames" in b"\n" + file.read_bytes()
    ]
    files = [file for file in files if file.name.lower() == "data.yaml"] or files
    if len(files) > 1:
        raise UserError(f"{folder} holds several descriptions; name one as data=:{listing(files)}")
    return files[0] if files else None


def read_description(file: Path, notes: list[str]) -> Description:
    document = read_yaml(file, as_text=True)
    names, sources = _names(document), dict[str, list[Path]]()
    keys = {key: split for key in document if key.isalpha() and (split := split_named(key))}
    if "train" not in keys.values() and "default" in document:  # CVAT's unnamed subset
        keys["default"] = "train"
    for key, split in keys.items():
        value, location = document[key], document.locations[key]
        if not value or value in _ABSENT:
            continue
        if split in sources:
            raise location.error(f"`{key}` gives the {split} split a second time")
        try:
            entries = value if isinstance(value, list) else [value]
            sources[split] = [_locate(file, document, entry, location, notes) for entry in entries]
        except LookupError as error:
            # Roboflow lists all three splits, whichever it holds, and puts a set that has none under export/.
            by_roboflow = str(value) in ("../train/images", "../valid/images")
            if by_roboflow and split == "train" and (file.parent / "export").is_dir():
                sources[split] = [file.parent / "export"]
            elif split == "test" or (by_roboflow and split == "val"):
                notes.append(f"{file} lists a {split} split that is not there")
            else:
                raise location.error(f"cannot find the {split} split; tried:", *error.args) from None
    if not sources:
        raise document.location.error("a data.yaml needs `train:` or `val:`, and this has neither")
    channels = document.get("channels", "")
    if channels not in _ABSENT and not (isinstance(channels, str) and channels.isdecimal() and len(channels) < 4):
        raise document.locations["channels"].error(f"`channels` must be a whole number, not {channels!r}")
    has_outlines = str(document.get("outlines")).lower() == "true"
    boxes_first = True if "kpt_shape" in document else False if has_outlines else None
    return Description(file.parent, sources, names, boxes_first, None if channels in _ABSENT else int(channels))


def _names(document: Mapping) -> dict[int, str] | None:
    written, count = document.get("names"), document.get("nc", "")
    if count not in _ABSENT and not (isinstance(count, str) and count.strip().isdecimal() and len(count) < 6):
        raise document.locations["nc"].error(f"`nc` must be the number of classes, not {count!r}")
    if not written:
        for key, value in document.items():
            if value and isinstance(value, list | dict) and nearest(key, ["names", "classes"]):
                raise document.locations[key].error(f"class names go under `names`, not `{key}`")
        return {index: str(index) for index in range(int(count))} if count not in _ABSENT else None
    location = document.locations["names"]
    pairs = written.items() if isinstance(written, dict) else ((str(i), name) for i, name in enumerate(written))
    names = {int(key) if key.strip().isdecimal() else -1: name for key, name in pairs}
    are_text = all(isinstance(name, str) and name.strip() for name in names.values())
    if isinstance(written, str) or -1 in names or not are_text:
        raise location.error("`names` is a list of class names, or a mapping from class numbers to names")
    if count not in _ABSENT and int(count) != len(names):
        raise location.error(f"`nc` is {count}, but `names` has {len(names)} classes")
    return {index: name.strip() for index, name in names.items()}


def _locate(file: Path, document: Mapping, entry: Any, location: Location, notes: list[str]) -> Path:
    """Where it says; or else beside the file, under the longest tail of what it says."""
    if not isinstance(entry, str):
        raise location.error("a split is a path, or a list of paths")
    here, base = file.parent, document.get("path")
    base = base if isinstance(base, str) and base not in _ABSENT else ""
    literal = here / Path(base.replace("\\", "/")).expanduser() / Path(entry.strip().replace("\\", "/")).expanduser()
    parts = [part for part in parts_of(f"{base}/{entry}") if part != ".."]
    # A tail must keep the part that tells the splits apart, or `valid/images` would settle for `images`.
    last = max((at for at, part in enumerate(parts) if split_named(part)), default=len(parts) - 1)
    tails = [here.joinpath(*parts[at:]) for at in range(last + 1)]
    # Roboflow writes ../train/images for a folder that is beside the file; another set's may lie where that points.
    beside = [here.joinpath(*parts)] if entry.lstrip().startswith("..") and not base else []
    tried = [Path(os.path.normpath(path)) for path in (*beside, literal, *tails)]
    tried += [path.parent / twin for path in tried if (twin := _twin(path.name))]
    tried += [path.parents[1] / twin / path.name for path in tried if (twin := _twin(path.parent.name))]
    found = next((path for path in tried if os.path.exists(path)), None)  # noqa: PTH110
    if found is None:
        raise LookupError(*dict.fromkeys(map(str, tried)))
    if found != Path(os.path.normpath(literal)):
        notes.append(f"{file.name} says {entry}; using {found}")
    return found


def _twin(name: str) -> str | None:
    return {"val": "valid", "valid": "val"}.get(name)


def lists_in(folder: Path) -> dict[str, list[Path]]:
    """By split: its list, and then those of the splits that it includes but must not train on.

    Only files named for a split and nothing else count; VOC's `cat_train.txt` is a classification list.
    """
    files = {file.stem.lower(): file for file in sorted(folder.glob("*.[tT][xX][tT]")) if file.stem.isalpha()}
    lists = {split: [file] for name, file in files.items() if (split := split_named(name))}
    if "train" in lists:
        return lists
    if "trainval" in files:
        return {"train": [files["trainval"], *lists.get("val", [])]} | lists
    return {"train": [files["default"]]} | lists if lists and "default" in files else lists  # CVAT's unnamed subset


def image_sets(folder: Path, known: set[str]) -> dict[str, list[str]]:
    """By split, the names in Pascal VOC's `ImageSets`. They have no suffix, though some tools add one."""

    def names_in(file: Path) -> list[str]:
        lines = (
            re.sub(r"\s+-?[01]$", "", line) if "_" in file.stem else line for line in map(str.strip, read_lines(file))
        )
        names = [line.replace("\\", "/") for line in lines if line]
        return [
            name if name in known or not name.lower().endswith(IMAGE_SUFFIXES) else name.rpartition(".")[0]
            for name in names
        ]

    listed: dict[str, list[str]] = {}
    if lists := lists_in(folder / "Main") or lists_in(folder):
        for split, (file, *others) in lists.items():
            excluded = {name for other in others for name in names_in(other)}
            listed[split] = [name for name in dict.fromkeys(names_in(file)) if name not in excluded]
        return listed
    # VoTT writes only lists by class, such as `cat_train.txt`, and may put an image on both sides.
    sides = {
        name: split
        for split in ("train", "val", "test")
        for file in sorted(folder.glob(f"Main/*_{split}.txt"))
        for name in names_in(file)
    }
    for name, split in sides.items():
        listed.setdefault(split, []).append(name)
    return listed


def listed_images(
    sources: list[Path], root: Path, split: str, excluding: Sequence[Path] = ()
) -> tuple[list[str], list[str]]:
    """From folders, text files of paths, and single images. Also returns a problem for each that was not found."""
    images, missing = [], []
    excluded = {line.strip() for file in excluding for line in read_lines(file)}
    for source in sources:
        if source.is_dir():
            images += images_under(source / "images" if (source / "images").is_dir() else source)
        elif source.suffix.lower() == ".txt":
            finder = ImageFinder(root, [source.parent, root], split)
            for line in read_lines(source):
                try:
                    if line.strip() and line.strip() not in excluded:
                        images.append(finder.find(line))
                except LookupError as error:
                    missing.append(str(error))
        elif source.suffix.lower() not in (".json", ".xml", ".csv"):
            images.append(str(source))
    return list(dict.fromkeys(images)), missing
