"""What `data=` points at: which format, and which files make up each split."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from detr_yaml.data.coco import CocoReader, looks_like_coco
from detr_yaml.data.description import Description, read_description
from detr_yaml.data.images import IMAGE_SUFFIXES
from detr_yaml.data.paths import ImageFinder, images_under, read_lines, split_named, split_of, stem_of, walk
from detr_yaml.data.voc import VocReader
from detr_yaml.data.yolo import NAME_FILES, YoloReader
from detr_yaml.errors import UserError, listing

Reader = CocoReader | VocReader | YoloReader
Files = TypeVar("Files", list[str], list[Path])
UNSPLIT = "all"


@dataclass
class Layout:
    readers: dict[str, Reader]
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
        return Layout(_described(read_description(path, notes), notes), notes)
    if path.suffix.lower() != ".json":
        raise UserError(f"data must be a folder, a data.yaml or a COCO JSON, not {data}")

    nested = path.parent.name.lower() == "annotations" or (split_named(path.parent.name) and not split_named(path.stem))
    root = path.parents[1] if nested else path.parent
    split = _coco_split(path, root)
    # Its relatives have the same name but for the split.
    relatives = [file for file in _coco_files(root) if file.parent == path.parent or file.name == path.name]
    splits = [_coco_split(file, root) for file in relatives]
    others = {
        name: CocoReader(file, root)
        for name, file in zip(splits, relatives)
        if splits.count(name) == 1 and name != UNSPLIT
    }
    return Layout({**others, split: CocoReader(path, root)}, notes, split)


def _described(description: Description, notes: list[str]) -> dict[str, Reader]:
    readers: dict[str, Reader] = {}
    for split, places in description.places.items():
        first, alone = places[0], len(places) == 1
        if alone and first.suffix.lower() == ".json":
            readers[split] = CocoReader(first, description.root)
            continue
        readers[split] = reader = _listed(places, description.root, split, description.names, description.has_keypoints)
        if alone and first.is_dir() and not reader.files() and (any(first.glob("*.xml")) or _coco_files(first)):
            readers[split] = next(iter(_unlisted(first, notes).values()))
    return readers


def _listed(
    places: list[Path], root: Path, split: str, names: dict[int, str] | None, has_keypoints: bool = False
) -> YoloReader:
    """From folders, text files that list images, and single images."""
    images, missing = [], []
    for place in places:
        if place.is_dir():
            images += images_under(place / "images" if (place / "images").is_dir() else place)
        elif place.suffix.lower() != ".txt":
            images.append(str(place))
        else:
            finder = ImageFinder(root, [place.parent, root], split)
            for line in filter(str.strip, read_lines(place)):
                try:
                    images.append(finder.find(line))
                except LookupError as error:
                    missing.append(str(error))
    return YoloReader(list(dict.fromkeys(images)), names, tuple(missing), all(map(Path.is_dir, places)), has_keypoints)


def _in_folder(root: Path, notes: list[str]) -> dict[str, Reader]:
    descriptions = [
        f
        for f in sorted(root.glob("[!.]*.y*ml"))
        if f.stem in ("data", "dataset") or b"\nnames" in b"\n" + f.read_bytes()
    ]
    if len(descriptions) > 1 and root / "data.yaml" not in descriptions:
        raise UserError(f"{root} holds several descriptions; name one as data=:{listing(descriptions)}")
    if descriptions:
        return _described(
            read_description(root / "data.yaml" if len(descriptions) > 1 else descriptions[0], notes), notes
        )
    inside = [path for path in root.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    folders = [path for path in inside if path.is_dir()]
    holds_data = any(
        path.name in NAME_FILES or split_named(path.stem) or path.suffix.lower() in (*IMAGE_SUFFIXES, ".xml", ".json")
        for path in inside
    )
    if len(folders) == 1 and not holds_data and not folders[0].is_symlink():
        return _in_folder(folders[0], notes)  # the folder that an archive unpacked into
    return _unlisted(root, notes)


def _unlisted(root: Path, notes: list[str]) -> dict[str, Reader]:
    """A folder with no description."""
    if files := _coco_files(root):
        by_split = defaultdict(list)
        for file in files:
            by_split[_coco_split(file, root)].append(file)
        settled = _settled(by_split, notes)
        if rivals := next((found for found in settled.values() if len(found) > 1), None):
            raise UserError(f"{root} holds several COCO files for one split; name one as data=:{listing(rivals)}")
        return {split: CocoReader(found[0], root) for split, found in settled.items()}

    folders = dict(walk(root, (*IMAGE_SUFFIXES, ".xml", ".txt", ".names", ".labels")))

    def having(*suffixes: str) -> list[str]:
        return [
            f"{folder}{os.sep}{name}"
            for folder, names in folders.items()
            for name in names
            if name.lower().endswith(suffixes)
        ]

    images, xml = having(*IMAGE_SUFFIXES), having(".xml")
    stems = set(map(stem_of, images))
    in_xml, in_text = (stems.intersection(map(stem_of, files)) for files in (xml, having(".txt")))
    if in_xml and in_text - in_xml and in_xml - in_text:
        examples = f"{min(in_xml - in_text)}.xml and {min(in_text - in_xml)}.txt"
        raise UserError(
            f"{root} has Pascal VOC labels for some images and YOLO labels for others ({examples}): use one format"
        )
    if images and xml and not in_text - in_xml:
        return _voc(root, xml, images, notes)
    if images and having(".txt"):
        return _yolo(
            root,
            images,
            [file for name in NAME_FILES for folder in folders if (file := Path(folder, name)).is_file()],
            notes,
        )
    what = "images but no labels" if images else "no images"
    hint = ""
    if images:
        hint = f"\nhint: if its labels lie beside it, give the whole data set's folder, such as {root.parent}"
    raise UserError(f"{root} holds {what}: expected a data.yaml, COCO JSON, Pascal VOC XML or YOLO text files{hint}")


def _coco_files(root: Path) -> list[Path]:
    tops = [root, *(path for path in sorted(root.iterdir()) if path.is_dir() and split_named(path.name))]
    folders = [folder for top in tops for folder in (top, *top.glob("[aA]nnotations"))]
    files = [file for folder in folders for file in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]"))]
    return list(filter(looks_like_coco, [file for file in files if file.name.startswith("instances_")] or files))


def _coco_split(file: Path, root: Path) -> str:
    return split_named(file.stem) or split_of(str(file.parent), root) or UNSPLIT


def _settled(groups: dict[str, Files], notes: list[str]) -> dict[str, Files]:
    """Files that name no split, beside some that do, are the training split if there is no other."""
    if UNSPLIT not in groups or len(groups) == 1:
        return groups
    loose = groups.pop(UNSPLIT)
    which = f"{loose[0]} and {len(loose) - 1} more" if len(loose) > 1 else loose[0]
    notes.append(
        f"{'leaving out' if 'train' in groups else 'taking as the training split'} what names no split: {which}"
    )
    return {"train": loose} | groups


def _by_split(paths: list[str], root: Path, notes: list[str]) -> dict[str, list[str]]:
    by_folder, grouped = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for path in paths:
        by_folder[path.rpartition(os.sep)[0]].append(path)
    for folder, inside in by_folder.items():
        grouped[split_of(folder, root) or UNSPLIT] += inside
    return _settled(grouped, notes)


def _split_lists(folder: Path) -> dict[str, Path]:
    """Text files named for a split and nothing else; VOC's `cat_train.txt` is a classification list."""
    files = [file for file in sorted(folder.glob("*.txt")) if file.stem.isalpha()]
    lists = {split: file for file in files if (split := split_named(file.stem))}
    # CVAT calls its unnamed subset `default`.
    stand_ins = [file for file in files if file.stem == "default" or (file.stem == "trainval" and "val" not in lists)]
    return ({"train": stand_ins[0]} if stand_ins and (lists or stand_ins[0].stem == "trainval") else {}) | lists


