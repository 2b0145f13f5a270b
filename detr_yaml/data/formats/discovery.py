"""What `data=` points at: which format, which files make up each split, and which are left out."""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from detr_yaml.data.formats import benchmarks, coco, split_lists
from detr_yaml.data.formats.coco import CocoReader
from detr_yaml.data.formats.one_file import OneFileReader, format_of
from detr_yaml.data.formats.pairing import NAME_FILES, by_folder, copies_among, mirrors, pair_labels
from detr_yaml.data.formats.per_image import (
    Entry,
    FileForEachImage,
    LabelMeReader,
    VocReader,
    find_image,
    looks_like_labelme,
)
from detr_yaml.data.formats.split_lists import Description, image_sets, listed_images, lists_in, read_description
from detr_yaml.data.formats.yolo import YoloReader
from detr_yaml.data.image_io import IMAGE_SUFFIXES
from detr_yaml.data.paths import UNSPLIT, ImageFinder, files_under, read_lines, split_named, split_of, stem_of
from detr_yaml.data.table import Annotations
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import sources_in

Reader = CocoReader | FileForEachImage | OneFileReader | YoloReader
_LABEL_SUFFIXES = (".xml", ".txt", ".json", ".names", ".labels")
_ONE_FILE_SUFFIXES = (".xml", ".json", ".csv")
_UNTAKEN, _UNLISTED = "no image takes them", "no split has them"
_DEEPER = "they are the COCO files of other folders (a data.yaml can list several for a split)"
_COPIES = "they are named like labelled images, as previews and masks are (a folder named `backgrounds` is used)"


@dataclass
class Layout:
    readers: dict[str, list[Reader]] = field(default_factory=dict)  # by split
    notes: list[str] = field(default_factory=list)
    pointed_at: str | None = None  # the split whose own file `data=` names
    channels: int | None = None  # as its description states them
    seen: dict[str, str] = field(default_factory=dict)  # images and label files, with what to say if they go unused

    @property
    def lists_its_classes(self) -> bool:
        """In other formats, a split has only the classes that its boxes name."""
        return all(isinstance(reader, CocoReader | YoloReader) for own in self.readers.values() for reader in own)

    @property
    def names_its_classes(self) -> bool:
        return all(reader.names for own in self.readers.values() for reader in own if isinstance(reader, YoloReader))


def discover(data: str | Path) -> Layout:
    sources = {source: _discover_one(source) for source in sources_in(str(data))}
    return _joined(sources) if len(sources) > 1 else sources.popitem()[1]


def _joined(sources: dict[str, Layout]) -> Layout:
    """The images of a source that has no val split stay unsplit, so that some of them are held out."""
    joined = Layout()
    for layout in sources.values():
        for split, readers in layout.readers.items():
            is_unsplit = split == "train" and "val" not in layout.readers
            joined.readers.setdefault(UNSPLIT if is_unsplit else split, []).extend(readers)
        joined.notes += layout.notes
        joined.seen |= layout.seen
        joined.channels = joined.channels or layout.channels
    unnamed = [source for source, layout in sources.items() if not layout.names_its_classes]
    if 0 < len(unnamed) < len(sources):
        raise UserError(
            f"sources are joined by class name, and the classes of {unnamed[0]} have only numbers\n"
            "hint: put a classes.txt beside its labels, with a name on each line"
        )
    return joined


def _discover_one(data: str) -> Layout:
    path, layout = Path(os.path.normpath(Path(data).expanduser().absolute())), Layout()
    if path.is_dir():
        _in_folder(path, layout)
    elif not path.is_file():
        raise UserError(f"data: no such file or folder: {data}")
    elif path.suffix.lower() in (".yaml", ".yml"):
        _described(read_description(path, layout.notes), layout)
    elif path.suffix.lower() in _ONE_FILE_SUFFIXES and format_of(str(path)):
        _in_one_file_each(path.parent, [str(path)], layout)
        layout.pointed_at = next(iter(layout.readers))
    elif path.suffix.lower() == ".json":
        root, layout.pointed_at, files = coco.with_relatives(path)
        _coco(root, files, layout)
    else:
        raise UserError(f"data must be a folder, a data.yaml or a file of labels such as a COCO JSON, not {data}")
    return layout


