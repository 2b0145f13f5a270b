"""Decoded images, kept in memory for the loader's threads."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np


class ImageCache:
    """It drops the least recently used past `capacity` bytes. Threads that want one image wait for one decoding."""

    def __init__(self, read: Callable[[int], np.ndarray], sizes: np.ndarray, capacity: float) -> None:
        self.read, self.sizes, self.capacity = read, sizes, capacity
        self.images: OrderedDict[int, Future[np.ndarray]] = OrderedDict()
        self.bytes, self.lock = 0, threading.Lock()

    def __call__(self, index: int) -> np.ndarray:
        with self.lock:
            image = self.images.get(index)
            is_new = image is None
            if image is None:
                image = self.images[index] = Future()
                self.bytes += self.sizes[index]
            self.images.move_to_end(index)
            while self.bytes > self.capacity and len(self.images) > 1:
                self.bytes -= self.sizes[self.images.popitem(last=False)[0]]
        if is_new:
            try:
                image.set_result(self.read(index))
            except BaseException as error:
                image.set_exception(error)
        return image.result()
