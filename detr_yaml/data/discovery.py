"""What `data=` points at: which format, and which files make up each split."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from detr_yaml.data.coco import CocoSource, looks_like_coco
from detr_yaml.data.description import read_description, yolo_source
from detr_yaml.data.images import IMAGE_SUFFIXES
from detr_yaml.data.paths import read_lines, split_named, split_of, stem_of, walk
from detr_yaml.data.voc import VocSource
from detr_yaml.data.yolo import NAME_FILES, YoloSource
from detr_yaml.errors import UserError, listing

Source = CocoSource | VocSource | YoloSource
UNSPLIT = "all"


@dataclass
class Layout:
    sources: dict[str, Source]
    notes: list[str] = field(default_factory=list)
    pointed_at: str | None = None  # the split whose own file `data=` names


def discover(data: str | Path) -> Layout:
    path = Path(os.path.normpath(Path(data).expanduser().absolute()))
    notes: list[str] = []
    if path.is_dir():
        return Layout(_in_folder(path, notes), notes)
    if not path.is_file():
        raise UserError(f"data: no such file or folder: {data}")
    if path.suffix.lower() in (".yaml", ".yml"):
        return Layout(dict(read_description(path, notes)), notes)
    if path.suffix.lower() != ".json":
        raise UserError(f"data must be a folder, a data.yaml or a COCO JSON, not {data}")

    nested = path.parent.name.lower() == "annotations" or (split_named(path.parent.name) and not split_named(path.stem))
    root = path.parents[1] if nested else path.parent
    split = _coco_split(path, root)
    # Its relatives have the same name but for the split.
    relatives = [file for file in _coco_files(root) if _coco_split(file, root) not in (split, UNSPLIT)]
    relatives = [
        file for file in relatives if split != UNSPLIT and (file.parent == path.parent or file.name == path.name)
    ]
    splits = [_coco_split(file, root) for file in relatives]
    others = {name: CocoSource(file, root) for name, file in zip(splits, relatives) if splits.count(name) == 1}
    return Layout({**others, split: CocoSource(path, root)}, notes, split)


def _in_folder(root: Path, notes: list[str]) -> dict[str, Source]:
    descriptions = [
        f for f in sorted(root.glob("*.y*ml")) if f.stem in ("data", "dataset") or b"names" in f.read_bytes()
    ]
    if len(descriptions) > 1 and root / "data.yaml" not in descriptions:
        raise UserError(f"{root} holds several descriptions; name one as data=:{listing(descriptions)}")
    if descriptions:
        return dict(read_description(root / "data.yaml" if len(descriptions) > 1 else descriptions[0], notes))
    if files := _coco_files(root):
        by_split = defaultdict(list)
        for file in files:
            by_split[_coco_split(file, root)].append(file)
        if len(by_split) > 1:
            by_split.pop(UNSPLIT, None)  # the whole, which the splits were cut from
        if rivals := next((found for found in by_split.values() if len(found) > 1), None):
            raise UserError(f"{root} holds several COCO files for one split; name one as data=:{listing(rivals)}")
        return {split: CocoSource(found[0], root) for split, found in by_split.items()}

    inside = [path for path in root.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    if len(inside) == 1 and inside[0].is_dir() and not inside[0].is_symlink() and not split_named(inside[0].name):
        return _in_folder(inside[0], notes)  # the folder that an archive unpacked into
    folders = dict(walk(root, (*IMAGE_SUFFIXES, ".xml", ".txt", ".names", ".labels")))

    def having(*suffixes: str) -> list[str]:
        return [
            f"{folder}{os.sep}{n}" for folder, names in folders.items() for n in names if n.lower().endswith(suffixes)
        ]

    images = having(*IMAGE_SUFFIXES)
    if images and (annotations := having(".xml")):
        return _voc(root, annotations, images)
    if images and having(".txt"):
        return _yolo(
            root, images, [Path(folder, n) for n in NAME_FILES for folder in folders if Path(folder, n).is_file()]
        )
    what = "images but no labels" if images else "no images"
    raise UserError(f"{root} holds {what}: expected a data.yaml, COCO JSON, Pascal VOC XML or YOLO text files")


def _coco_files(root: Path) -> list[Path]:
    folders = [
        root,
        *(f for f in sorted(root.iterdir()) if f.is_dir() and (f.name.lower() == "annotations" or split_named(f.name))),
    ]
    files = [file for folder in folders for file in sorted(folder.glob("*.[jJ][sS][oO][nN]"))]
    files = [file for file in files if file.name.startswith("instances_")] or files
    return [file for file in files if not file.name.startswith(".") and looks_like_coco(file)]


def _coco_split(file: Path, root: Path) -> str:
    return split_named(file.stem) or split_of(str(file.parent), root) or UNSPLIT


def _by_split(paths: list[str], root: Path) -> dict[str, list[str]]:
    """By the folders that they lie in. Where some folders name a split, files in the others belong to none."""
    by_folder, grouped = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for path in paths:
        by_folder[path.rpartition(os.sep)[0]].append(path)
    for folder, inside in by_folder.items():
        grouped[split_of(folder, root) or UNSPLIT] += inside
    return {split: inside for split, inside in grouped.items() if split != UNSPLIT or len(grouped) == 1}


def _split_lists(folder: Path) -> dict[str, Path]:
    """Text files named for a split and nothing else; VOC's `cat_train.txt` is a classification list."""
    files = [file for file in sorted(folder.glob("*.txt")) if file.stem.isalpha()]
    lists = {split: file for file in files if (split := split_named(file.stem))}
    if not lists.keys() & {"train", "val"} and (folder / "trainval.txt").is_file():
        lists["train"] = folder / "trainval.txt"
    return lists


def _voc(root: Path, annotations: list[str], images: list[str]) -> dict[str, Source]:
    def name_of(path: str) -> str:
        return path.removeprefix(f"{root}{os.sep}").rpartition(".")[0].replace(os.sep, "/")

    entries: dict[str, list[tuple[str | None, str]]] = {}
    if lists := _split_lists(root / "ImageSets" / "Main") or _split_lists(root / "ImageSets"):
        known = {stem_of(file): file for file in annotations} | {
            name_of(file).partition("/")[2]: file for file in annotations
        }
        for split, file in lists.items():
            listed = [line.strip().replace("\\", "/") for line in read_lines(file) if line.strip()]
            listed = [name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name for name in listed]
            entries[split] = [(known.get(name), name) for name in dict.fromkeys(listed)]
    else:
        pictures = _by_split([image for image in images if "Segmentation" not in name_of(image)], root)
        for split, files in _by_split(annotations, root).items():
            labelled = set(map(stem_of, files))
            entries[split] = [(file, name_of(file)) for file in files]
            entries[split] += [
                (None, name_of(image)) for image in pictures.get(split, []) if stem_of(image) not in labelled
            ]
    return {split: VocSource(listed, root, split) for split, listed in entries.items() if listed}


def _yolo(root: Path, images: list[str], name_files: list[Path]) -> dict[str, Source]:
    names = None
    if name_files:
        names = dict(enumerate(line.strip() for line in read_lines(name_files[0]) if line.strip())) or None
    if lists := _split_lists(root):
        return {split: yolo_source([file], root, split, names) for split, file in lists.items()}
    return {split: YoloSource(inside, names) for split, inside in _by_split(images, root).items()}
