"""Frames from video files, cameras and network streams."""

import ctypes
import itertools
import os
import ssl
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from detr_yaml.data.web import TIMEOUT_SECONDS
from detr_yaml.utils.errors import UserError, without_secrets
from detr_yaml.utils.log import log
from detr_yaml.utils.opencv import cv2

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".ts", ".gif")
URL_SCHEMES = ("rtsp://", "rtsps://", "rtmp://", "http://", "https://")
_TIMEOUT_MS = 1000 * TIMEOUT_SECONDS
RETRY_SECONDS = (0.2, 1.0, 2.0, 4.0, 8.0)  # before each further try, after a connection has dropped
_SPARE_FRAMES, _SPARE_FRACTION = 2, 0.02  # containers' counts are a little off

Numbered = tuple[int, np.ndarray]


def is_url(source: Any) -> bool:
    return isinstance(source, str) and source.lower().startswith(URL_SCHEMES)


def is_web(source: Any) -> bool:
    return is_url(source) and source.lower().startswith("http")


def _prepare_ffmpeg() -> None:
    level = os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # its messages quote URLs, with their passwords
    # OpenCV 5 reads that only for the process's first video, which may have been the caller's own.
    with suppress(AttributeError, ValueError):  # on Windows, FFmpeg is not linked to it
        ctypes.CDLL(cv2._native.__file__).av_log_set_level(int(level))
    if sys.platform == "linux" and (roots := ssl.get_default_verify_paths().cafile):
        os.environ.setdefault("SSL_CERT_FILE", roots)  # it would look where its build machine kept them


class Video:
    """A file's path, a URL or a camera's number. Only a URL is opened at once, to learn whether it is live."""

    def __init__(self, source: str | int, is_finite: bool = False) -> None:
        """`is_finite` says that a URL serves a file, whether or not that states its frames."""
        self.source, self.rate = source, 30.0
        self.name = f"camera{source}" if isinstance(source, int) else without_secrets(source)
        self.is_live, self._opened = isinstance(source, int), None
        self.picture: np.ndarray | None = None  # all that a URL holds, if it is no video
        self._first_frame: np.ndarray | None = None  # of a web stream
        _prepare_ffmpeg()
        if isinstance(source, str) and is_url(source):
            self._opened = self._open()
            self.is_live = not is_web(source) or not (is_finite or _length(self._opened))
            if is_web(source) and self.is_live:  # a camera's snapshot, behind a login that only FFmpeg speaks
                first = self._opened.read()[1]
                self.picture = None if self._opened.grab() else first
                self._first_frame = first

    def _open(self) -> Any:
        if isinstance(self.source, int):
            capture = cv2.VideoCapture(self.source)
        elif is_url(self.source):  # OpenCV's other readers would print the URL
            timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, _TIMEOUT_MS]
            capture = cv2.VideoCapture(self.source, cv2.CAP_FFMPEG, timeouts)
        else:  # an absolute path, so that FFmpeg takes no part of a file's name for a protocol
            capture = cv2.VideoCapture(str(Path(self.source).absolute()))
        if not capture.isOpened():
            is_file = isinstance(self.source, str) and not is_url(self.source)
            raise UserError(f"{self.name}: not a video, or damaged" if is_file else f"cannot open {self.name}")
        if 0 < (rate := capture.get(cv2.CAP_PROP_FPS)) < 1000:
            self.rate = rate
        return capture

    def length(self) -> int:
        """As its container states it; 0 if it does not."""
        try:
            return _length(self._opened or self._open())
        except UserError:  # playing it will say so
            return 0

    def frames(self, stride: int) -> Iterator[Numbered]:
        """Raises UserError, after the frames that it did get, if the video breaks off."""
        return _Newest(self._connections(1), stride).frames() if self.is_live else self._connections(stride)

    def _connections(self, stride: int) -> Iterator[Numbered]:
        capture, self._opened = self._opened or self._open(), None
        length, number, waits = 0 if self.is_live else _length(capture), 0, iter(RETRY_SECONDS)
        while True:
            first, seconds = number, 0.0
            try:
                for _ in range(0 if self.is_live else number):  # a file is fetched again from its start
                    capture.grab()
                while capture.grab():
                    seconds = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                    if number % stride == 0 and (image := capture.retrieve()[1]) is not None:
                        yield number, image
                    number += 1
            finally:
                capture.release()
            # Where the frame rate varies, the stated length is only the duration times a rate.
            is_whole = max(number, seconds * self.rate + 1) >= length - max(_SPARE_FRAMES, _SPARE_FRACTION * length)
            if number and is_whole and not self.is_live:
                return
            waits = iter(RETRY_SECONDS) if number > first else waits
            if not (self.is_live or is_url(self.source)) or not (capture := self._reopened(waits)):
                extent = f"{number:,} of its {length:,} frames" if length else f"{number:,} frames"
                raise UserError(f"{self.name} broke off after {extent}" if number else f"{self.name} gave no frames")
            if self._first_frame is not None and np.array_equal(capture.read()[1], self._first_frame):
                capture.release()  # it starts again, so it was a file that stated no length
                return

    def _reopened(self, waits: Iterator[float]) -> Any:
        for seconds in waits:
            log.warning(f"lost {self.name}; trying again in {seconds:g} s")
            time.sleep(seconds)
            try:
                return self._open()
            except UserError:
                continue
        return None


def _length(capture: Any) -> int:
    count = capture.get(cv2.CAP_PROP_FRAME_COUNT)
    return int(count) if 0 < count < 2**31 else 0


class _Newest:
    """A thread reads every frame and keeps only the last, so that a slow reader never falls behind."""

    def __init__(self, source: Iterator[Numbered], stride: int) -> None:
        self.source, self.stride, self.changed = source, stride, threading.Condition()
        self.newest: Numbered | None = None
        self.error: Exception | None = None
        self.is_wanted, self.has_ended = True, False

    def _read(self) -> None:
        try:
            for frame in itertools.takewhile(lambda _: self.is_wanted, self.source):
                with self.changed:
                    self.newest = frame
                    self.changed.notify()
        except Exception as error:
            self.error = error
        finally:
            with self.changed:
                self.has_ended = True
                self.changed.notify()
            self.source.close()  # type: ignore[attr-defined]

    def frames(self) -> Iterator[Numbered]:
        reader, due = threading.Thread(target=self._read, daemon=True), 0
        reader.start()
        try:
            while True:
                with self.changed:
                    while self.newest is None or self.newest[0] < due:
                        if self.error:
                            raise self.error
                        if self.has_ended:
                            return
                        self.changed.wait()
                    frame = self.newest
                due = frame[0] + self.stride
                yield frame
        finally:
            self.is_wanted = False
            reader.join(1)
