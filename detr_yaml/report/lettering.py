"""Text on images, in whatever script a class name is written."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detr_yaml.utils.log import warn_once

Colour = tuple[int, int, int]  # BGR
BLACK, WHITE = (0, 0, 0), (255, 255, 255)


@functools.cache
def _letters_of(font: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        face = FT2Font(font)
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(face.get_charmap()) if face.scalable else frozenset()


@functools.cache
def _font_for(letter: str) -> str | None:
    """matplotlib's own font if it has the letter, or else the first of the system's that does."""
    import matplotlib

    own = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    if letter.isascii() or ord(letter) in _letters_of(own):
        return own
    return next((font for font in _system_fonts() if ord(letter) in _letters_of(font)), None)


@functools.cache
def _system_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    return sorted(findSystemFonts(), key=lambda font: ("sans" not in font.lower(), "bold" in font.lower(), font))


@functools.cache
def _romanised(letter: str) -> str:
    from anyascii import anyascii

    warn_once("no installed font has some names' letters, so pictures romanise them (try `apt install fonts-noto-cjk`)")
    return anyascii(letter) or "?"


_sized = functools.cache(ImageFont.truetype)


@functools.lru_cache(4096)
def _ink(text: str, size: int) -> np.ndarray:
    """(H, W, 1) coverage from 0 to 1, with the baseline `size` pixels down."""
    runs: list[tuple[str, str]] = []
    for letter in " ".join(text.splitlines()):
        letter = letter if _font_for(letter) else _romanised(letter)
        font = str(_font_for(letter[0]))
        runs.append((font, runs.pop()[1] + letter if runs and runs[-1][0] == font else letter))
    widths = [_sized(font, size).getlength(run) for font, run in runs]
    mask = Image.new("L", (round(sum(widths)) + 1, round(1.3 * size)))
    for index, (font, run) in enumerate(runs):
        ImageDraw.Draw(mask).text((sum(widths[:index]), size), run, 255, _sized(font, size), anchor="ls")
    return np.asarray(mask, np.float32)[..., None] / 255


def text_width(text: str, size: int) -> int:
    return _ink(text, size).shape[1]


def put_text(image: np.ndarray, text: str, x: int, y: int, size: int, colour: Colour = BLACK) -> None:
    """In place, with the baseline starting at (x, y)."""
    ink = _ink(text, size)[max(size - y, 0) :, max(-x, 0) :]
    area = image[max(y - size, 0) :, max(x, 0) :][: ink.shape[0], : ink.shape[1]]
    area[:] = area + ink[: area.shape[0], : area.shape[1]] * (np.array(colour) - area)
