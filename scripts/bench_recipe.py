"""The default recipe at its full length of 72 epochs, on small images, beside an earlier commit's.

python scripts/bench_recipe.py DATA [--only TEXT] [--seeds N]      DATA holds raccoon and aquarium

It compares with the checkout that PROJECT/before holds, such as `git worktree add runs/learning/before 7b9844b` makes.
It keeps and times its runs as bench_learning.py does.
"""

import sys
from unittest import mock

from bench_learning import Bench, mean, parse_arguments, scores

from detr_yaml.report.text import table

IMGSZ = {"raccoon": 160, "aquarium": 192}
STARTS = {"scratch": "rtdetr-nano", "dinov2": "rtdetr-dinov2-s", "detector": "detr-r50"}


def three_runs(bench, start, data, seed):
    """The earlier commit's full run, today's, and today's in half of the first one's time."""
    name, checkout = f"{start}-{data}-seed{seed}", bench.project / "before"
    options = {"model": STARTS[start], "data": data, "seed": seed, "imgsz": IMGSZ[data], "batch": 16}
    if not (checkout / "detr_yaml").is_dir():
        sys.exit(f"{checkout} holds no checkout to compare with")
    with mock.patch("sys.path", [str(checkout), *sys.path]):  # which the run's process inherits
        before = bench.run(f"{name}-before", **options)
    full = bench.run(f"{name}-full", **options)
    if not (before and full):
        return None
    if full["seconds"] <= before["seconds"] / 2:
        return before, full, full
    half = bench.run(f"{name}-half", **options, time=before["seconds"] / 2 / 3600)
    return half and (before, full, half)


def main():
    bench = Bench(parse_arguments(__doc__))
    rows = [["start", "data", "before, s", "AP", "today, s", "AP", "in half the time, s", "AP"]]
    for start in STARTS:
        for data in IMGSZ:
            by_seed = filter(None, [three_runs(bench, start, data, seed) for seed in range(bench.arguments.seeds)])
            if cells := [cell for runs in zip(*by_seed) for cell in (mean(runs, "seconds"), scores(runs))]:
                rows.append([start, data, *cells])
    print(table(rows, "<<>>>>>>"))


if __name__ == "__main__":
    main()
