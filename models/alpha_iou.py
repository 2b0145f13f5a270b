"""A box loss: Alpha-IoU (He et al., 2021)."""

from torch import Tensor


def alpha_iou(predicted: Tensor, target: Tensor, alpha: float = 3.0) -> Tensor:
    """(N, 4) and (N, 4), as cx, cy, w, h -> (N,). A power above 1 gives more weight to boxes that are nearly right."""
    reach = (predicted[:, 2:] + target[:, 2:]) / 2 - (predicted[:, :2] - target[:, :2]).abs()
    overlap = reach.minimum(predicted[:, 2:]).minimum(target[:, 2:]).clamp(min=0).prod(1)
    union = predicted[:, 2:].prod(1) + target[:, 2:].prod(1) - overlap
    return 1 - (overlap / union) ** alpha
