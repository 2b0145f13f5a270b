"""What a run's length makes worth its cost."""

import math

from detr_yaml.data.loader import Loader, images_per_epoch
from detr_yaml.graph import Graph
from detr_yaml.hardware.cuda import fast_path
from detr_yaml.hardware.device import Hardware, has_triton
from detr_yaml.options.commands import AugmentOptions, StepOptions, TrainOptions
from detr_yaml.training import trial
from detr_yaml.training.splits import TrainingData
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.log import log

_STEPS_TO_REPAY_A_TRIAL, _HOURS_TO_REPAY_A_TRIAL = 1_000, 0.05
_IMAGES_TO_REPAY_COMPILING, _HOURS_TO_REPAY_COMPILING = 1_000_000, 1.0
_IMAGES_TO_REPAY_VALIDATING, _FEWEST_VALIDATIONS = 2_000, 12


def _lasts(options: TrainOptions, data: TrainingData, images: float, hours: float) -> bool:
    """Whether the run is at least that long, by whichever of `epochs` and `time` it has."""
    per_epoch = images_per_epoch(data.train.samples, options.tile)
    return (options.epochs or math.inf) * per_epoch >= images and (options.time or math.inf) >= hours


def default_val_period(options: TrainOptions, data: TrainingData) -> int:
    """0 validates as often as the hours allow. Validating and saving have fixed costs, which weigh on a short epoch."""
    if options.time or not options.epochs:
        return 0
    if options.patience:
        return 1
    worth_it = math.ceil(_IMAGES_TO_REPAY_VALIDATING / images_per_epoch(data.train.samples, options.tile))
    return max(min(worth_it, options.epochs // _FEWEST_VALIDATIONS), 1)


def with_fast_path(graph: Graph, options: TrainOptions, data: TrainingData, hardware: Hardware, batch: int) -> Hardware:
    kernels, cuda_graph = options.kernels, options.cuda_graph
    if cuda_graph:
        if kernels is False or not has_triton():
            raise UserError(
                "cuda_graph=true needs the Triton kernels in training: matching on the host cannot be captured"
            )
        kernels = True
    is_long = _lasts(options, data, _STEPS_TO_REPAY_A_TRIAL * batch, _HOURS_TO_REPAY_A_TRIAL)
    if options.deterministic or not is_long:  # a trial's timings could choose differently for two such runs
        kernels, cuda_graph = bool(kernels), bool(cuda_graph)
    # With `keep_aspect`, nearly every batch has a shape of its own. And no trial shows that a teacher repeats itself.
    if graph.preprocessing.varies_in_shape or options.teacher:
        cuda_graph = bool(cuda_graph)
    chosen = fast_path.choose(trial.TRIAL, hardware, kernels, cuda_graph)
    if chosen.cuda_graph:
        example = Loader(
            data.train.samples, AugmentOptions(), graph.preprocessing, 2, size_step=graph.size_step, static=True
        ).make(0)
        with chosen.active():
            obstacle = trial.step_capture_obstacle(graph, options.part(StepOptions), chosen, example)
        if obstacle:
            log.warning(f"training without a CUDA graph: {obstacle}")
            return fast_path.choose(trial.TRIAL, hardware, kernels, cuda_graph=False)
    return chosen


def wants_compile(graph: Graph, options: TrainOptions, data: TrainingData, hardware: Hardware) -> bool:
    one_shape = not (options.multi_scale or graph.preprocessing.varies_in_shape)
    is_long = _lasts(options, data, _IMAGES_TO_REPAY_COMPILING, _HOURS_TO_REPAY_COMPILING)
    return hardware.is_cuda and has_triton() and one_shape and is_long and not options.deterministic