def _described(description: Description, layout: Layout) -> None:
    root, layout.channels = description.root, description.channels
    sources = [(split, source) for split, own in description.splits.items() for source in own]
    listed = {(split, source): listed_images([source], root, split) for split, source in sources}
    labels = _yolo_labels([image for images, _ in listed.values() for image in images], layout)
    for split, own in description.splits.items():
        images, missing, readers = list[str](), list[str](), list[Reader]()
        for source in dict.fromkeys(own):
            found, absent = listed[split, source]
            if labels.keys().isdisjoint(found) and (others := _in_another_format(source, found, root, split, layout)):
                readers += others
            else:
                images, missing = images + found, missing + absent
        if images or missing or not readers:
            images = list(dict.fromkeys(images))
            files, names = list(map(labels.get, images)), description.names
            readers.insert(0, YoloReader(images, files, names, tuple(missing), description.boxes_first))
        layout.readers[split] = readers
        for folder in {each for source in own for each in (source, *mirrors(source, ".txt"))}:
            for file in files_under(folder, (*IMAGE_SUFFIXES, ".txt")):
                if not _is_note(file):
                    layout.seen.setdefault(file, _UNTAKEN if file.lower().endswith(".txt") else _UNLISTED)


def _in_another_format(source: Path, images: list[str], root: Path, split: str, layout: Layout) -> list[Reader]:
    """For what a data.yaml lists, where that has no YOLO labels."""
    if source.suffix.lower() in _ONE_FILE_SUFFIXES and (kind := format_of(str(source))):
        return [OneFileReader(source, root, kind)]
    if source.suffix.lower() == ".json":
        return [CocoReader(source, root)]
    if source.is_dir() and _has_other_labels(source):
        _in_folder(source, inner := Layout(notes=layout.notes, seen=layout.seen), may_be_described=False)
        return next(iter(inner.readers.values()))
    paired = pair_labels(images, ".xml").labels
    entries = [Entry(paired.get(image), image, stem_of(image)) for image in images]
    return [VocReader(entries, root, split)] if paired else []


def _has_other_labels(folder: Path) -> bool:
    return (
        any(any(folder.glob(f"*{suffix}")) for suffix in (".xml", ".json"))
        or _has_table(folder)
        or bool(coco.files_in(folder))
    )


def _has_table(folder: Path) -> bool:
    return any(format_of(str(file)) for file in folder.glob("*.csv"))


def _in_folder(root: Path, layout: Layout, may_be_described: bool = True) -> None:
    if may_be_described and (description := split_lists.description_in(root)):
        return _described(read_description(description, layout.notes), layout)
    if found := coco.files_in(root):
        layout.seen |= dict.fromkeys(coco.files_below(root, found), _DEEPER)
        return _coco(root, _one_for_each_split(root, found, layout), layout)
    files = files_under(root, (*IMAGE_SUFFIXES, *_LABEL_SUFFIXES, ".csv", ".yaml", ".yml"))
    files = [file for file in files if not file.lower().endswith(".csv") or format_of(file)]
    start = len(str(root).rstrip(os.sep)) + 1
    tops = {file[start:].partition(os.sep)[0] for file in files if not _is_aside(file[start:])}
    if len(tops) == 1 and (inner := root / min(tops)).is_dir() and not (inner.is_symlink() or split_named(inner.name)):
        return _in_folder(inner, layout)  # the folder that an archive unpacked into
    return _unlisted(root, files, layout)


def _is_aside(name: str) -> bool:
    """Of a path below the data set's folder: a note or a setting at its top."""
    is_list = split_named(stem_of(name)) or name.lower() in NAME_FILES
    return os.sep not in name and name.lower().endswith((".txt", ".yaml", ".yml")) and not is_list


def _unlisted(root: Path, files: list[str], layout: Layout) -> None:
    """Images with a label file each, and no description."""

    def having(*suffixes: str) -> list[str]:
        return [file for file in files if file.lower().endswith(suffixes)]

    images = having(*IMAGE_SUFFIXES)
    stems = set(map(stem_of, images))
    labelme = list(filter(looks_like_labelme, having(".json")))
    by_suffix = {".xml": having(".xml"), ".txt": having(".txt"), ".json": labelme}
    labelled = {suffix: stems.intersection(_stems_of(own)) for suffix, own in by_suffix.items()}
    suffix = max(labelled, key=lambda suffix: len(labelled[suffix]))
    if images and not labelled[suffix] and (tables := list(filter(format_of, having(*_ONE_FILE_SUFFIXES)))):
        layout.seen |= dict.fromkeys(images, _UNLISTED)
        return _in_one_file_each(root, tables, layout)
    if not labelled[suffix]:  # XML and JSON files may name their images themselves
        suffix = ".xml" if by_suffix[".xml"] else ".json" if by_suffix[".json"] else ".txt"
    if not images or (suffix == ".txt" and not labelled[suffix] and not lists_in(root)):
        raise _no_labels(root, images, having(".json"))
    for other, own in labelled.items():
        if own - labelled[suffix]:
            examples = f"{min(labelled[suffix] - own)}{suffix} and {min(own - labelled[suffix])}{other}"
            raise UserError(f"{root} has labels in one format for some images and in another for others ({examples})")
        if other != suffix:
            layout.seen |= {file: f"the {suffix} labels are used" for file in by_suffix[other] if stem_of(file) in own}

    layout.seen |= dict.fromkeys(images, _UNLISTED)
    if suffix != ".txt":
        reader = VocReader if suffix == ".xml" else LabelMeReader
        return _file_for_each_image(reader, root, by_suffix[suffix], images, _folders_with_lists(root, files), layout)
    labels = pair_labels(images, suffix).labels
    if of_a_benchmark := benchmarks.reader_of(list(labels.values())):
        return _file_for_each_image(of_a_benchmark, root, list(dict.fromkeys(labels.values())), images, [], layout)

    paired = set(labels)
    images = _without_copies(root, images, paired, layout)
    name_files = [file for name in NAME_FILES for file in files if os.path.basename(file).lower() == name]  # noqa: PTH119
    for file in by_suffix[suffix]:
        if stem_of(file) in stems or (f"{os.sep}labels{os.sep}" in file.removeprefix(str(root)) and not _is_note(file)):
            layout.seen[file] = _UNTAKEN
    listed = {
        split: listed_images([file], root, split, others) for split, (file, *others) in lists_in(root).items()
    } or {split: (own, []) for split, own in _by_split(root, images, paired, layout).items()}
    labels = _yolo_labels([image for found, _ in listed.values() for image in found], layout)
    for split, (found, missing) in listed.items():
        names = _names(root, name_files, split)
        layout.readers[split] = [YoloReader(found, list(map(labels.get, found)), names, tuple(missing))]
    return None


