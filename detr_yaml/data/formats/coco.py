"""COCO JSON: reading a file, and finding the one for each split."""

import json
import math
import mmap
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detr_yaml.data.formats.pairing import by_folder
from detr_yaml.data.paths import UNSPLIT, ImageFinder, files_under, split_named, split_of, without_split
from detr_yaml.data.table import Annotations, turned
from detr_yaml.utils.errors import Location, UserError, listing, nearest

ENCODINGS = ("utf-8", "utf-16-le")  # that JSON may be in
_LISTS = ("images", "annotations", "categories")


def has_keys(path: Path, *keys: str) -> bool:
    """Without parsing what may be half a gigabyte."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return any(all(text.rfind(f'"{key}"'.encode(encoding)) >= 0 for key in keys) for encoding in ENCODINGS)


def read_json(file: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(file.read_bytes(), object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise Location(str(file), error.lineno).error(f"not valid JSON: {error.msg}") from None
    except UnicodeDecodeError:
        raise UserError(f"{file} is not Unicode text: save it as UTF-8") from None
    except RecursionError:
        raise UserError(f"{file} is nested too deeply to hold annotations") from None


def check_keys(file: Path, document: Any) -> None:
    def lacking(entry: Any, key: str, what: str) -> str:
        near = nearest(key, map(str, entry), 0.8) if isinstance(entry, dict) and key not in entry else []
        return f"{what} `{key}`" + (f" (it has `{near[0]}`)" if near else "")

    lists = document if isinstance(document, dict) else {}
    lacks = [lacking(lists, key, "a list of") for key in _LISTS if not isinstance(lists.get(key), list)]
    if isinstance(images := lists.get("images"), list) and images and isinstance(images[0], dict):
        lacks += [lacking(images[0], key, "each image's") for key in ("id", "file_name") if key not in images[0]]
    if lacks:
        raise UserError(f"{file} is not a COCO detection file: it lacks {', and '.join(lacks)}")


def id_key(identifier: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(identifier) if isinstance(identifier, float) and identifier.is_integer() else identifier).strip()


@dataclass(frozen=True)
class CocoReader:
    file: Path
    root: Path
    format = "COCO"

    def files(self) -> list[str]:
        return [str(self.file)]

    def read(self) -> Annotations:
        document = self._parse()
        try:
            return self._annotations(document)
        except KeyError as error:
            raise UserError(f"{self.file}: an entry lacks the key {error}") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{self.file}: an entry is not as COCO lays it out ({error})") from None

    def _parse(self) -> dict[str, Any]:
        def slim(entry: dict[str, Any]) -> Any:
            """Outlines are most of a COCO file; drop each as soon as it is parsed."""
            if "image_id" not in entry or "category_id" not in entry:
                return entry
            box = entry.get("bbox") or _outline_box(entry.get("segmentation"))
            angle = attributes.get("rotation") if isinstance(attributes := entry.get("attributes"), dict) else None
            extras = entry.get("iscrowd"), entry.get("area"), angle
            return entry.get("id"), entry["image_id"], entry["category_id"], box, *extras

        document = read_json(self.file, slim)
        check_keys(self.file, document)
        return document

    def _annotations(self, document: dict[str, Any]) -> Annotations:
        result = Annotations(scored_as_written=True)
        tag = self.file.stem.rpartition("_")[2]  # val2017 in instances_val2017.json
        root, split = self.root, split_named(self.file.stem) or split_named(self.file.parent.name)
        likely = [root / tag, root / "images" / tag, self.file.parent, self.file.parent / "images", root]
        finder = ImageFinder(root, likely, split)
        for index, image in enumerate(document["images"]):
            try:
                result.paths.append(finder.find(str(image["file_name"])))
            except KeyError:
                raise
            except LookupError as error:
                result.paths.append(str(root / str(image["file_name"])))
                result.problems[index] = str(error)
            result.ids.append(image["id"])
            result.sizes.append((float(image.get("width") or 0), float(image.get("height") or 0)))

        categories = self._categories(document)
        if nameless := [category["id"] for category in categories if category.get("name") in (None, "")]:
            raise UserError(f"{self.file}: category {nameless[0]!r} has no name")
        result.categories = [(category["id"], str(category["name"]).strip()) for category in categories]
        images, labels = self._indices("image", result.ids), self._indices("category", [c["id"] for c in categories])
        values = array("d")
        for entry in document["annotations"]:
            if not isinstance(entry, tuple):
                raise UserError(f"{self.file}: an annotation lacks image_id or category_id: {str(entry)[:120]}")
            name, image, category, box, crowd, area, angle = entry
            try:
                x, y, width, height = map(float, box)
                if not math.isfinite(x + y + width + height):
                    raise ValueError
            except (TypeError, ValueError):
                problem = f"bbox must be [x, y, width, height], not {box}"
                raise UserError(f"{self.file}: annotation {name}: {problem}") from None
            if id_key(image) not in images or id_key(category) not in labels:
                kind, missing = ("image", image) if id_key(image) not in images else ("category", category)
                raise UserError(
                    f"{self.file}: annotation {name} names {kind} {missing!r}, which the file does not list"
                )
            crowded = str(crowd).lower() in ("1", "1.0", "true")
            corners = turned(x, y, x + width, y + height, float(angle or 0))
            values.extend((images[id_key(image)], labels[id_key(category)], *corners, crowded, float(area or "nan")))
        result.boxes = np.frombuffer(values)
        return result

    def _categories(self, document: dict[str, Any]) -> list[dict[str, Any]]:
        """In the order of their ids, less the unused parent of all the others that Roboflow adds."""
        used = {id_key(entry[2]) for entry in document["annotations"] if isinstance(entry, tuple)}
        parents = {c.get("supercategory") for c in document["categories"]}
        roots = [c for c in document["categories"] if c.get("name") in parents and c.get("supercategory") == "none"]
        kept = [c for c in document["categories"] if id_key(c["id"]) in used or c not in roots]
        return sorted(kept, key=lambda category: (len(id_key(category["id"])), id_key(category["id"])))

    def _indices(self, kind: str, identifiers: list[Any]) -> dict[str, int]:
        indices: dict[str, int] = {}
        for index, identifier in enumerate(identifiers):
            if indices.setdefault(id_key(identifier), index) != index:
                raise UserError(f"{self.file}: the {kind} id {identifier!r} is given twice")
        return indices


def _outline_box(polygons: Any) -> list[float] | None:
    if not isinstance(polygons, list) or not polygons or not all(isinstance(p, list) and len(p) > 1 for p in polygons):
        return None
    xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def files_in(root: Path) -> list[Path]:
    tops = [root, *(path for path in sorted(root.iterdir()) if path.is_dir() and split_named(path.name))]
    folders = [folder for top in tops for folder in (top, *top.glob("[aA]nnotations"))]
    files = [file for folder in folders for file in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]"))]
    files = [file for file in files if file.name.startswith("instances_")] or files
    return [file for file in files if has_keys(file, "categories", "annotations")]


def files_below(root: Path, found: list[Path]) -> list[str]:
    """The COCO files in other folders than those of the `found` ones. A folder full of JSON has one for each image."""
    folders = by_folder(files_under(root, (".json",)))
    others = [
        own for folder, own in folders.items() if len(own) <= 20 and Path(folder) not in {f.parent for f in found}
    ]
    return [file for own in others for file in own if has_keys(Path(file), "categories", "annotations")]


def split_of_file(file: Path, root: Path) -> str:
    return split_named(file.stem) or split_of(str(file.parent), root) or UNSPLIT


def the_only(files: list[str], root: Path) -> Path:
    if len(files) > 1:
        raise UserError(f"{root} holds several COCO files for one split; name one as data=:{listing(files)}")
    return Path(files[0])


def with_relatives(path: Path) -> tuple[Path, str, dict[str, Path]]:
    """The data set's folder, the named file's split, and a file for each split.

    A relative has the same name but for the split, or else is the only file for its split in that folder.
    """
    nested = path.parent.name.lower() == "annotations" or (split_named(path.parent.name) and not split_named(path.stem))
    root = path.parents[1] if nested else path.parent
    own = split_of_file(path, root)
    near = [file for file in files_in(root) if file.parent == path.parent or file.name == path.name]
    files = {own: path}
    for split in ("val", "test") if own == UNSPLIT else ("train", "val", "test"):  # a file of no split is trained on
        rivals = [file for file in near if split_of_file(file, root) == split]
        fitting = [file for file in rivals if without_split(file.stem) == without_split(path.stem)] or rivals
        if len(fitting) == 1:
            files.setdefault(split, fitting[0])
    return root, own, files


def refuse_if_almost_coco(file: Path) -> None:
    if has_keys(file, "images") or has_keys(file, "annotations"):
        check_keys(file, read_json(file))
