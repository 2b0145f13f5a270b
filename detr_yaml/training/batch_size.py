"""How many images a batch has: as given, as many as fit in memory, or by default a part of 16 that fits."""

import copy
import math
from dataclasses import replace

import torch

from detr_yaml.data.loader import Loader, images_per_epoch, multi_scale_sizes
from detr_yaml.data.table import Samples
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import Hardware
from detr_yaml.hardware.memory import SavedActivations, memory_bytes
from detr_yaml.hardware.ranks import Ranks, launched_externally
from detr_yaml.options.commands import AugmentOptions, StepOptions, TrainOptions
from detr_yaml.training.step import Step
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import log
from detr_yaml.utils.sizes import sides

_RECIPE_BATCH, _CPU_BATCH = 16, 4
_PROBE = 2  # images
_COPIES_OF_THE_WEIGHTS = 7  # with gradients, the optimiser's state, the EMA and the validated model
_FEWEST_STEPS = 4  # in an epoch: a batch of most of the data would leave the model few steps to learn in


def settle_batch(
    graph: Graph, options: TrainOptions, samples: Samples, hardware: Hardware, ranks: Ranks, fitting: int | None = None
) -> tuple[int, int]:
    """`batch` and `accumulate`. `fitting` is how many images fit on a device, if that is known already."""
    if options.batch is None:
        wanted = math.ceil((_CPU_BATCH if hardware.is_cpu else _RECIPE_BATCH) / ranks.count)
        if hardware.is_cpu:
            return wanted * ranks.count, options.accumulate
        fitting = fitting or _images_that_fit(graph, options, samples, hardware, ranks)
        parts = next(parts for parts in range(1, wanted + 1) if wanted % parts == 0 and wanted // parts <= fitting)
        batch, accumulate = wanted // parts * ranks.count, parts * options.accumulate
        if parts > 1:
            log.info(f"a batch of {wanted * ranks.count} does not fit: using batch={batch} accumulate={accumulate}")
        return batch, accumulate
    if options.batch == 0:
        raise UserError("batch must be at least 1, or -1 for the most that fit")
    if options.batch == -1:
        most = images_per_epoch(samples, graph.preprocessing.tile) // ranks.count // _FEWEST_STEPS
        fitting = max(min(_images_that_fit(graph, options, samples, hardware, ranks), most), 1)
        batch = (fitting // 8 * 8 if fitting >= 16 else fitting) * ranks.count
        log.info(f"batch=-1: using batch={batch}")
        return batch, options.accumulate
    if options.batch % ranks.count:
        raise UserError(
            f"batch={options.batch} is shared among {ranks.count} devices, so it must be a multiple of {ranks.count}"
        )
    return options.batch, options.accumulate


def _images_that_fit(graph: Graph, options: TrainOptions, samples: Samples, hardware: Hardware, ranks: Ranks) -> int:
    """On one device, from the memory that a step on the most crowded images, at the largest size, takes for each."""
    preprocessing = graph.preprocessing
    if options.multi_scale:
        largest = max(multi_scale_sizes(preprocessing.imgsz, graph.size_step), key=sides)
        preprocessing = replace(preprocessing, imgsz=largest)
    crowded = samples.keep_images(samples.counts() == samples.counts().max())
    loader = Loader(crowded, AugmentOptions(), preprocessing, _PROBE, size_step=graph.size_step)
    step, batch = Step(copy.deepcopy(graph), options.part(StepOptions), hardware), loader.make(0).to(hardware.device)
    fixed = _COPIES_OF_THE_WEIGHTS * step.flat.weights.nbytes

    with SavedActivations() as saved:
        step.loss_terms(batch)
    # Backward needs room for gradients of the largest maps, and allocators fragment.
    each = (1.25 * saved.bytes + 4 * max(saved.storages.values())) / _PROBE
    del step, batch
    fits = int((_room(options, hardware, ranks) - fixed) / each)
    if launched_externally():  # each rank has looked at its own device
        fits = min(ranks.all_gather(fits))
    return max(fits, 1)


def _room(options: TrainOptions, hardware: Hardware, ranks: Ranks) -> float:
    """In bytes."""
    if not hardware.is_cuda:
        return 0.5 * memory_bytes() / ranks.local_count
    torch.cuda.empty_cache()
    room = 0.9 * torch.cuda.mem_get_info(hardware.device)[0]
    # A captured step keeps its memory while validation takes its own.
    return room if options.cuda_graph is False else room / 1.5
