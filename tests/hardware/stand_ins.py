"""What a child might report of the plain path, of kernels, and of kernels with capture."""

import os
import signal
import time

from detr_yaml.hardware.cuda.fast_path import Measurement


def _report(errors, times):
    return [Measurement(error, 0.1, milliseconds) for error, milliseconds in zip(errors, times)]


def right(paths):
    return _report([0, 0.01, 0.01], [30, 25, 10])


def slower(paths):
    return _report([0, 0.01, 0.01], [30, 35, 40])


def wrong_capture(paths):
    return _report([0, 0.01, 0.7], [30, 25, 10])


def not_a_number(paths):
    return _report([0, float("nan"), float("nan")], [30, 25, 10])


def crashing(paths):
    os.kill(os.getpid(), signal.SIGSEGV)


def raising(paths):
    raise RuntimeError(
        "illegal memory access\nCUDA kernel errors might be asynchronously reported at some other API call"
    )


def hanging(paths):
    time.sleep(600)
