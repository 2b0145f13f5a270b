"""What each kind of error costs at IoU 0.5, after TIDE (Bolya et al., 2020)."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from detr_yaml.data.table import Samples
from detr_yaml.evaluation.metrics import Detections, Matching, overlaps, precision_at_recalls

_RIGHT_IOU, _NEAR_IOU = 0.5, 0.1


class Verdict(IntEnum):
    RIGHT = 0
    CLASS = 1  # on a box of another class
    POSITION = 2  # near a box of its class, but under the threshold
    DUPLICATE = 3  # on a box that a more confident detection has found
    BACKGROUND = 4  # none of these
    IGNORED = 5  # on a crowd


WRONG = (Verdict.CLASS, Verdict.POSITION, Verdict.DUPLICATE, Verdict.BACKGROUND)
KINDS = (*(verdict.name.lower() for verdict in WRONG), "missed")


@dataclass(frozen=True)
class Errors:
    truth: Samples
    found: Detections  # those that are scored, by class and then most confident first
    verdicts: np.ndarray  # (D,)
    targets: np.ndarray  # (D,) the box that each one found, or was aimed at; -1 for none

    @classmethod
    def of(cls, truth: Samples, matching: Matching) -> "Errors":
        found, outcome = matching.found, matching.outcome[:, 0, 0]
        detections, boxes, ious = overlaps(truth, found, same_class=False, least=_NEAR_IOU)
        counts = (outcome[detections] == 0) & ~truth.crowd[boxes]
        same, on = found.labels[detections] == truth.labels[boxes], ious >= _RIGHT_IOU
        verdicts = np.select([outcome == 1, outcome == -1], [Verdict.RIGHT, Verdict.IGNORED], Verdict.BACKGROUND)
        targets = matching.boxes.copy()
        # Later readings overwrite earlier ones, as do pairs of a higher IoU.
        for verdict, fits in ((Verdict.POSITION, same), (Verdict.DUPLICATE, same & on), (Verdict.CLASS, ~same & on)):
            pairs = np.flatnonzero(counts & fits)
            if verdict == Verdict.CLASS:  # on both, it is a second detection of its own class's box
                pairs = pairs[verdicts[detections[pairs]] != Verdict.DUPLICATE]
            pairs = pairs[np.argsort(ious[pairs], kind="stable")]
            verdicts[detections[pairs]], targets[detections[pairs]] = verdict, boxes[pairs]
        return cls(truth, found.take(matching.order), verdicts[matching.order], targets[matching.order])

    def missed(self, confidence: float = -np.inf) -> np.ndarray:
        """(G,) the boxes that no detection of that confidence has found, or even aimed at."""
        missed = ~self.truth.crowd
        missed[self.targets[(self.found.scores >= confidence) & (self.targets >= 0)]] = False
        return missed

    def by_image(self, confidence: float) -> dict[str, np.ndarray]:
        """(N,) counts of the right detections, and of each kind of error."""
        confident, images = self.found.scores >= confidence, len(self.truth)
        kinds = {each.name.lower(): confident & (self.verdicts == each) for each in (Verdict.RIGHT, *WRONG)}
        counts = {kind: np.bincount(self.found.images[own], minlength=images) for kind, own in kinds.items()}
        return counts | {"missed": np.bincount(self.truth.owners[self.missed(confidence)], minlength=images)}

    def summary(self, confidence: float) -> dict[str, Any]:
        """For each kind, what AP50 would gain if it alone were mended, and its count at that confidence."""
        wanted, scored = self.truth.labels[~self.truth.crowd], self.verdicts != Verdict.IGNORED
        labels, right = self.found.labels, self.verdicts == Verdict.RIGHT
        mended = [self._map50(*self._mended(verdict), wanted) for verdict in WRONG]
        mended.append(self._map50(labels, right, scored, self.truth.labels[~(self.truth.crowd | self.missed())]))
        actual, counts = self._map50(labels, right, scored, wanted), self.by_image(confidence)
        return {
            kind: {"map50_lost": max(ap - actual, 0.0), "count": int(counts[kind].sum())}
            for kind, ap in zip(KINDS, mended)
        }

    def _mended(self, verdict: Verdict) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Such detections go, but for the most confident one on each box that nothing else has found."""
        labels, right = self.found.labels.copy(), self.verdicts == Verdict.RIGHT
        useful = np.flatnonzero((self.verdicts == verdict) & (self.targets >= 0))
        useful = useful[~np.isin(self.targets[useful], self.targets[right])]
        useful = useful[np.argsort(-self.found.scores[useful], kind="stable")]
        useful = useful[np.unique(self.targets[useful], return_index=True)[1]]
        labels[useful], right[useful] = self.truth.labels[self.targets[useful]], True
        return labels, right, right | ~np.isin(self.verdicts, (verdict, Verdict.IGNORED))

    def _map50(self, labels: np.ndarray, right: np.ndarray, scored: np.ndarray, wanted: np.ndarray) -> float:
        """`wanted` holds the class of each box that counts. A class that mending has left with none is perfect."""
        order = np.flatnonzero(scored)
        if labels is not self.found.labels and (labels != self.found.labels).any():
            order = order[np.lexsort((-self.found.scores[order], labels[order]))]
        present = np.unique(self.truth.labels[~self.truth.crowd])
        counts = np.bincount(wanted, minlength=present.max(initial=0) + 1)
        starts, stops = (np.searchsorted(labels[order], present, side) for side in ("left", "right"))
        aps = []
        for label, start, stop in zip(present, starts, stops):
            attempts = np.flatnonzero(right[order[start:stop]]) + 1
            aps.append(precision_at_recalls(attempts, counts[label]).mean() if counts[label] else 1.0)
        return float(np.mean(aps))