def _stems_of(files: list[str]) -> list[str]:
    """Label Studio writes them as in a URL."""
    stems = list(map(stem_of, files))
    return stems + [unquote(stem) for stem in stems if "%" in stem]


def _is_note(file: str) -> bool:
    """A text file that lies among labels and is none."""
    stem = stem_of(file).lower()
    is_list = stem.isalpha() and (bool(split_named(stem)) or f"{stem}.txt" in NAME_FILES)
    return is_list or stem.startswith(("readme", "licen"))


def _without_copies(root: Path, images: list[str], labelled: set[str], layout: Layout) -> list[str]:
    copies = copies_among(images, labelled, root)
    layout.seen |= dict.fromkeys(copies, _COPIES)
    return [image for image in images if image not in copies]


def _no_labels(root: Path, images: list[str], json_files: list[str]) -> UserError:
    for file in json_files[:20]:
        coco.refuse_if_almost_coco(Path(file))
    hint = f"\nhint: if its labels lie beside it, give the whole data set's folder, such as {root.parent}"
    return UserError(
        f"{root} holds {'images but no labels' if images else 'no images'}: expected a data.yaml, COCO JSON, "
        f"Pascal VOC or CVAT XML, LabelMe or CreateML JSON, a CSV of boxes, or YOLO text files{hint if images else ''}"
    )


def _by_split(root: Path, paths: list[str], labelled: set[str], layout: Layout) -> dict[str, list[str]]:
    groups = defaultdict[str, list[str]](list)
    for folder, inside in by_folder(paths).items():
        groups[split_of(folder, root) or UNSPLIT] += inside
    return _settled(groups, labelled, layout)


def _settled(groups: dict[str, list[str]], labelled: set[str], layout: Layout) -> dict[str, list[str]]:
    """Files that name no split, beside some that do, are the training split if there is no other."""
    if UNSPLIT not in groups or len(groups) == 1:
        return groups
    loose = groups.pop(UNSPLIT)
    if list(groups) == ["train"] and (rivals := labelled.intersection(loose)):
        raise UserError(
            f"{groups['train'][0]} is in a folder named for a split, and {min(rivals)} is not, so `train` could be the "
            "training split or just a name\nhint: rename that folder, or list the splits in a data.yaml"
        )
    if "train" in groups:
        layout.seen |= dict.fromkeys(loose, "they name no split, and others do")
    else:
        layout.notes.append(f"taking as the training split what names no split, such as {loose[0]}")
    return {"train": loose} | groups


def _one_for_each_split(root: Path, files: list[Path], layout: Layout) -> dict[str, Path]:
    groups = defaultdict[str, list[str]](list)
    for file in files:
        groups[coco.split_of_file(file, root)].append(str(file))
    return {split: coco.the_only(own, root) for split, own in _settled(groups, set(), layout).items()}


def _in_one_file_each(root: Path, files: list[str], layout: Layout) -> None:
    groups = defaultdict[str, list[str]](list)
    for file in files:
        groups[coco.split_of_file(Path(file), root)].append(file)
    for split, own in _settled(groups, set(), layout).items():
        layout.readers[split] = [OneFileReader(Path(file), root, str(format_of(file))) for file in own]


def _coco(root: Path, files: dict[str, Path], layout: Layout) -> None:
    layout.readers |= {split: [CocoReader(file, root)] for split, file in files.items()}


