"""Why an NVIDIA card that is present cannot be used, and the cure."""

import functools
import os
import re
import subprocess
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch

_INSTALL = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{}"
_BUILDS = {"12": "cu126", "13": "cu130"}
_LEAST_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version


class Card(NamedTuple):
    name: str
    driver: str
    capability: float = 0.0  # drivers before 510 do not tell


@functools.cache
def nvidia_cards() -> list[Card]:
    """As the driver lists them, whatever torch sees."""
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            listed = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
            lines = (line.rsplit(", ", fields.count(",")) for line in listed.splitlines() if ", " in line)
            return [Card(name, driver, *map(float, rest)) for name, driver, *rest in lines]
    return []


def _cure(card: Card) -> str:
    """CUDA 13's builds have kernels for compute capability 7.5 and later, and CUDA 12.6's for up to 9.0."""
    driver = int(card.driver.partition(".")[0])
    needs_12 = 0 < card.capability < 7.5
    major = "13" if card.capability >= 10 or (driver >= _LEAST_DRIVER["13"] and not needs_12) else "12"
    steps = [f"update the driver to {_LEAST_DRIVER[major]} or later"] if driver < _LEAST_DRIVER[major] else []
    if not (steps and (torch.version.cuda or "").startswith(major)):
        steps.append(_INSTALL.format(_BUILDS[major]))
    return f"hint: {', and then '.join(steps)}"


def cuda_problem(index: int = 0) -> str | None:
    """None if the card works, and if there is none."""
    with warnings.catch_warnings(action="ignore"):  # torch's own would say the same, without the cure
        if torch.cuda.is_available():
            return _unsupported_card(index) if index < torch.cuda.device_count() else None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not nvidia_cards():
        return None
    name, driver, _ = card = nvidia_cards()[0]
    if torch.version.cuda is None:
        return f"this machine has an {name}, but torch {torch.__version__} was built without CUDA\n{_cure(card)}"
    least = _LEAST_DRIVER.get(torch.version.cuda.partition(".")[0], 0)
    if int(driver.partition(".")[0]) < least:
        return (
            f"the {name}'s driver, {driver}, is too old for this torch, which was built for CUDA {torch.version.cuda}\n"
            f"{_cure(card)}"
        )
    return (
        f"this machine has an {name}, but CUDA does not start\n"
        "hint: check CUDA_VISIBLE_DEVICES; in a container, pass the GPU through; after a driver update, restart"
    )


def _unsupported_card(index: int) -> str | None:
    kinds = torch.cuda.get_arch_list()
    built_for = [int(match[1]) for kind in kinds if (match := re.match(r"sm_(\d+)", kind))]
    major, minor = torch.cuda.get_device_capability(index)
    # A kernel runs on later cards of its own generation, and PTX on all later ones.
    is_too_new = major > max(built_for, default=0) // 10 and not any(kind.startswith("compute") for kind in kinds)
    if not built_for or (10 * major + minor >= min(built_for) and not is_too_new):
        return None
    driver = nvidia_cards()[0].driver if nvidia_cards() else str(_LEAST_DRIVER["12"])
    card = Card(torch.cuda.get_device_name(index), driver, major + minor / 10)
    return (
        f"the {card.name} is sm_{major}{minor}, and this torch was built for sm_{min(built_for)} to "
        f"sm_{max(built_for)}\n{_cure(card)}"
    )
