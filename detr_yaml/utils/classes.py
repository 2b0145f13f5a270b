"""Class names, and matching one list of them to another."""

import re
import unicodedata
from collections import defaultdict

from detr_yaml.utils.errors import UserError, did_you_mean

COCO = [
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow", "elephant",
    "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard",
    "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange", "broccoli",
    "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant", "bed", "dining table", "toilet",
    "tv", "laptop", "mouse", "remote", "keyboard", "cell phone", "microwave", "oven", "toaster", "sink",
    "refrigerator", "book", "clock", "vase", "scissors", "teddy bear", "hair drier", "toothbrush",
]  # fmt: skip
_UNUSED_COCO_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_COCO_IDS = [number for number in range(91) if number not in _UNUSED_COCO_IDS]
COCO_BY_ID = [COCO[_COCO_IDS.index(number)] if number in _COCO_IDS else "N/A" for number in range(91)]

# Pascal VOC's names for COCO's classes, which the published RT-DETR weights use.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


def clean_name(name: str) -> str:
    """Without what nobody can see: kinds of space, ways of composing a letter, control characters."""
    visible = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b\ufeff]", "", name)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def _loosely(name: str) -> str:
    squeezed = re.sub(r"[\s_-]", "", name.casefold())
    return _SYNONYMS.get(squeezed, squeezed)


def look_alikes(names: list[str]) -> list[list[str]]:
    """Names that differ only as a typing slip would: in case, spacing, a closing full stop or the width of letters."""
    groups = defaultdict(list)
    for name in names:
        groups[_loosely(unicodedata.normalize("NFKC", name).rstrip("."))].append(name)
    return [group for group in groups.values() if len(group) > 1]


def are_numbers(names: list[str]) -> bool:
    return names == [str(index) for index in range(len(names))]


def pairs_in_order(wanted: list[str], offered: list[str], offered_are_named: bool = True) -> bool:
    """Lists of one length do if one has no names, or has only the numbers that stand in for them and the other none."""
    only_numbers = (are_numbers(wanted) or are_numbers(offered)) and not set(wanted) & set(offered)
    return len(wanted) == len(offered) and (only_numbers or not offered_are_named)


def match_classes(wanted: list[str], offered: list[str], offered_are_named: bool = True) -> list[int | None]:
    """Each wanted class's index among the offered ones."""
    if wanted == offered or pairs_in_order(wanted, offered, offered_are_named):
        return list(range(len(wanted)))
    exact = {name: index for index, name in enumerate(offered)}
    loose = {_loosely(name): index for index, name in enumerate(offered) if name not in wanted}
    return [exact.get(name, loose.get(_loosely(name))) for name in wanted]


def indices_of(chosen: tuple[str, ...], names: list[str], owner: str) -> list[int]:
    """Of the classes that a user has given by name or by number, in the owner's order."""
    for name in chosen:
        if name not in names and not (name.isdecimal() and int(name) < len(names)):
            raise UserError(f"{owner} has no class {name!r}{did_you_mean(name, names) or f'; it has {len(names)}'}")
    return sorted({names.index(name) if name in names else int(name) for name in chosen})
