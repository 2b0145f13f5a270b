"""Training options in YAML: a recipe file, or a model file's `train:`."""

from pathlib import Path
from typing import Any

from detr_yaml.config.lineage import ModelFile, find_config, last_words
from detr_yaml.options.commands import TrainOptions
from detr_yaml.utils.document import Mapping, plain, read_yaml
from detr_yaml.utils.errors import UserError

TOP_LEVEL_KEYS = ("imports", "scale", "swap")
_ALSO_AT_TOP_LEVEL = {"imgsz", "tile", "pixel_range", "ch", "pretrained"}


def read_recipe(path: Path) -> Mapping:
    """A file of training options, such as a run's args.yaml."""
    recipe = read_yaml(path)
    for key in ("model", "cfg"):
        recipe.pop(key, None)
    _check(recipe)
    return recipe


def train_options(files: tuple[ModelFile, ...]) -> dict[str, Any]:
    """What the files' `train:` blocks add up to."""
    blocks = {file: _block(file.document) for file in files if isinstance(file.document.get("train"), Mapping)}
    for file in files:  # a file's own `imgsz:` outranks the one under its base's `train:`
        for base in blocks.keys() & file.ancestors:
            for key in _ALSO_AT_TOP_LEVEL.intersection(file.document):
                blocks[base].pop(key, None)
    return plain(last_words(blocks))


def _block(document: Mapping) -> Mapping:
    written, folder = document["train"], Path(document.location.file).parent
    _check(written)
    block = Mapping()
    block.locations = {}
    if written.get("cfg"):
        try:
            block = read_recipe(find_config(str(written["cfg"]), folder))
        except UserError as error:
            raise written.locations["cfg"].error(str(error)) from None
    block.update({key: value for key, value in written.items() if key != "cfg"})
    block.locations |= written.locations
    for key in (*TOP_LEVEL_KEYS, "resume"):
        if block.pop(key, None):
            where = "on the command line" if key == "resume" else "at the top level of the model file"
            raise block.locations[key].error(f"`{key}` belongs {where}, not under `train:`")
    for key in ("data", "pretrained", "teacher", "unlabelled"):
        if isinstance(written.get(key), str) and (folder / written[key]).exists():
            block[key] = str((folder / written[key]).resolve())
    return block


def _check(options: Mapping) -> None:
    for key, value in options.items():
        try:
            TrainOptions.parse({key: plain(value)})
        except UserError as error:
            raise options.locations[key].error(str(error)) from None
