"""Whether a teacher helps rtdetr-nano on BCCD, with the labels of only a fifth of the training images.

python scripts/bench_teacher.py DATA [--only TEXT] [--seeds N]      DATA holds bccd

One teacher has had all the labels, and the other no more than its student. Every student takes about 260 steps,
or three times that if it is `long`.
Runs are kept as in bench_learning.py.
"""

from bench_learning import Bench, parse_arguments

import detr_yaml
from detr_yaml.report.comparison import comparison_text

FIFTH = {"imgsz": 224, "fraction": 0.2}  # 41 images, or 11 steps an epoch


def main():
    bench = Bench(parse_arguments(__doc__))
    bench.run("teacher-all", "rtdetr-timm-resnet18", "bccd", imgsz=320, epochs=7, val_period=7)
    bench.run("teacher-fifth", "slim.yaml", "bccd", **FIFTH, epochs=60, val_period=60)
    knows_all, knows_a_fifth = (
        {"teacher": str(bench.project / f"teacher-{labels}/weights/best.pt")} for labels in ("all", "fifth")
    )
    unlabelled = {"unlabelled": str(bench.arguments.data / "bccd/JPEGImages"), "epochs": 5, "val_period": 5}
    alone = {"epochs": 24, "val_period": 24}
    cases = {
        "alone": alone,
        "all-both": knows_all | unlabelled,
        "all-boxes": knows_all | unlabelled | {"teacher_gain": 0},
        "all-maps": knows_all | alone,
        "fifth-both": knows_a_fifth | unlabelled,
        "long-alone": {"epochs": 71, "val_period": 71},
        "long-all-both": knows_all | unlabelled | {"epochs": 15, "val_period": 15},
    }
    done = {"short": [], "long": []}
    for case, options in cases.items():
        for seed in range(bench.arguments.seeds):
            if bench.run(name := f"student-{case}-seed{seed}", "rtdetr-nano", "bccd", seed=seed, **FIFTH, **options):
                done["long" if "long" in case else "short"].append(bench.project / name)
    for runs in [] if bench.arguments.only else done.values():
        print(comparison_text(detr_yaml.compare(*runs, project=bench.project)))


if __name__ == "__main__":
    main()
