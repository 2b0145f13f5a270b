"""What `train` tells a new user: before the first step, early on, and at the end."""

import math

from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data.check import advise
from detr_yaml.data.table import Samples
from detr_yaml.evaluation.ultralytics import METRIC_COLUMNS
from detr_yaml.options.parsing import options_text
from detr_yaml.utils.classes import match_classes
from detr_yaml.utils.errors import counted, first_of, listing
from detr_yaml.utils.log import log
from detr_yaml.utils.sizes import sides

_FAR = 1.9  # the ratio of two sizes
_RISE = 0.05  # of the final AP, within the run's last quarter


def name_dropped_classes(known: list[str] | None, names: list[str], is_meant: bool) -> None:
    """`known` are the starting weights' classes. Keeping none of them is a new task, and so no surprise."""
    kept = set(match_classes(names, known or [])) - {None}
    dropped = [name for index, name in enumerate(known or []) if index not in kept and name != "N/A"]
    if dropped:
        text = f"this run drops {counted(len(dropped), 'class', 'classes')} that the weights know: {first_of(dropped)}"
        if kept and not is_meant:
            log.warning(f"{text}\nhint: to keep them, train on their images too, with data=OLD,NEW")
        else:
            log.info(text)


def repeat_advice(samples: Samples, preprocessing: Preprocessing) -> None:
    """Where the run is far from what `check` advises."""
    if preprocessing.tile:
        return
    advice, side = advise(samples), math.sqrt(math.prod(sides(preprocessing.imgsz)))
    is_stretched = advice["rect"] and isinstance(preprocessing.imgsz, int) and not preprocessing.keep_aspect
    if advice["tile"] or is_stretched or not 1 / _FAR < side / advice["imgsz"] < _FAR:
        options = options_text({name: advice[name] for name in ("imgsz", "rect", "tile") if advice[name]})
        log.info(f"this data would suit {options}:{listing(advice['reasons'][:-1])}")


def duration_text(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"


def say_if_still_rising(history: list[dict[str, float]]) -> None:
    column = next(column for column, key in METRIC_COLUMNS.items() if key == "map")
    scored = {int(row["epoch"]): row[column] for row in history if column in row}
    last = max(scored)
    earlier = {epoch: ap for epoch, ap in scored.items() if epoch <= 0.75 * last}
    if earlier and max(earlier.values()) < (1 - _RISE) * scored[last]:
        rise = f"from {max(earlier.values()):.3f} by epoch {max(earlier)} to {scored[last]:.3f}"
        log.info(f"AP was still rising, {rise}: a longer run should score higher")
