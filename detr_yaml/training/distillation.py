"""`teacher=`: pseudo-labels from a trained detector of any kind, and distillation of its feature maps."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detr_yaml.data.depth import check_channels
from detr_yaml.data.image_io import inspect_images
from detr_yaml.data.paths import images_under
from detr_yaml.data.pixels import as_channels
from detr_yaml.data.table import Samples, Split
from detr_yaml.evaluation.detecting import detect_split
from detr_yaml.evaluation.metrics import Detections, score
from detr_yaml.graph import Graph
from detr_yaml.hardware.device import Hardware
from detr_yaml.inference.deploy import Deployed
from detr_yaml.inference.merging import are_duplicates
from detr_yaml.inference.runner import TorchRunner
from detr_yaml.options.commands import ModelOptions, TrainOptions, ValOptions
from detr_yaml.utils.classes import match_classes
from detr_yaml.utils.errors import UserError, counted, first_line, listing
from detr_yaml.utils.files import digest
from detr_yaml.utils.log import log, verbosity
from detr_yaml.utils.sizes import sides, size_text
from detr_yaml.utils.tensors import tensors_in
from detr_yaml.weights.source import ModelSource
from detr_yaml.weights.stored import weights_of

_DUPLICATE = 0.5  # IoU with a more confident box of the teacher's
_LEAST_AP50 = 0.1  # on the labelled images. Below this, most of its boxes would be wrong


class _CannotLabel(Exception):
    """Its text says why, as a clause about the teacher."""


@dataclass(frozen=True)
class Teacher:
    source: ModelSource
    digest: str  # of its weights, and of the unlabelled images
    samples: Samples  # the training images and the unlabelled ones, with its boxes added

    def graph(self) -> Graph:
        with torch.random.fork_rng([]), verbosity(False):
            return self.source.build_for_inference()


def pseudo_label(
    options: TrainOptions, student: Graph, train: Split, names: list[str], withheld: np.ndarray, hardware: Hardware
) -> Teacher | None:
    """`names` are the data's, before any merging. `withheld` has the fingerprints of images that are only scored on."""
    if not options.teacher:
        if options.unlabelled:
            raise UserError("unlabelled= needs teacher=WEIGHTS to label those images")
        if options.teacher_gain != TrainOptions.teacher_gain:
            raise UserError("teacher_gain= needs teacher=WEIGHTS")
        return None
    if not (options.teacher_gain or options.unlabelled):
        raise UserError("with teacher_gain=0 and no unlabelled= images, the teacher would teach nothing")
    imports = ModelOptions(imports=tuple(map(str, student.spec.imports)))
    with torch.random.fork_rng([]):
        source = ModelSource.open(options.teacher, imports).with_default_weights()
        if not source.weights:
            raise UserError(f"the teacher {options.teacher} has no weights: give a trained checkpoint")
        graph = source.build_for_inference()
    if options.teacher_gain and graph.preprocessing.channels != student.preprocessing.channels:
        raise UserError(
            f"the teacher has ch={graph.preprocessing.ch} and its student ch={student.preprocessing.ch}, so they "
            "cannot see the same batch\nhint: with teacher_gain=0 it only labels the unlabelled= images"
        )

    pool = _with_unlabelled(train, options, withheld)
    check_channels(pool, graph.preprocessing.channels, None)
    mark = digest([weights_of(graph).digest(), pool.images_digest()])
    if not options.unlabelled:
        return Teacher(source, mark, pool.samples)
    try:
        runner = TorchRunner(graph, replace(hardware, cuda_graph=False))
        found = _detections(runner, student, pool.samples, names, options)
        return Teacher(source, mark, _with_its_boxes(pool.samples, len(train.samples), found, len(student.names)))
    except _CannotLabel as reason:  # whatever it left out of them would be learnt as background
        raise UserError(f"{options.teacher} {reason}, so it cannot label the unlabelled images") from None


def _detections(
    runner: TorchRunner, student: Graph, samples: Samples, names: list[str], options: TrainOptions
) -> Detections:
    """With the student's labels. Images are read as the teacher was trained to, or else as the student is."""
    card = runner.card
    names = student.names if card.names == student.names else names
    indices = match_classes(names, card.names, card.is_named)
    if missing := [name for name, index in zip(names, indices) if index is None]:
        raise _CannotLabel(f"has no class {', '.join(missing)}")
    scoring = ValOptions(
        workers=options.workers,
        tile=card.preprocessing.tile or student.preprocessing.tile,
        pixel_range=card.preprocessing.pixel_range or student.preprocessing.pixel_range,
    )
    found = detect_split(runner, samples, names, scoring).predicted
    return found._replace(labels=np.zeros_like(found.labels)) if options.single_cls else found


