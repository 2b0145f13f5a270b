"""Detect objects with an ONNX file that `detr-yaml export` wrote. It needs only numpy, OpenCV and ONNX Runtime.

python predict.py IMAGE... [--conf 0.5] [--model FILE.onnx]     prints a line of JSON for each image

from predict import Predictor
predictor = Predictor("best.onnx")
boxes = predictor("image.jpg")    # (N, 6): x1, y1, x2, y2 in pixels, confidence and index into predictor.names
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.image_io import Decoded, decode, swap_red_and_blue
from detr_yaml.data.pixels import convert_image, resized
from detr_yaml.inference.merging import at_operating_point, settled_point
from detr_yaml.inference.tiling import Tiling, in_pixels
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.files import METADATA_KEY


class Predictor:
    def __init__(self, model: str | Path, conf: float | None = None, iou: float | None = None) -> None:
        """With no `conf`, it works at the operating point that training chose."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        wanted = ("CUDAExecutionProvider", "CPUExecutionProvider")
        providers = [name for name in wanted if name in onnxruntime.get_available_providers()]
        self.session = onnxruntime.InferenceSession(str(model), providers=providers)
        metadata = json.loads(self.session.get_modelmeta().custom_metadata_map[METADATA_KEY])
        self.names, self.batch = metadata["names"], metadata["batch"] or 1
        self.conf, self.iou = settled_point((metadata["conf"], metadata["iou"]), conf, iou)
        self.preprocessing = Preprocessing(ch=metadata["channels"]).updated(metadata)
        self.tiling = Tiling(self.preprocessing.tile, trained_on_tiles=bool(self.preprocessing.tile))

    def __call__(self, source: str | Path | bytes | np.ndarray) -> np.ndarray:
        """A path, a file's bytes, or an array as OpenCV holds it -> (N, 6), the most confident first."""
        name = str(source) if isinstance(source, str | Path) else "the given image"
        if isinstance(source, np.ndarray):
            decoded = Decoded(swap_red_and_blue(np.atleast_3d(source)))
        else:
            decoded = decode(name, source if isinstance(source, bytes) else None)
        image = convert_image(decoded, self.preprocessing, name)
        regions = self.tiling.regions(image.shape[1], image.shape[0])
        crops = (image[top:bottom, left:right] for left, top, right, bottom in regions)
        found = [in_pixels(self._run(crop), region) for crop, region in zip(crops, regions)]
        return at_operating_point(self.tiling.merge(found, regions), self.conf, self.iou)

    def _run(self, crop: np.ndarray) -> np.ndarray:
        """(H, W, C) uint8 -> (Q, 6), with corners in fractions of the crop."""
        pixels = resized(crop, self.preprocessing).transpose(2, 0, 1)[None].repeat(self.batch, 0)
        outputs = self.session.run(["boxes", "scores", "labels"], {"images": pixels / np.float32(255)})
        return np.column_stack([output[0] for output in outputs]).astype(np.float64)


def main(default_model: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="+")
    parser.add_argument("--model", type=Path, default=default_model)
    parser.add_argument("--conf", type=float, help="the lowest confidence to keep")
    parser.add_argument("--iou", type=float, help="drop duplicates above this IoU; 1 drops none")
    arguments = parser.parse_args()
    if not arguments.model.is_file():
        parser.error(f"no such file: {arguments.model}")
    predictor, status = Predictor(arguments.model, arguments.conf, arguments.iou), 0
    for path in arguments.images:
        try:
            rows = predictor(path).tolist()
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            status = 2
            continue
        boxes = [
            {"name": predictor.names[int(label)], "confidence": round(score, 5), "box": [round(x, 3) for x in corners]}
            for *corners, score, label in rows
        ]
        print(json.dumps({"image": path, "boxes": boxes}))
    sys.exit(status)
