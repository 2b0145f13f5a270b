"""Finding the files that annotations mean, when the paths were written on another machine."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from detr_yaml.data.image_io import IMAGE_SUFFIXES
from detr_yaml.utils.errors import Location
from detr_yaml.utils.output_folder import OUTPUT_MARK, listed_results

UNSPLIT = "all"
_SPLIT_WORDS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
_SPLIT_WORDS |= {"minival": "val", "eval": "val", "test": "test", "testing": "test"}


def split_named(text: str) -> str | None:
    """train, val or test, if a name such as `valid`, `instances_train2017` or `obj_Test_data` says which."""
    found = {_SPLIT_WORDS[word] for word in re.findall("[a-z]+", text.lower()) if word in _SPLIT_WORDS}
    return found.pop() if len(found) == 1 else None


def without_split(text: str) -> str:
    return re.sub("[a-z]+", lambda word: "" if word[0] in _SPLIT_WORDS else word[0], text.lower())


def split_of(folder: str, root: Path) -> str | None:
    """By the outermost folder under `root` that is named for a split, or else the innermost whose name holds one."""
    parts = Path(folder).relative_to(root).parts
    named = [_SPLIT_WORDS.get(part.lower()) for part in parts]
    return next(filter(None, [*named, *map(split_named, reversed(parts))]), None)


def parts_of(written: str) -> list[str]:
    return [part for part in re.split(r"[\\/]+", written.strip()) if part not in ("", ".")]


def _walk(folder: str | Path, suffixes: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    """Each folder below that holds such files, with their sorted names. Hidden files and our results are left out."""
    seen: set[str] = set()
    results: set[str] = set()  # that `exist_ok` has put into the user's own folders
    for parent, children, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if seen and OUTPUT_MARK in files:
            children.clear()
            continue
        children[:] = [] if real in seen else sorted(c for c in children if not c.startswith((".", "__MACOSX")))
        names = sorted(name for name in files if name.lower().endswith(suffixes) and not name.startswith("."))
        if OUTPUT_MARK not in files and any(name.startswith(OUTPUT_MARK) for name in files):
            results.update(os.fspath(Path(parent, name)) for name in listed_results(Path(parent)))
        if results:
            names = [name for name in names if os.fspath(Path(parent, name)) not in results]
        if names and real not in seen:
            yield parent, names
        seen.add(real)


def files_under(folder: str | Path, suffixes: tuple[str, ...]) -> list[str]:
    return [f"{parent}{os.sep}{name}" for parent, names in _walk(folder, suffixes) for name in names]


def images_under(folder: str | Path) -> list[str]:
    return files_under(folder, IMAGE_SUFFIXES)


def image_ids(paths: list[str]) -> list[int] | list[str]:
    """For formats that have none: the stems, as numbers if they all are, or else the paths if stems repeat."""
    stems = list(map(stem_of, paths))
    if all(stem.isdecimal() for stem in stems) and len(set(map(int, stems))) == len(stems):
        return list(map(int, stems))
    return stems if len(set(stems)) == len(stems) else list(paths)


def stem_of(path: str) -> str:
    """`Path.stem` at a tenth of the cost, which tells over a million files."""
    return path[path.rfind(os.sep) + 1 :].rpartition(".")[0]


def read_lines(path: str | Path) -> list[str]:
    with open(path, "rb") as file:  # noqa: PTH123
        content = file.read()
    try:
        return content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise Location(str(path), line).error("this is not UTF-8 text", hint="save the file as UTF-8") from None


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class ImageFinder:
    """Looks in the likely folders first, and then anywhere under `root` for the longest matching tail of the path."""

    def __init__(self, root: Path, likely: Iterable[Path], split: str | None) -> None:
        self.root, self.split = root, split
        self.likely = [str(folder) for folder in dict.fromkeys(likely) if folder.is_dir()]
        self.splits: dict[str, str | None] = {}
        self.claims: dict[str, str] = {}

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in images_under(self.root):
            found[_comparable(stem_of(path))].append(path)
        return found

    def _split_of(self, path: str) -> str | None:
        folder = path.rpartition(os.sep)[0]
        if folder not in self.splits:
            self.splits[folder] = split_of(folder, self.root)
        return self.splits[folder]

    def find(self, written: str, any_suffix: bool = False) -> str:
        """The image's path. Raises LookupError, with the reason, if no file or several fit."""
        path = self._search(written, any_suffix)
        if parts_of(self.claims.setdefault(path, written)) != parts_of(written):
            raise LookupError(f"{written} and {self.claims[path]} both lead to {path}, so one of them is missing")
        return path

    def _search(self, written: str, any_suffix: bool) -> str:
        relative = written.strip().replace("\\", "/")
        for folder in self.likely:
            if os.path.isfile(path := os.path.join(folder, relative)):  # noqa: PTH113, PTH118
                return os.path.normpath(path)
        wanted = [_comparable(part) for part in parts_of(written)] or [""]
        if not self._by_stem.get(stem_of(wanted[-1])):
            # Label Studio writes URLs, some with the path in their query.
            url = unquote(written.partition("?d=")[2] or written.partition("?")[0])
            wanted = [_comparable(part) for part in parts_of(url)] or [""]
        candidates = self._by_stem.get(stem_of(wanted[-1]), [])
        candidates = [path for path in candidates if any_suffix or _comparable(path).endswith(wanted[-1])]
        stated = next(filter(None, map(split_named, wanted[:-1])), self.split)
        if stated in _SPLIT_WORDS:  # another split's image of the same name is another image
            candidates = [path for path in candidates if self._split_of(path) in (None, stated)]
        if not candidates:
            raise LookupError(f"{written}: missing (looked under {self.root})")
        if len(candidates) == 1:
            return candidates[0]

        def closeness(path: str) -> tuple[bool, int, bool]:
            pairs = zip(reversed(parts_of(_comparable(path))[:-1]), reversed(wanted[:-1]))
            shared = next((count for count, (a, b) in enumerate([*pairs, (0, 1)]) if a != b))
            folder = str(Path(path).parent)
            return self._split_of(path) == self.split, shared, folder in self.likely

        best, second = sorted(candidates, key=closeness, reverse=True)[:2]
        if closeness(best) == closeness(second):
            raise LookupError(f"{written}: could be {best} or {second}")
        return best
