"""A command's folder of results. It lists what is written there, so that `exist_ok` removes that and nothing else."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from detr_yaml.utils.errors import UserError

OUTPUT_MARK = ".detr-yaml"  # a file in each folder that we have made, which is then never taken for data
_HINT = "\nhint: give another name=, or leave out exist_ok=true"


def numbered_folders(project: str | Path, name: str) -> Iterator[Path]:
    """PROJECT/NAME, PROJECT/NAME2 and so on."""
    first = Path(project).expanduser() / name
    yield first
    for number in itertools.count(2):
        yield first.with_name(f"{first.name}{number}")


def listed_results(folder: Path, command: str = "*") -> set[str]:
    """What that command, or any, has written into a folder, by paths below it."""
    names = set()
    for listing in folder.glob(f"{OUTPUT_MARK}-{command}"):
        for line in listing.read_bytes().splitlines():
            with suppress(ValueError):  # a line that a kill cut short
                names.add(str(json.loads(line)))
    return names


class OutputFolder:
    def __init__(self, path: Path, command: str, inputs: Iterable[str | Path] = ()) -> None:
        """`inputs` are the files that the command reads."""
        self.path, self.listing = path, path / f"{OUTPUT_MARK}-{command}"
        self.listed, self.is_ours = listed_results(path, command), (path / OUTPUT_MARK).is_file()
        self.inputs = {_file_id(file) for file in inputs} - {None}

    @classmethod
    def create(
        cls, project: str | Path, name: str, command: str, exist_ok: bool, inputs: Iterable[str | Path] = ()
    ) -> "OutputFolder":
        """The first of the numbered folders that does not exist or, with `exist_ok`, the first of all."""
        if Path(project).expanduser().is_file():
            raise UserError(f"project={project} is a file, not a folder")
        for path in numbered_folders(project, name):
            if exist_ok and path.is_dir():
                return cls(path, command, inputs)
            with suppress(FileExistsError):
                path.mkdir(parents=True)
                (path / OUTPUT_MARK).touch()
                break
        return cls(path, command)

    def check(self, names: Iterable[str]) -> None:
        """That writing those files would lose nothing but our own earlier results."""
        for name in names:
            path = self.path / name
            if not path.exists():
                continue
            if _file_id(path) in self.inputs:
                raise UserError(f"{path} is an input of this command, and its results would replace it{_HINT}")
            if not (self.is_ours or name in self.listed):
                raise UserError(f"{path} was not written by detr-yaml, and a result would replace it{_HINT}")

    def clear(self) -> None:
        """Of the results of this command's earlier calls, which could be taken for this one's."""
        self.check(self.listed)
        self.remove(self.listed)
        self.listing.unlink(missing_ok=True)
        self.listed.clear()

    def remove(self, names: Iterable[str]) -> None:
        root = self.path.resolve()
        for name in names:
            path = self.path / name
            if path.parent.resolve().is_relative_to(root):
                path.unlink(missing_ok=True)
                with suppress(OSError):  # it stops at the first folder that holds anything, as ours holds the listing
                    os.removedirs(path.parent)

    def file(self, name: str) -> Path:
        """Where to write a result."""
        self.check([name])
        if name not in self.listed:
            with self.listing.open("a", encoding="ascii") as listing:
                listing.write(json.dumps(name) + "\n")
        if not self.is_ours:  # in our own folders nothing is remembered, since a camera's results never end
            self.listed.add(name)
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _file_id(path: str | Path) -> tuple[int, int] | None:
    """Equal for one file, by whichever link or spelling it is reached."""
    try:
        status = Path(path).expanduser().stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