def _with_unlabelled(train: Split, options: TrainOptions, withheld: np.ndarray) -> Split:
    if not options.unlabelled:
        return train
    if not (paths := images_under(Path(options.unlabelled).expanduser().absolute())):
        raise UserError(f"unlabelled: no images in {options.unlabelled}")
    problems: dict[int, str] = {}
    facts = inspect_images(paths, problems)
    if problems and not options.skip_bad:
        raise UserError(
            f"{len(problems)} unlabelled images cannot be used:{listing(problems.values())}\n"
            "hint: go on without them with skip_bad=true"
        )
    is_scored, is_labelled = (np.isin(facts["fingerprint"], known) for known in (withheld, train.fingerprints))
    new = ~(is_scored | is_labelled)
    new[list(problems)] = False
    log.info(
        f"unlabelled: {counted(int(new.sum()), 'image')}, leaving out {is_labelled.sum()} that are among the training "
        f"images and {is_scored.sum()} that are in the val or test split"
    )
    own, added = train.samples, [path for path, kept in zip(paths, new) if kept]
    sizes = np.concatenate([own.sizes, facts["size"][new].astype(own.sizes.dtype)])
    samples = replace(own, paths=own.paths + added, ids=[*range(len(sizes))], sizes=sizes)
    return replace(train, samples=samples, truth=samples, facts=np.concatenate([train.facts, facts[new]]))


def _with_its_boxes(samples: Samples, labelled: int, found: Detections, class_count: int) -> Samples:
    """The images after the first `labelled` get its boxes, from the confidence at which it best fits those labels."""
    # A second box on one object, of any class, would teach the student to repeat itself.
    found = found.take(~are_duplicates(found.boxes, found.scores, found.images, _DUPLICATE))
    fit = score(samples, found.take(found.images < labelled), class_count)
    if fit.stats["map50"] < _LEAST_AP50:
        raise _CannotLabel(f"scores an AP50 of only {fit.stats['map50']:.3f} on the labelled images")
    has_area = (found.boxes[:, 2:] - found.boxes[:, :2]).min(1) > 0
    found = found.take((found.images >= labelled) & (found.scores >= fit.confidence) & has_area)
    log.info(f"from a confidence of {fit.confidence}, the teacher adds {counted(len(found.images), 'box', 'boxes')}")

    added = {
        "owners": found.images,
        "labels": found.labels,
        "boxes": found.boxes,
        "crowd": np.zeros(len(found.boxes), bool),
        "areas": (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1),
    }
    joined: dict[str, Any] = {name: np.concatenate([getattr(samples, name), own]) for name, own in added.items()}
    return replace(samples, **joined)


def _levels(graph: Graph) -> dict[int, tuple[int, int]]:
    """By stride: the index among the head's inputs, and the channels, of the first map of that stride."""
    shapes = reversed(list(enumerate(graph.traces[-1].inputs)))
    return {shape.stride: (index, shape.size[0]) for index, shape in shapes if shape.stride}


def _standardised(x: Tensor) -> Tensor:
    """Each channel, over the batch. The loss is then 1 less the correlation (Cao et al., 2022), whatever the scales."""
    return F.batch_norm(x.float(), None, None, training=True)


class FeatureDistillation:
    """`adapters` take the student's channels to the teacher's. They are trained, and are no part of either model."""

    def __init__(self, student: Graph, teacher: Graph, gain: float, hardware: Hardware) -> None:
        own, theirs = _levels(student), _levels(teacher)
        nearest = {stride: min(theirs, key=lambda other: abs(math.log(other / stride))) for stride in sorted(own)}
        self.pairs, self.gain = [(own[stride][0], theirs[other][0]) for stride, other in nearest.items()], gain
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.adapters = nn.ModuleList(
                nn.Conv2d(own[stride][1], theirs[other][1], 1, bias=False) for stride, other in nearest.items()
            )
        deployed = Deployed(teacher)
        deployed.place(hardware)
        self.teacher = deployed.graph
        try:
            with hardware.autocast():
                self._teacher_maps(
                    torch.zeros(
                        1,
                        student.preprocessing.channels,
                        *sides(student.preprocessing.imgsz),
                        device=hardware.device,
                    ),
                    None,
                )
        except RuntimeError as error:
            raise UserError(
                f"the teacher cannot run at imgsz={size_text(student.preprocessing.imgsz)}: {first_line(error)}"
            ) from error

    @torch.no_grad()
    def _teacher_maps(self, images: Tensor, padding_mask: Tensor | None) -> list[Tensor]:
        return tensors_in(
            self.teacher.head_inputs(as_channels(images, self.teacher.preprocessing.ch), None, padding_mask)
        )

    def __call__(self, maps: list[Tensor], images: Tensor, padding_mask: Tensor | None) -> Tensor:
        teacher_maps, losses = self._teacher_maps(images, padding_mask), []
        for adapter, (own, theirs) in zip(self.adapters, self.pairs):
            adapted, wanted = adapter(maps[own]), teacher_maps[theirs]
            if wanted.shape != adapted.shape:
                wanted = F.interpolate(wanted, adapted.shape[2:], mode="bilinear")
            losses.append(F.mse_loss(_standardised(adapted), _standardised(wanted)) / 2)
        return self.gain * torch.stack(losses).mean()