def _yolo_labels(images: list[str], layout: Layout) -> dict[str, str]:
    """By image."""
    pairing = pair_labels(list(dict.fromkeys(images)), ".txt")
    layout.seen |= {file: _UNTAKEN for file in pairing.seen.difference(pairing.labels.values()) if not _is_note(file)}
    return pairing.labels


def _names(root: Path, name_files: list[str], split: str) -> dict[int, str] | None:
    """LabelImg writes a list into each folder, and they may differ in order."""
    files = [file for file in name_files if split_of(str(Path(file).parent), root) == split] or name_files
    return dict(enumerate(filter(None, map(str.strip, read_lines(files[0]))))) or None if files else None


def _folders_with_lists(root: Path, files: list[str]) -> list[Path]:
    """Those that have Pascal VOC's `ImageSets`, as VOC2007 and VOC2012 each do, unless they are splits themselves."""
    mark = f"{os.sep}ImageSets{os.sep}"
    folders = sorted({Path(file.rpartition(mark)[0]) for file in files if mark in file.removeprefix(str(root))})
    return [root] if root in folders else [folder for folder in folders if not split_of(str(folder), root)]


def _file_for_each_image(
    reader: type[FileForEachImage], root: Path, files: list[str], images: list[str], listing: list[Path], layout: Layout
) -> None:
    image_of = _image_of_each(root, files, images, reader)
    labelled = set(image_of.values())
    images = _without_copies(root, images, labelled, layout)
    layout.seen |= dict.fromkeys(files, _UNLISTED)

    entries = defaultdict[str, list[Entry]](list)
    for folder in listing:
        own = [file for file in files if file.startswith(f"{folder}{os.sep}")]
        known = {stem_of(file): file for file in own} | {_name_of(file, folder).partition("/")[2]: file for file in own}
        for split, names in image_sets(folder / "ImageSets", set(known)).items():
            entries[split] += [Entry(known.get(name), image_of.get(known.get(name, "")), name) for name in names]
    if not entries:
        backgrounds = {stem_of(image): image for image in images if image not in labelled}
        by_path = {}  # by the path that says which split it is in: the label file's, or else the image's
        for folder_name, inside in by_folder(files).items():
            is_in_split = split_of(folder_name, root)
            for file in inside:
                path = file if is_in_split else image_of.get(file) or backgrounds.get(stem_of(file), file)
                by_path[file if path in by_path else path] = Entry(file, image_of.get(file), _name_of(file, root))
        for image in images:
            if image not in labelled:
                by_path.setdefault(image, Entry(None, image, _name_of(image, root)))
        for split, paths in _by_split(root, list(by_path), {*files, *labelled}, layout).items():
            entries[split] = [by_path[path] for path in paths]
    layout.readers |= {split: [reader(own, root, split)] for split, own in entries.items() if own}


def _name_of(path: str, root: Path) -> str:
    return path.removeprefix(f"{root}{os.sep}").rpartition(".")[0].replace(os.sep, "/")


def _image_of_each(root: Path, files: list[str], images: list[str], reader: type[FileForEachImage]) -> dict[str, str]:
    """By label file. One whose image cannot be told is left out, and reading it says why."""
    paired = pair_labels(images, Path(files[0]).suffix.lower()).labels
    takers = Counter(paired.values())
    image_of = {file: image for image, file in paired.items() if takers[file] == 1}
    finder, taken = ImageFinder(root, [], None), set(image_of.values())
    for file in files:
        if file not in image_of:
            with suppress(LookupError, UserError):
                if (image := find_image(finder, _name_of(file, root), reader.parse(file).image)) not in taken:
                    image_of[file] = image
                    taken.add(image)
    return image_of


def left_out(layout: Layout, read: dict[str, list[Annotations]]) -> dict[str, list[str]]:
    """By reason. Which images a split uses is known only once it is read, so with any unread, only labels count."""
    used = {file for readers in layout.readers.values() for reader in readers for file in reader.files()}
    seen = dict(layout.seen)
    if read.keys() == layout.readers.keys():
        images = {path for parts in read.values() for part in parts for path in part.paths}
        used |= images
        for folder in filter(os.path.isdir, {path.rpartition(os.sep)[0] for path in images}):
            for name in os.listdir(folder):  # noqa: PTH208
                if (path := f"{folder}{os.sep}{name}") not in used and _is_image(name):
                    seen.setdefault(path, _UNLISTED)
    else:
        seen = {path: reason for path, reason in seen.items() if not _is_image(os.path.basename(path))}  # noqa: PTH119
    reasons = defaultdict(list)
    for path in sorted(seen.keys() - used):
        reasons[seen[path]].append(path)
    return dict(reasons)


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")
