"""OpenCV, imported from here so that a missing system library gets its cure wherever it is first needed."""

from pathlib import Path

import numpy as np

from detr_yaml.utils.errors import UserError

try:
    import cv2
except ImportError as error:
    if "cannot open shared object file" not in str(error):
        raise
    raise UserError(f"OpenCV lacks a system library ({error}): run `apt-get install -y libgl1 libglib2.0-0`") from None

__all__ = ["cv2", "write_image"]


def write_image(path: Path, bgr: np.ndarray) -> None:
    if not cv2.haveImageWriter(path.suffix):
        raise UserError(f"cannot save an image as {path}: end the name with .jpg or .png")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, bgr)[1].tobytes())
