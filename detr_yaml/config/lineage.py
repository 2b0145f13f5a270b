"""Finding model files, and all that each one extends."""

from dataclasses import dataclass
from pathlib import Path

from detr_yaml.options.parsing import plain_text
from detr_yaml.utils import limits
from detr_yaml.utils.document import Mapping, read_yaml
from detr_yaml.utils.errors import UserError, did_you_mean, listing

_PACKAGE = Path(__file__).resolve().parents[1]
BUNDLED = _PACKAGE / "cfg" if (_PACKAGE / "cfg").is_dir() else _PACKAGE.parent / "cfg"  # a wheel, or a clone


@dataclass(frozen=True, eq=False)
class ModelFile:
    document: Mapping
    ancestors: tuple["ModelFile", ...] = ()  # in the order in which they apply

    @property
    def name(self) -> str:
        return Path(self.document.location.file).name

    @property
    def lineage(self) -> tuple["ModelFile", ...]:
        return (*self.ancestors, self)


def find_config(name: str | Path, beside: Path = Path()) -> Path:
    """The file at that path, or else the bundled file of that name."""
    known = {path.relative_to(BUNDLED).as_posix(): path for path in sorted(BUNDLED.rglob("*.yaml"))}
    path, key = beside / Path(name).expanduser(), Path(name).as_posix().removeprefix("cfg/")
    if path.is_file():
        return path
    for candidate in (key, f"{key}.yaml", f"recipes/{key}", f"recipes/{key}.yaml"):
        if candidate in known:
            return known[candidate]
    if path.is_dir():
        inside = [str(file) for pattern in ("*.pt", "weights/*.pt") for file in sorted(path.glob(pattern))]
        raise UserError(f"{path} is a folder; name a model file or a checkpoint{listing(inside)}")
    raise UserError(f"no such file: {path}{did_you_mean(Path(name).name, known)}")


def read_lineage(paths: list[Path]) -> tuple[ModelFile, ...]:
    """Those files and their bases, each once, in the order in which they apply."""
    read: dict[Path, ModelFile] = {}
    return _joined([_read(path, (), read) for path in paths])


def _read(path: Path, children: tuple[Path, ...], read: dict[Path, ModelFile]) -> ModelFile:
    if path.resolve() in read:
        return read[path.resolve()]
    document, bases = read_yaml(path), []
    if "extends" in document:
        location, family, written = document.locations["extends"], (*children, path.resolve()), document["extends"]
        for name in written if isinstance(written, list) else [written]:
            try:
                base = find_config(str(name), path.parent)
            except (UserError, OSError, ValueError) as error:
                raise location.error(str(error)) from None
            if base.resolve() in family:
                raise location.error("`extends` forms a cycle: " + " -> ".join(file.name for file in (*family, base)))
            if len(family) >= limits.EXTENDS_DEPTH:
                raise location.error(f"`extends` goes more than {limits.EXTENDS_DEPTH} files deep")
            if len(read) >= limits.EXTENDED_FILES:
                raise location.error(f"`extends` reaches more than {limits.EXTENDED_FILES} files")
            bases.append(_read(base, family, read))
    read[path.resolve()] = ModelFile(document, _joined(bases))
    return read[path.resolve()]


def _joined(branches: list[ModelFile]) -> tuple[ModelFile, ...]:
    """Whole sections are written first, heads before backbones, so that the other branches' edits go onto them."""
    if len(branches) < 2:
        return branches[0].lineage if branches else ()
    common = [file for file in branches[0].lineage if all(file in branch.lineage for branch in branches)]
    if not common:
        names = " and ".join(branch.name for branch in branches)
        raise UserError(f"{names} cannot be combined, since they do not extend a common base")

    def writes(branch: ModelFile, section: str) -> bool:
        return any(file.document.get(section) for file in branch.lineage if file not in common)

    ordered = sorted(branches, key=lambda branch: (not writes(branch, "head"), not writes(branch, "backbone")))
    return tuple(dict.fromkeys(file for branch in ordered for file in branch.lineage))


def last_words(mappings: dict[ModelFile, Mapping], ignored: tuple[str, ...] = ()) -> Mapping:
    """Each key's value from the file that has the last word. Two files that know nothing of each other must agree."""
    merged = Mapping()
    merged.locations = {}
    for key in dict.fromkeys(key for mapping in mappings.values() for key in mapping):
        setters = [file for file, mapping in mappings.items() if key in mapping]
        *rivals, last = (file for file in setters if not any(file in other.ancestors for other in setters))
        merged[key], merged.locations[key] = mappings[last][key], mappings[last].locations[key]
        for rival in rivals:
            if key not in ignored and mappings[rival][key] != merged[key]:
                here, there = plain_text(merged[key]), plain_text(mappings[rival][key])
                at = mappings[rival].locations[key]
                raise merged.locations[key].error(
                    f"this clashes with {at.file}:{at.line}: `{key}` is {here} here and {there} there",
                    hint="a file that extends both can settle it, by giving its own value",
                )
    return merged
