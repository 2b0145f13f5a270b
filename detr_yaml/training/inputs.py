"""What a run's network sees of its images: their shape, tiles and depth. The model carries that from then on."""

from dataclasses import replace

from detr_yaml.data.check import usual_aspect
from detr_yaml.data.depth import check_channels, measure_range, range_text
from detr_yaml.data.table import Split
from detr_yaml.graph import build
from detr_yaml.options.commands import TrainOptions
from detr_yaml.training.recipe import cannot_resume
from detr_yaml.utils.log import log
from detr_yaml.utils.sizes import refuse_rect_with, size_text, with_aspect
from detr_yaml.weights.source import ModelSource


def with_inputs_for(
    source: ModelSource, options: TrainOptions, train: Split, val: Split, stated_channels: int | None
) -> ModelSource:
    spec = source.spec
    own = spec.preprocessing
    tile = spec.preprocessing.tile if options.tile is None else options.tile or None
    if options.resume:
        for name, value in (("tile", tile), ("pixel_range", options.pixel_range or spec.preprocessing.pixel_range)):
            if value != getattr(own, name):
                raise cannot_resume([f"{name}={value} differs from the run's {name}={getattr(own, name)}"])
        return source

    channels = own.channels
    for split in (train, val):
        check_channels(split, channels, stated_channels)
    # A range that came with weights belongs to their data. One in a model file was written for this.
    written = spec.preprocessing.pixel_range if "pixel_range" in spec.locations and not source.checkpoint else None
    pixel_range = options.pixel_range or written or measure_range(train, channels)
    if pixel_range and train.facts["is_deep"].any():
        log.info(range_text(pixel_range))
    elif options.pixel_range:
        log.warning("pixel_range= changes no training image, since all of them have 8 bits")
    else:
        pixel_range = pixel_range or spec.preprocessing.pixel_range

    imgsz = spec.preprocessing.imgsz
    if options.rect:
        refuse_rect_with(tile)
        imgsz = with_aspect(imgsz, aspect := usual_aspect(train.samples), build(spec).size_step)
        log.info(f"rect=true: the usual image is {aspect:.2f} times as wide as high, so imgsz={size_text(imgsz)}")
    if tile and not isinstance(imgsz, int):
        log.warning(f"tiles are square, so imgsz={size_text(imgsz)} stretches them: a square imgsz would suit them")
    return replace(source, spec=spec.with_preprocessing(imgsz=imgsz, tile=tile, pixel_range=pixel_range))
