"""Each command's options: the one source of their defaults, their checks, --help and docs/options.md."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from detr_yaml.options.parsing import Choice, Options, option
from detr_yaml.utils import limits
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.output_folder import OutputFolder
from detr_yaml.utils.sizes import TILE_OVERLAP, Size

_SMALLEST_TILE = 32
DEFAULT_CONF = 0.25
KEEP_DUPLICATES = 1.0  # as `iou`
PixelRange = Literal["each_image", "top_byte"] | tuple[float, ...]


@dataclass(frozen=True)
class ImportOptions(Options):
    imports: tuple[str, ...] = option(
        (), "Python files with your own modules, losses, optimisers and transforms", path=True
    )


@dataclass(frozen=True)
class ModelOptions(ImportOptions):
    pretrained: bool | str = option(
        True, "weights: a file, a folder or a hub name; true for the model's own, false for none", path=True
    )
    backbone_only: bool = option(False, "load only the backbone's rows from the weights")
    imgsz: Size | None = option(
        None, "a square's side, or HEIGHT,WIDTH (default: the model's, else 640)", 1, limits.IMAGE_SIZE
    )
    ch: int | None = option(
        None, "the images' channels (default: the model's, else 3)", 1, limits.CHANNELS, incidental=True
    )
    scale: str | None = option(None, "which of the model file's `scales` to build", incidental=True)
    swap: tuple[str, ...] = option((), "modules to exchange, such as RepC3:C2f", incidental=True)


@dataclass(frozen=True)
class HardwareOptions(Options):
    device: str | None = option(
        None, "cpu, mps, a GPU's number, or several such as 0,1 (default: CUDA, else MPS, else CPU)", incidental=True
    )
    amp: bool = option(True, "mixed precision where the hardware gains from it; false is fp32")
    kernels: bool | None = option(
        None,
        "on CUDA, match and sample with Triton kernels (default: in long runs, if a trial favours them)",
        incidental=True,
    )
    cuda_graph: bool | None = option(
        None,
        "on CUDA, replay the work as a captured graph (default: in long runs, if a trial favours it)",
        incidental=True,
    )


@dataclass(frozen=True)
class DataOptions(Options):
    data: str | None = option(
        None, "a data set's folder, data.yaml or file of labels; or several, with commas", path=True
    )
    skip_bad: bool = option(False, "go on without images that are missing or cannot be read", incidental=True)


@dataclass(frozen=True)
class ClassOptions(Options):
    classes: tuple[str, ...] = option((), "use only these of the data's classes, by name or number")
    single_cls: bool | None = option(False, "count all classes as one")


@dataclass(frozen=True)
class PixelOptions(Options):
    pixel_range: PixelRange | None = option(
        None,
        "the values that are black and white in 16-bit and floating-point images: LOW,HIGH, each_image or top_byte "
        "(default: as measured on the training split)",
        incidental=True,
    )


@dataclass(frozen=True)
class RectOptions(Options):
    rect: bool = option(False, "take the images' usual shape, at the area of imgsz", incidental=True)


@dataclass(frozen=True)
class TileOptions(Options):
    tile: int | None = option(
        None,
        "work on tiles of this many source pixels; 0 takes whole images (default: as the model was trained)",
        0,
        limits.TILE,
        incidental=True,
    )

    def __post_init__(self) -> None:
        if self.tile and self.tile < _SMALLEST_TILE:
            raise UserError(f"tile must be at least {_SMALLEST_TILE}, or 0 for whole images, not {self.tile}")


@dataclass(frozen=True)
class TrainingDataOptions(DataOptions, ClassOptions):
    fraction: float = option(1.0, "the fraction of the training images to use", 1e-9, 1)


@dataclass(frozen=True)
class VerboseOptions(Options):
    verbose: bool = option(True, "false prints only results, warnings and errors", incidental=True)


@dataclass(frozen=True)
class OutputOptions(VerboseOptions):
    project: str = option("runs", "the folder that holds runs", path=True)
    name: str | None = option(
        None, "this run's folder (default: the command's name); a number is added if it exists", path=True
    )
    exist_ok: bool = option(
        False, "write into that folder even if it exists, in place of this command's earlier results", incidental=True
    )

    def output_folder(self, command: str, inputs: Iterable[str | Path] = ()) -> OutputFolder:
        return OutputFolder.create(self.project, self.name or command, command, self.exist_ok, inputs)


@dataclass(frozen=True)
class JsonOptions(Options):
    json: bool = option(False, "print one JSON document", incidental=True)


@dataclass(frozen=True)
class CutOptions(ModelOptions):
    layers: int | None = option(None, "stop the decoder after this many layers", 1)
    queries: int | None = option(None, "keep only this many queries", 1)


@dataclass(frozen=True)
class InfoOptions(JsonOptions, VerboseOptions, ModelOptions, HardwareOptions):
    profile: bool = option(False, "measure each row's time and activation memory")
    parts: bool = option(False, "show each row's parts, by the names that edits take")
    draw: str | None = option(None, "draw the graph to this SVG file")
    yaml: bool = option(False, "print the flat model file, with `extends`, edits and variables resolved")


@dataclass(frozen=True)
class CheckOptions(JsonOptions, OutputOptions, PixelOptions, ImportOptions, HardwareOptions):
    data: str | None = option(None, "a data set's folder, data.yaml or file of labels; or several, with commas")
    model: str | None = option(None, "a trained detector, with which to rank likely mistakes in the labels")
    queries: int = option(300, "the query count to compare crowded images with", 1)


@dataclass(frozen=True)
class LoadingOptions(Options):
    workers: int | None = option(
        None, "threads that read images, for each device (default: the spare cores)", 0, 256, incidental=True
    )


@dataclass(frozen=True)
class DetectionOptions(PixelOptions, TileOptions, LoadingOptions):
    overlap: float = option(TILE_OVERLAP, "the fraction by which tiles overlap", 0, 0.9)


@dataclass(frozen=True)
class OptimizerOptions(Options):
    optimizer: Choice = option(
        Choice("muon"), "muon (with AdamW on all but hidden matrices), adamw, a class of torch.optim, or your own"
    )
    lr0: float | None = option(
        None, "the peak learning rate, for every row (default: by where each row's values came from)", 0, 10
    )
    backbone_lr: float | None = option(
        None, "the backbone's rate, as a fraction of lr0 (default: by where its values came from)", 0, 100
    )
    weight_decay: float = option(0.05, "on matrices; never on norms and biases", 0, 10)
    muon_block: int = option(64, "Muon orthogonalises a matrix this many rows at a time; 0 takes it whole", 0)


@dataclass(frozen=True)
class LossOptions(Options):
    box_loss: Choice = option(
        Choice("giou"),
        "iou, giou, diou, ciou, eiou, siou, wiou, nwd, mpdiou, shape_iou, piou or piou2; "
        "one of these after inner_ or focaler_; or your own",
    )
    class_loss: Choice | None = option(None, "mal, varifocal, focal or your own (default: mal)")
    box_gain: float = option(2.0, "the weight of box_loss", 0, 1e4)
    l1_gain: float = option(5.0, "the weight of the boxes' L1 loss", 0, 1e4)
    cls_gain: float = option(1.0, "the weight of the class loss", 0, 1e4)
    giou_cost: float = option(2.0, "the weight of GIoU in matching", 0, 1e4)
    l1_cost: float = option(5.0, "the weight of the L1 distance in matching", 0, 1e4)
    cls_cost: float | None = option(None, "the weight of the class in matching (default: 2, or 1 for DETR)", 0, 1e4)
    iou_aware_matching: bool = option(False, "in matching, a class's probability counts as far as the boxes overlap")
    pack_denoising: bool = option(False, "each image fills all denoising slots with its own boxes, so that fewer serve")
    detach_queries: bool = option(True, "keep the decoder's gradient from the cells that its queries start as")


@dataclass(frozen=True)
class StepOptions(OptimizerOptions, LossOptions):
    accumulate: int = option(1, "batches in each optimiser step", 1, 4096)
    freeze: int | tuple[str, ...] = option(
        0, "rows to leave untrained: the first N, a list such as [0,1,p3], or backbone", 0
    )
    freeze_norm: bool | None = option(
        None, "leave the backbone's batch norms untrained (default: in rows that come from a trained detector)"
    )
    teacher_gain: float = option(
        20.0, "the weight of distilling the teacher's feature maps; with 0 it only labels `unlabelled`", 0, 1e4
    )
    clip: float = option(0.1, "the largest gradient norm", 1e-9)


@dataclass(frozen=True)
class ScheduleOptions(Options):
    lrf: float = option(0.0, "the final rate, as a fraction of the peak", 0, 1)
    warmup: float = option(0.05, "the fraction of the run over which the rate rises; at most 2,000 steps", 0, 1)
    decay: float = option(0.5, "the closing fraction of the run over which the rate falls", 0, 1)
    cos_lr: bool = option(False, "fall along a cosine, not a line; over the whole run unless `decay` is given")
    ema: float = option(
        0.9999, "the highest decay of the averaged weights, which are the ones validated and saved", 0, 1
    )
    ema_ramp: int | None = option(
        None, "ramp that decay by 1 - exp(-step / N) (default: average the last tenth of the steps so far)", 1
    )


@dataclass(frozen=True)
class AugmentOptions(Options):
    fliplr: float = option(0.5, "the chance of a left-right flip", 0, 1)
    flipud: float = option(0.0, "the chance of an up-down flip", 0, 1)
    zoom: float = option(0.25, "zoom in or out by up to this fraction", 0, 0.9)
    translate: float = option(0.1, "shift by up to this fraction of the image", 0, 0.9)
    photometric: float = option(0.5, "the chance of each change: brightness, contrast, saturation, hue", 0, 1)
    channel_shuffle: float = option(0.0, "the chance of permuting the colour channels", 0, 1)
    zoom_out: float = option(0.0, "the chance of placing the image on a canvas up to 4 times as wide", 0, 1)
    iou_crop: float = option(0.0, "the chance of an SSD-style crop", 0, 1)
    degrees: float = option(0.0, "rotate by up to this many degrees either way", 0, 180)
    mosaic: float = option(0.0, "the chance of piecing a picture together from four images", 0, 1)
    mixup: float = option(0.0, "the chance of blending two pictures", 0, 1)
    close_mosaic: int = option(0, "turn mosaic and mixup off for this many last epochs", 0)
    transform: Choice | None = option(None, "your own augmentation, which comes after all others")
    multi_scale: bool = option(False, "resize each batch to between 0.75 and 1.25 of imgsz")


@dataclass(frozen=True)
class RunOptions(Options):
    seed: int = option(0, "seeds the start values, the data order and the augmentation", 0, 2**32)
    deterministic: bool = option(False, "the same weights for the same seed on a GPU too, at some cost in speed")
    patience: int = option(0, "stop after this many epochs with no better AP; 0 never stops", 0)
    save_period: int = option(0, "also keep a checkpoint every N epochs", -1, incidental=True)
    plots: bool = option(True, "draw curves, a training batch and predictions", incidental=True)
    tensorboard: bool = option(False, "also log to TensorBoard, in the run's folder", incidental=True)
    wandb: bool = option(False, "also log to Weights & Biases", incidental=True)
    mlflow: bool = option(False, "also log to MLflow", incidental=True)


@dataclass(frozen=True)
class TrainOptions(
    TrainingDataOptions,
    RunOptions,
    OutputOptions,
    ModelOptions,
    RectOptions,
    TileOptions,
    PixelOptions,
    StepOptions,
    ScheduleOptions,
    AugmentOptions,
    LoadingOptions,
    HardwareOptions,
):
    cfg: str | None = option(
        None, "a recipe: a YAML file of these options, or a bundled one such as recipes/rtdetr.yaml", path=True
    )
    epochs: int | None = option(None, "passes over the data (default: 72, or as many as `time` allows)", 1)
    time: float | None = option(None, "hours for the whole run; the schedule is fitted to them", 1e-6)
    batch: int | None = option(
        None,
        "images in a batch, over all devices; -1 for the most that fit "
        "(default: 16, accumulated from smaller batches if it does not fit; 4 on a CPU)",
        -1,
        65536,
    )
    queries: int | None = option(
        None, "the head's query count, for crowded images (default: the model file's)", 1, limits.ARGUMENT
    )
    warm_start: bool = option(True, "first fit an edited model's new rows to the model that its weights came from")
    teacher: str | None = option(
        None, "a trained detector to learn from: a checkpoint, or a model file with weights", path=True
    )
    unlabelled: str | None = option(None, "a folder of further images, for the teacher to label", path=True)
    resume: bool = option(False, "continue the run whose last.pt is given as MODEL", incidental=True)
    val_period: int | None = option(
        None,
        "validate every N epochs (default: about every 2,000 images, and at least 12 times; "
        "with `time`, as often as costs a twentieth of it)",
        1,
    )
    cache: bool | Literal["ram"] | None = option(
        None, "keep decoded images in memory (default: if they fit in a quarter of it)", incidental=True
    )
    compile: bool | None = option(
        None, "use torch.compile (default: on CUDA, for a run of a million images or an hour)", incidental=True
    )


@dataclass(frozen=True)
class InferenceOptions(OutputOptions, CutOptions, PixelOptions, HardwareOptions):
    """What decides how a trained model is run."""


@dataclass(frozen=True)
class ValOptions(DataOptions, ClassOptions, JsonOptions, InferenceOptions, RectOptions, DetectionOptions):
    split: str | None = option(None, "train, val or test (default: val)")
    classes: tuple[str, ...] = option((), "score only these classes, by name or number (default: as it was trained)")
    single_cls: bool | None = option(None, "count all classes as one (default: as the model was trained)")
    batch: int | None = option(None, "images in a batch (default: 32; 4 to 32 on a CPU, by imgsz)", 1, 65536)
    plots: bool = option(True, "draw curves, confusion matrices, predictions and the worst images")
    conf: float | None = option(None, "give precision and recall at this confidence (default: where F1 peaks)", 0, 1)
    iou: float | None = option(None, "give them with duplicates above this IoU dropped; AP stays as it is", 0, 1)
    recall: float | None = option(None, "give them at the highest confidence that reaches this recall", 0, 1)
    save_json: bool = option(True, "write predictions.json in the data set's own ids")
    category_ids: Literal["data", "from0", "from1"] | None = option(
        None, "what a predictions file's category_id is: the data set's own id, or a class's index from 0 or from 1"
    )
    names: tuple[str, ...] = option((), "the classes of the model that wrote a predictions file, in its order")
    parameters: float | None = option(None, "that model's parameter count, for tables", 0)
    gflops: float | None = option(None, "its GFLOPs, for tables", 0)
    fps: float | None = option(None, "its images a second, for tables", 1e-6)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.conf is not None and self.recall is not None:
            raise UserError("conf= and recall= each choose the confidence: give only one")


@dataclass(frozen=True)
class PredictOptions(InferenceOptions, DetectionOptions):
    source: Any = option(None, "an image, a video, a folder, a glob, a camera's number, or an rtsp or http URL")
    conf: float | None = option(None, "the lowest confidence to keep (default: as training chose, else 0.25)", 0, 1)
    iou: float | None = option(
        None,
        "drop a box that overlaps a surer one of its class by more; 1 drops none "
        "(default: as training chose, or 1 if conf= is given)",
        0,
        1,
    )
    classes: tuple[str, ...] = option((), "keep only these classes, by name or number")
    max_det: int | None = option(None, "the most boxes to keep in an image (default: all)", 1)
    batch: int | None = option(None, "images in a batch (default: 16; 1 to 16 on a CPU, by imgsz)", 1, 65536)
    vid_stride: int = option(1, "take every Nth frame of a video", 1)
    save: bool | None = option(None, "save drawn images and videos (default: true for the command, false in Python)")
    save_txt: bool = option(False, "save YOLO labels")
    save_conf: bool = option(False, "end each YOLO label with its confidence")
    save_json: bool = option(False, "save predictions.json, a COCO file")
    save_crop: bool = option(False, "save each box's pixels, by class")
    prelabel: Literal["voc", "yolo", "coco"] | None = option(
        None, "write a data set to correct, in that format, with a list of the images that the model is least sure of"
    )


@dataclass(frozen=True)
class ExportOptions(DataOptions, OutputOptions, CutOptions, PixelOptions):
    format: Literal["onnx", "openvino", "torch"] = option("onnx", "onnx, openvino, or torch for a torch.export program")
    opset: int = option(18, "the ONNX opset", 16, 30)
    half: bool = option(False, "fp16, with boxes, scores and norms in fp32")
    int8: bool = option(False, "INT8, calibrated and scored on data=")
    max_loss: float = option(0.01, "refuse an INT8 or fp16 export that loses more AP than this on data=", 0, 1)
    batch: int | None = option(None, "a fixed batch size (default: any)", 1, 4096)


@dataclass(frozen=True)
class BenchmarkOptions(DataOptions, JsonOptions, InferenceOptions):
    runtimes: tuple[str, ...] = option((), "any of pytorch, torch, onnx and openvino (default: all that are installed)")
    batch: int | None = option(None, "images in a batch, for throughput (default: 32, or 4 on a CPU)", 1, 65536)


@dataclass(frozen=True)
class PruneOptions(DataOptions, OutputOptions, ModelOptions, HardwareOptions):
    flops: float = option(0.5, "the fraction of the model's FLOPs to keep", 0.01, 0.99)


@dataclass(frozen=True)
class TableOptions(Options):
    columns: tuple[str, ...] = option(
        (), "the main table's columns, such as AP,AP50,params,GFLOPs,FPS (default: all)", incidental=True
    )


@dataclass(frozen=True)
class AblateOptions(JsonOptions, TableOptions, TrainOptions):
    seeds: int = option(3, "runs of each model, with seeds counting up from `seed`", 1, 1000, incidental=True)
    backbone_only: bool = option(
        False, "load only the backbone's rows (default: only if a warm start cannot fit some variant)"
    )
    combine: bool = option(False, "also train every combination of the variants", incidental=True)
    split: str | None = option(None, "score each run's best epoch on this split (default: val)", incidental=True)


@dataclass(frozen=True)
class CompareOptions(JsonOptions, TableOptions, OutputOptions, ImportOptions, HardwareOptions):
    """The hardware is that on which latency is measured, and the imports are the drop-ins that this may run."""

    split: str | None = option(None, "score each run's best epoch on this split (default: val)")
    data: str | None = option(None, "the data set to score on (default: each run's own)")


@dataclass(frozen=True)
class DoctorOptions(JsonOptions):
    device: str | None = option(None, "cpu, mps or a GPU's number (default: CUDA, else MPS, else CPU)")


@dataclass(frozen=True)
class ExplainOptions(OutputOptions, ModelOptions, PixelOptions):
    source: Any = option(None, "an image, or a folder or glob of them")
    method: Literal[
        "gradient", "gradcam", "gradcam++", "xgradcam", "hirescam", "layercam", "eigencam", "eigengradcam", "erf"
    ] = option("gradient", "the kind of heat map; `erf` draws effective receptive fields")
    rows: tuple[str, ...] = option(
        (), "the rows to draw, by number or name (default: the head's inputs; for `erf`, the backbone's last)"
    )
    classes: tuple[str, ...] = option((), "explain only these classes, by name or number")
    conf: float = option(0.5, "explain the detections of at least this confidence", 0, 1)
