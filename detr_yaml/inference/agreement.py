"""Whether two forms of one network give the same detections."""

import torch
from torch import Tensor

_AGREEING = 0.9  # of the queries. A near tie in query selection may rightly put another cell in the last places


def query_gap(found: Tensor, expected: Tensor, fraction: float = _AGREEING) -> float:
    """(B, Q, N) each -> how near that fraction of the queries are to a query on the other side.

    Query order is no part of a result. Both sides are asked, or one right query repeated Q times would pass.
    """
    if found.shape != expected.shape:
        return float("inf")
    distances = torch.cdist(found.float(), expected.float(), p=torch.inf).nan_to_num(torch.inf)
    nearest = torch.cat([distances.amin(2), distances.amin(1)])
    return nearest.quantile(fraction, dim=1, interpolation="higher").max().item()


def detection_gap(found: Tensor, expected: Tensor, confident: float) -> float:
    """(B, Q, 4 + C) each -> how far any confident query, on either side, is from its nearest on the other."""
    if found.shape != expected.shape or not found.isfinite().all():
        return float("inf")
    distances = torch.cdist(found.float(), expected.float(), p=torch.inf)
    nearest, scores = torch.cat([distances.amin(2), distances.amin(1)]), torch.cat([found, expected])[..., 4:].amax(2)
    return torch.where(scores >= confident, nearest, 0).max().item()
