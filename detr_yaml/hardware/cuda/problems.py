"""Why an NVIDIA card that is present cannot be used, and the cure."""

import functools
import os
import re
import subprocess
import warnings
from typing import NamedTuple

import torch

_INSTALL = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{}"
_LEAST_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version


class Card(NamedTuple):
    name: str
    driver: str


@functools.cache
def nvidia_cards() -> list[Card]:
    """As the driver lists them, whatever torch sees."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [Card(*line.rsplit(", ", 1)) for line in listed.splitlines() if ", " in line]


def cuda_problem(index: int = 0) -> str | None:
    """None if the card works, and if there is none."""
    with warnings.catch_warnings(action="ignore"):  # torch's own would say the same, without the cure
        if torch.cuda.is_available():
            return _unsupported_card(index) if index < torch.cuda.device_count() else None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not nvidia_cards():
        return None
    name, driver = nvidia_cards()[0]
    if torch.version.cuda is None:
        return (
            f"this machine has an {name}, but torch {torch.__version__} was built without CUDA\n"
            f"hint: {_INSTALL.format('cu130')}"
        )
    least = _LEAST_DRIVER.get(torch.version.cuda.partition(".")[0], 0)
    if int(driver.partition(".")[0]) < least:
        return (
            f"the {name}'s driver, {driver}, is too old for this torch, which was built for CUDA {torch.version.cuda}\n"
            f"hint: update the driver to {least} or later, or {_INSTALL.format('cu126')}"
        )
    return (
        f"this machine has an {name}, but CUDA does not start\n"
        "hint: check CUDA_VISIBLE_DEVICES; in a container, pass the GPU through; after a driver update, restart"
    )


def _unsupported_card(index: int) -> str | None:
    built_for = [int(match[1]) for arch in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", arch))]
    major, minor = torch.cuda.get_device_capability(index)
    if not built_for or 10 * major + minor >= min(built_for):
        return None
    return (
        f"the {torch.cuda.get_device_name(index)} is sm_{major}{minor}, and this torch was built for "
        f"sm_{min(built_for)} and later\nhint: {_INSTALL.format('cu126')}"
    )
