"""Our models as Ultralytics, transformers and rfdetr build them, and data for benchmarks. None is a dependency."""

import itertools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import yaml
from torch import nn

from detr_yaml import DETR
from detr_yaml.config import load_spec
from detr_yaml.nn import ConvNormLayer

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_VERBOSE": "false", "YOLO_AUTOINSTALL": "false"}


def our_name(size):
    return size if size.startswith(("dfine", "rfdetr")) else f"rtdetr-{size}"


def ultralytics_model(size, folder):
    """Our rows, in its parser. It has no ResNet-vd, so that goes in as a torchvision model made of its own `Conv`."""
    from torchvision.models._api import register_model
    from ultralytics import RTDETR
    from ultralytics.nn.modules import Conv

    def converted(module):
        if isinstance(module, ConvNormLayer):
            conv = module.conv
            return Conv(conv.in_channels, conv.out_channels, conv.kernel_size[0], conv.stride[0], act=module.act)
        for name, child in module.named_children():
            setattr(module, name, converted(child))
        return module

    ours = DETR(f"rtdetr-{size}", imgsz=128, pretrained=False).model
    register_model(f"{size}vd")(
        lambda weights=None: converted(
            nn.Sequential(*DETR(f"rtdetr-{size}", imgsz=128, pretrained=False).model.rows[:8])
        )
    )
    widths = [trace.outputs[0].size[0] for trace in ours.traces[5:8]]
    # Four rows of nothing keep the numbering, so that the head's rows carry over as they are.
    backbone = [[-1, 1, "TorchVision", [widths[2], f"{size}vd", None, True, 0, True]]]
    backbone += [[0, 1, "Index", [32, 1]]] * 4 + [[0, 1, "Index", [width, 6 + n]] for n, width in enumerate(widths)]
    head = []
    for row, trace in zip(load_spec("rtdetr-r18").rows[8:], ours.traces[8:]):
        args = list(row.args)
        if row.module == "RepC3":
            args[1] = trace.arguments["e"]
        elif row.module == "RTDETRDecoder":
            args[5] = trace.arguments["layers"]
        head.append([list(row.sources) if row.takes_list else row.sources[0], row.repeats, row.module, args])
    path = Path(folder, f"rtdetr-{size}vd.yaml")
    path.write_text(json.dumps({"nc": 80, "backbone": backbone, "head": head}))  # it refuses YAML's aliases
    return RTDETR(str(path))


def transformers_model(size):
    import transformers

    if size == "dfine-s":
        return transformers_dfine()
    small = size == "r18"
    widths = [width * (1 if small else 4) for width in (64, 128, 256, 512)]
    backbone = transformers.RTDetrResNetConfig(
        depths=[2, 2, 2, 2] if small else [3, 4, 6, 3],
        hidden_sizes=widths,
        layer_type="basic" if small else "bottleneck",
        out_indices=[2, 3, 4],
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=widths[1:],
        hidden_expansion=0.5 if small else 1.0,
        decoder_layers=3 if small else 6,
        freeze_backbone_batch_norms=False,
        num_labels=80,
    )
    return transformers.RTDetrForObjectDetection(config)


def transformers_dfine(num_labels=80):
    """D-FINE-S."""
    import transformers

    backbone = transformers.HGNetV2Config(
        stem_channels=[3, 16, 16],
        stage_in_channels=[16, 64, 256, 512],
        stage_mid_channels=[16, 32, 64, 128],
        stage_out_channels=[64, 256, 512, 1024],
        hidden_sizes=[64, 256, 512, 1024],
        stage_num_blocks=[1, 1, 2, 1],
        stage_numb_of_layers=[3, 3, 3, 3],
        use_learnable_affine_block=True,
        out_indices=[2, 3, 4],
    )
    config = transformers.DFineConfig(
        backbone_config=backbone,
        encoder_in_channels=[256, 512, 1024],
        hidden_expansion=0.5,
        depth_mult=0.34,
        decoder_layers=3,
        decoder_n_points=[3, 6, 3],
        freeze_backbone_batch_norms=False,
        num_labels=num_labels,
    )
    return transformers.DFineForObjectDetection(config)


def train_rfdetr(model, data, folder, on_step_end=None, **options):
    """`data` is a YOLO set's data.yaml."""
    import pytorch_lightning
    import rfdetr.training

    def with_callback(*arguments, build=rfdetr.training.build_trainer, **settings):
        trainer = build(*arguments, **settings)
        trainer.callbacks.append(pytorch_lightning.callbacks.LambdaCallback(on_train_batch_end=on_step_end))
        return trainer

    with mock.patch("rfdetr.training.build_trainer", with_callback):
        options |= {"dataset_dir": str(Path(data).parent), "output_dir": str(folder), "tensorboard": False}
        model.train(eval_interval=1000, **options)


def photo(random, width=640, height=480):
    """Noise at several scales, which takes about as many bytes and as long to decode as a photograph."""
    layers = (
        cv2.resize(random.normal(0, spread, (height // step, width // step, 3)), (width, height))
        for step, spread in ((80, 50), (16, 25), (2, 10))
    )
    return (128 + sum(layers)).clip(0, 255).astype(np.uint8)


def write_dataset(folder, images, boxes):
    """A YOLO set of 80 classes, with about `boxes` boxes in each image."""
    random, folder = np.random.default_rng(0), Path(folder)
    encoded = [cv2.imencode(".jpg", photo(random))[1].tobytes() for _ in range(32)]
    for split, count in (("train", images), ("val", 8)):
        for kind in ("images", "labels"):
            (folder / split / kind).mkdir(parents=True)
        for index in range(count):
            (folder / split / "images" / f"{index}.jpg").write_bytes(
                encoded[index % 24 if split == "train" else 24 + index]
            )
            sides = random.uniform(0.03, 0.3, (max(random.poisson(boxes), 1), 2))
            rows = np.hstack(
                [random.integers(80, size=(len(sides), 1)), random.uniform(sides / 2, 1 - sides / 2), sides]
            )
            np.savetxt(folder / split / "labels" / f"{index}.txt", rows, "%d %.5f %.5f %.5f %.5f")
    return _describe(folder)


def repeat_dataset(folder, images, source):
    """A YOLO set's training images, as many times over as it takes. Eight of them are kept for validation."""
    files = sorted(Path(source, "train/images").iterdir())
    for split, chosen in (("train", itertools.islice(itertools.cycle(files[8:]), images)), ("val", files[:8])):
        for kind in ("images", "labels"):
            (folder / split / kind).mkdir(parents=True)
        for index, file in enumerate(chosen):
            shutil.copy(file, folder / split / "images" / f"{index}{file.suffix}")
            shutil.copy(file.parents[1] / "labels" / f"{file.stem}.txt", folder / split / "labels" / f"{index}.txt")
    return _describe(folder)


def _describe(folder):
    names = [f"class{index}" for index in range(80)]
    (folder / "data.yaml").write_text(
        yaml.safe_dump({"path": str(folder), "train": "train/images", "val": "val/images", "names": names})
    )
    return folder / "data.yaml"
