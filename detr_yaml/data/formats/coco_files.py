"""Finding COCO files, and which split each is for."""

from pathlib import Path

from detr_yaml.data.formats.coco import check_keys, has_keys, read_json
from detr_yaml.data.paths import UNSPLIT, split_named, split_of, without_split
from detr_yaml.utils.errors import UserError, listing


def under(root: Path) -> list[Path]:
    tops = [root, *(path for path in sorted(root.iterdir()) if path.is_dir() and split_named(path.name))]
    folders = [folder for top in tops for folder in (top, *top.glob("[aA]nnotations"))]
    files = [file for folder in folders for file in sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]"))]
    files = [file for file in files if file.name.startswith("instances_")] or files
    return [file for file in files if has_keys(file, "categories", "annotations")]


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
    own, near = (
        split_of_file(path, root),
        [file for file in under(root) if file.parent == path.parent or file.name == path.name],
    )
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
