"""`batch=-1`: the largest batch that fits in memory."""

import copy
from dataclasses import replace

import torch

from detr_yaml.data.loader import InputShape, Loader, memory_bytes, multi_scale_sizes
from detr_yaml.experiments.timing import SavedActivations
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import Hardware
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.training.job import Job
from detr_yaml.training.step import Step

_PROBE = 2  # images
_FEWEST_STEPS = 4  # in an epoch: a batch of most of the data would leave the model few steps to learn in


def largest_batch(graph: Graph, job: Job, hardware: Hardware, ranks: Ranks) -> int:
    """For one device, from the memory that a step on the most crowded images, at the largest size, takes for each."""
    options, samples = replace(job.options, multi_scale=False, accumulate=1), job.train.samples
    imgsz = max(multi_scale_sizes(graph.spec.imgsz, graph.size_step)) if job.options.multi_scale else graph.spec.imgsz
    crowded = samples.keep_images(samples.counts() == samples.counts().max())
    loader = Loader(crowded, options, InputShape(imgsz, graph.spec.keep_aspect, graph.size_step), _PROBE)
    step, batch = Step(copy.deepcopy(graph), options, hardware), loader.make(0).to(hardware.device)
    fixed = 3 * sum(tensor.nbytes for tensor in step.state())

    with SavedActivations() as saved:
        step.loss_terms(batch)
    # Backward needs room for gradients of the largest maps, and allocators fragment.
    each = (1.25 * saved.bytes + 4 * max(saved.storages.values())) / _PROBE
    del step, batch
    if hardware.device.type == "cuda":
        torch.cuda.empty_cache()
        room = 0.9 * torch.cuda.mem_get_info(hardware.device)[0] / (2 if hardware.cuda_graph else 1)
    else:
        room = 0.5 * memory_bytes() / ranks.local_count
    fits = int(min((room - fixed) / each, len(samples) / ranks.count / _FEWEST_STEPS))
    return fits // 8 * 8 if fits >= 16 else max(fits, 1)
