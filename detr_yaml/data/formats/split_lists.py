"""Text files that list a split's images."""

from collections.abc import Sequence
from pathlib import Path

from detr_yaml.data.image_io import IMAGE_SUFFIXES
from detr_yaml.data.paths import ImageFinder, images_under, read_lines, split_named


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


def listed_names(lists: dict[str, list[Path]], known: set[str]) -> dict[str, list[str]]:
    """Pascal VOC's lists hold names with no suffix, though some tools add one."""

    def names_in(file: Path) -> list[str]:
        names = [line.strip().replace("\\", "/") for line in read_lines(file) if line.strip()]
        return [
            name if name in known or not name.lower().endswith(IMAGE_SUFFIXES) else name.rpartition(".")[0]
            for name in names
        ]

    listed = {}
    for split, (file, *others) in lists.items():
        excluded = {name for other in others for name in names_in(other)}
        listed[split] = [name for name in dict.fromkeys(names_in(file)) if name not in excluded]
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
        elif source.suffix.lower() != ".json":
            images.append(str(source))
    return list(dict.fromkeys(images)), missing
