"""`batch=-1`: the largest batch that fits in memory."""

import copy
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
from detr_yaml.utils.sizes import sides

_PROBE = 2  # images
_COPIES_OF_THE_WEIGHTS = 7  # with gradients, the optimiser's state, the EMA and the validated model
_FEWEST_STEPS = 4  # in an epoch: a batch of most of the data would leave the model few steps to learn in


def largest_batch(graph: Graph, options: TrainOptions, samples: Samples, hardware: Hardware, ranks: Ranks) -> int:
    """For one device, from the memory that a step on the most crowded images, at the largest size, takes for each."""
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
    if hardware.device.type == "cuda":
        torch.cuda.empty_cache()
        room = 0.9 * torch.cuda.mem_get_info(hardware.device)[0]
        if options.cuda_graph is not False:  # a captured step keeps its memory while validation takes its own
            room /= 1.5
    else:
        room = 0.5 * memory_bytes() / ranks.local_count
    fits = int(min((room - fixed) / each, images_per_epoch(samples, preprocessing.tile) / ranks.count / _FEWEST_STEPS))
    if launched_externally():  # each rank has looked at its own device
        fits = min(ranks.all_gather(fits))
    return fits // 8 * 8 if fits >= 16 else max(fits, 1)