def _voc(root: Path, annotations: list[str], images: list[str], notes: list[str]) -> dict[str, Reader]:
    def name_of(path: str) -> str:
        return path.removeprefix(f"{root}{os.sep}").rpartition(".")[0].replace(os.sep, "/")

    entries: dict[str, list[tuple[str | None, str]]] = {}
    if lists := _split_lists(root / "ImageSets" / "Main") or _split_lists(root / "ImageSets"):
        known = {stem_of(file): file for file in annotations}
        known |= {name_of(file).partition("/")[2]: file for file in annotations}
        for split, file in lists.items():
            listed = [line.strip().replace("\\", "/") for line in read_lines(file) if line.strip()]
            listed = [
                name if name in known or not name.lower().endswith(IMAGE_SUFFIXES) else name.rpartition(".")[0]
                for name in listed
            ]
            entries[split] = [(known.get(name), name) for name in dict.fromkeys(listed)]
    else:
        pictures = _by_split([image for image in images if "Segmentation" not in name_of(image)], root, [])
        for split, files in _by_split(annotations, root, notes).items():
            labelled, own = (
                set(map(stem_of, files)),
                pictures.get("train" if split == UNSPLIT and split not in pictures else split, []),
            )
            entries[split] = [(file, name_of(file)) for file in files]
            entries[split] += [(None, name_of(image)) for image in own if stem_of(image) not in labelled]
    return {split: VocReader(listed, root, split) for split, listed in entries.items() if listed}


def _yolo(root: Path, images: list[str], name_files: list[Path], notes: list[str]) -> dict[str, Reader]:
    def names_for(split: str) -> dict[int, str] | None:
        """LabelImg writes a list into each folder, and they may differ in order."""
        files = [file for file in name_files if split_of(str(file.parent), root) == split] or name_files
        return dict(enumerate(filter(None, map(str.strip, read_lines(files[0]))))) or None if files else None

    if lists := _split_lists(root):
        return {split: _listed([file], root, split, names_for(split)) for split, file in lists.items()}
    return {split: YoloReader(inside, names_for(split)) for split, inside in _by_split(images, root, notes).items()}
