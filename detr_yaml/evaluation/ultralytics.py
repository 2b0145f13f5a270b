"""Scores under the names that Ultralytics' users know."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

METRIC_COLUMNS = {
    "metrics/precision(B)": "precision",
    "metrics/recall(B)": "recall",
    "metrics/mAP50(B)": "map50",
    "metrics/mAP50-95(B)": "map",
}


@dataclass(frozen=True)
class BoxMetrics:
    """The arrays have an entry for each class that has boxes; `ap_class_index` says which."""

    map: float
    map50: float
    map75: float
    mp: float
    mr: float
    ap_class_index: np.ndarray
    ap: np.ndarray
    ap50: np.ndarray
    p: np.ndarray
    r: np.ndarray
    maps: np.ndarray  # for every class, and NaN for one with no boxes


class Metrics(dict[str, Any]):
    """What `val --json` prints."""

    @property
    def box(self) -> BoxMetrics:
        classes = self["classes"]
        indices = np.array([entry["index"] for entry in classes])
        arrays = [np.array([entry[key] for entry in classes]) for key in ("map", "map50", "precision", "recall")]
        maps = np.full(self["nc"], np.nan)
        maps[indices] = arrays[0]
        means = [self[key] for key in ("map", "map50", "map75", "precision", "recall")]
        return BoxMetrics(*means, indices, *arrays, maps)  # type: ignore[call-arg]

    @property
    def results_dict(self) -> dict[str, float]:
        return {column: self[key] for column, key in METRIC_COLUMNS.items()}

    @property
    def save_dir(self) -> Path | None:
        return Path(self["folder"]) if "folder" in self else None
