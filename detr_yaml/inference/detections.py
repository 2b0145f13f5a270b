"""Choosing detections from what a head gives for each query."""

from typing import NamedTuple

from torch import Tensor


class Chosen(NamedTuple):
    corners: Tensor  # (B, Q, 4) in shares of the image
    scores: Tensor  # (B, Q)
    labels: Tensor  # (B, Q)


def choose_detections(corners: Tensor, probabilities: Tensor, one_class_per_query: bool = True) -> Chosen:
    """(B, Q, 4), (B, Q, C) -> Q detections an image.

    People want one box an object, so each query gives its best class. RT-DETR is scored as its paper scores it, on
    the Q best of query x class.
    """
    if one_class_per_query:
        scores, labels = probabilities.max(2)
    else:
        classes = probabilities.shape[2]
        scores, best = probabilities.flatten(1).topk(corners.shape[1])
        labels, corners = best % classes, corners.gather(1, (best // classes)[..., None].expand(-1, -1, 4))
    return Chosen(corners.clamp(0, 1), scores, labels)
