"""Training options in YAML: a recipe file, or a model file's `train:`."""

from pathlib import Path

from detr_yaml.config.lineage import ModelFile, find_config, last_words
from detr_yaml.options.commands import TrainOptions
from detr_yaml.options.merging import Layer, as_layer
from detr_yaml.utils.document import Mapping, plain, read_yaml
from detr_yaml.utils.errors import UserError

TOP_LEVEL_KEYS = ("imports", "scale", "swap")
_ALSO_AT_TOP_LEVEL = ("imgsz", "tile", "pixel_range", "ch", "pretrained")


def read_recipe(path: Path) -> Mapping:
    """A file of training options, less those that it repeats under `defaults`, as a run's args.yaml does."""
    recipe = read_yaml(path)
    defaults = recipe.pop("defaults", {})
    if not isinstance(defaults, dict):
        raise recipe.locations["defaults"].error("`defaults` maps options to the values that are not to apply")
    for key, value in list(recipe.items()):
        if key in ("model", "cfg") or (key in defaults and defaults[key] == value):
            del recipe[key]
    _check(recipe)
    return recipe


def train_options(files: tuple[ModelFile, ...]) -> Layer:
    """What the files' `train:` blocks add up to."""
    blocks = {file: _block(file.document) for file in files}
    for file in files:
        for base in file.ancestors:
            # A base's optimiser takes the rates among its arguments with it when it is replaced.
            for key in {*_ALSO_AT_TOP_LEVEL}.intersection(file.document) | blocks[file].keys() & {"optimizer"}:
                blocks[base].pop(key, None)
    blocks = {file: _spelt_out(block) for file, block in blocks.items()}
    merged = last_words(blocks)
    # A file that sets one of these at its top level must agree with an unrelated one that sets it under `train:`.
    for key in merged.keys() & _ALSO_AT_TOP_LEVEL:
        last_words({file: _only(key, blocks[file], file.document) for file in files})
    return plain(merged)


def _block(document: Mapping) -> Mapping:
    written, folder = document.get("train"), Path(document.location.file).parent
    block = Mapping()
    block.locations = {}
    if not isinstance(written, Mapping):
        return block
    _check(written)
    if written.get("cfg"):
        try:
            block = read_recipe(find_config(str(written["cfg"]), folder))
        except UserError as error:
            raise written.locations["cfg"].error(str(error)) from None
    if "optimizer" in block and "optimizer" not in written:  # so that a rate beside `cfg:` overrides one inside it
        block = _spelt_out(block)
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


def _spelt_out(block: Mapping) -> Mapping:
    try:
        layer = Mapping(as_layer(plain(block)))
    except UserError as error:
        raise block.locations["optimizer"].error(str(error)) from None
    layer.locations = {key: block.locations.get(key) or block.locations["optimizer"] for key in layer}
    return layer


def _only(key: str, *mappings: Mapping) -> Mapping:
    """That key alone, from the first mapping that has it."""
    result = Mapping()
    for mapping in mappings:
        if key in mapping:
            result[key], result.locations = plain(mapping[key]), mapping.locations
            break
    return result


def _check(options: Mapping) -> None:
    for key, value in options.items():
        try:
            TrainOptions.parse({key: plain(value)})
        except UserError as error:
            raise options.locations[key].error(str(error)) from None
