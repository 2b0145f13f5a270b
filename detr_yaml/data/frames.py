"""Whatever `source=` may be, as a stream of BGR frames."""

import glob
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.image_io import IMAGE_SUFFIXES, Decoded, decode, is_opacity, swap_red_and_blue
from detr_yaml.data.paths import files_under
from detr_yaml.data.pixels import convert_image, read_image, warn_of_lost_contrast
from detr_yaml.data.video import URL_SCHEMES, VIDEO_SUFFIXES, Video, is_url, is_web
from detr_yaml.data.web import Served, look_at
from detr_yaml.utils.errors import UserError, without_secrets


@dataclass(frozen=True)
class _Download:
    url: str  # without its secrets
    content: bytes


@dataclass(frozen=True)
class Frame:
    content: Any  # a file is decoded only when asked, so that threads can share the work
    path: str
    item: int  # which of the source's images or videos it belongs to
    number: int | None = None  # in a video
    rate: float = 0.0  # frames a second

    def load(self, preprocessing: Preprocessing) -> np.ndarray:
        """(H, W, channels) uint8, in OpenCV's order."""
        item = self.content
        if isinstance(item, str):
            return swap_red_and_blue(read_image(item, preprocessing))
        if isinstance(item, _Download):
            return swap_red_and_blue(convert_image(decode(item.url, item.content), preprocessing, item.url))
        is_8_bit = isinstance(item, np.ndarray) and item.dtype == np.uint8
        if is_8_bit and item.shape[2:] == (preprocessing.channels,) and item.size:
            warn_of_lost_contrast(item, False, preprocessing, self.path)
            return np.ascontiguousarray(item)
        pixels = _from_pillow(item) if isinstance(item, Image.Image) else _from_array(item, preprocessing)
        decoded = Decoded(pixels, pixels.shape[2] == 4 and (pixels.dtype == np.uint8 or is_opacity(pixels[..., 3])))
        return swap_red_and_blue(convert_image(decoded, preprocessing, "the given image"))


class Frames:
    """One video that is damaged, or a stream that is lost, does not stop the rest. `problems` then names it."""

    def __init__(self, source: Any, stride: int = 1, outputs: str | None = None) -> None:
        """A search of folders leaves out `outputs`, where earlier results lie."""
        items = _items(source, outputs and os.path.realpath(outputs) + os.sep)
        self.items = [_video_or_picture(item) if _is_video(item) else item for item in items]
        self.videos, self.stride = [item for item in self.items if isinstance(item, Video)], stride
        if stride > 1 and not self.videos:
            raise UserError("vid_stride= applies to videos and cameras, and the source has none")
        self.is_live = any(video.is_live for video in self.videos)
        self.problems: list[str] = []

    def paths(self) -> list[str]:
        """What each item's results are saved as."""
        paths = [item.name if isinstance(item, Video) else item for item in self.items]
        return [
            f"image{index}.jpg" if not isinstance(path, str) else f"stream{index}" if is_url(path) else path
            for index, path in enumerate(paths)
        ]

    def count(self) -> int | None:
        """For a progress bar; containers only estimate it."""
        if self.is_live or len(self.videos) > 100:
            return None
        frames = sum(math.ceil(video.length() / self.stride) for video in self.videos)
        return len(self.items) - len(self.videos) + frames

    def __iter__(self) -> Iterator[Frame]:
        for index, (item, path) in enumerate(zip(self.items, self.paths())):
            if not isinstance(item, Video):
                yield Frame(item, path, index)
                continue
            try:
                for number, image in item.frames(self.stride):
                    yield Frame(image, item.name, index, number, item.rate / self.stride)
            except UserError as error:
                self.problems.append(str(error))


def _is_video(item: Any) -> bool:
    return isinstance(item, int) or is_url(item) or (isinstance(item, str) and item.lower().endswith(VIDEO_SUFFIXES))


def _video_or_picture(source: str | int) -> Video | _Download | np.ndarray:
    served = look_at(str(source)) if is_web(source) else Served()
    if served.picture is not None:
        return _Download(without_secrets(str(source)), served.picture)
    video = Video(source, served.is_finite)
    return video if video.picture is None else video.picture


def _items(source: Any, outputs: str | None) -> list[Any]:
    if source is None:
        raise UserError("predict needs source=PATH: an image, a video, a folder, a glob, a camera's number or a URL")
    if isinstance(source, list | tuple):
        return [item for part in source for item in _items(part, outputs)]
    if isinstance(source, np.ndarray | torch.Tensor) and source.ndim == 4:
        return list(source)
    if isinstance(source, np.ndarray | torch.Tensor | Image.Image) or type(source) is int or is_url(source):
        return [source]
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"source must be a path, a camera's number, an array, a tensor or a PIL image, not {type(source)}"
        )
    path, suffixes = Path(source).expanduser(), (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
    if path.is_file():
        return [str(path)]
    if str(source).isdecimal() and not path.exists():
        return [int(str(source))]
    if path.is_dir():
        found = files_under(path, suffixes)
    else:
        found = sorted(name for name in glob.glob(str(path), recursive=True) if name.lower().endswith(suffixes))  # noqa: PTH207
    if outputs and not (os.path.realpath(path) + os.sep).startswith(outputs):
        found = [name for name in found if not os.path.abspath(name).startswith(outputs)]  # noqa: PTH100
    if not found and re.match(r"\w\w+:/|[^/\\:]+:[^/\\].*@", str(source)):  # not shown, since it may hold a password
        raise UserError(f"source: a URL must be text, and must start with one of {', '.join(URL_SCHEMES)}")
    if not found:
        problem = "no images or videos in" if path.is_dir() else "no such file, and nothing matches"
        raise UserError(f"source: {problem} {source}")
    return found


def _from_pillow(image: Image.Image) -> np.ndarray:
    upright = ImageOps.exif_transpose(image)
    is_deep = upright.mode[0] in "IF"
    mode = "RGBA" if upright.has_transparency_data else "RGB"
    return np.atleast_3d(np.asarray(upright if is_deep else upright.convert(mode)))


def _from_array(item: Any, preprocessing: Preprocessing) -> np.ndarray:
    """Arrays are in OpenCV's order. Tensors are (C, H, W) in the network's, in [0, 1] or uint8."""
    channels = preprocessing.channels
    if isinstance(item, torch.Tensor):
        if item.dim() != 3 or len(item) not in (1, channels):
            raise UserError(f"a tensor must be ({channels}, H, W) or (B, {channels}, H, W), not {tuple(item.shape)}")
        if item.is_floating_point() and not -1e-3 <= item.min() <= item.max() <= 1 + 1e-3:
            raise UserError("a floating-point tensor must hold RGB from 0 to 1, with no normalisation")
        item = item.detach().float().mul(255).round().clamp(0, 255).byte() if item.is_floating_point() else item
        return np.ascontiguousarray(item.permute(1, 2, 0).cpu().numpy())
    # Other types are far more often a mistake than a deep image, unless the model was trained on such.
    is_usable = item.dtype in (np.uint8, np.uint16) or preprocessing.pixel_range is not None
    if not (is_usable and item.size and (item.ndim == 2 or (item.ndim == 3 and item.shape[2] in (1, 3, 4, channels)))):
        raise UserError(f"an array must be (H, W, {channels}) uint8 in BGR order, not {item.shape} {item.dtype}")
    return swap_red_and_blue(np.atleast_3d(item))
