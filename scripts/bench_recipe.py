"""The default recipe at its full length of 72 epochs, on small images, and what changes to it give.

python scripts/bench_recipe.py DATA [--only TEXT] [--seeds N]      DATA holds raccoon and aquarium

It keeps and times its runs as bench_learning.py does.
"""

from bench_learning import Bench, mean, parse_arguments, scores

from detr_yaml.report.text import table

IMGSZ = {"raccoon": 160, "aquarium": 192}
STARTS = {"scratch": "rtdetr-nano", "dinov2-frozen": "rtdetr-dinov2-s", "dinov2-trained": "dinov2-trained.yaml"}


def main():
    bench = Bench(parse_arguments(__doc__))
    rows = [["start", "data", "seconds", "last AP"]]
    for start, model in STARTS.items():
        for data, imgsz in IMGSZ.items():
            runs = [
                bench.run(f"{start}-{data}-seed{seed}", model, data, seed=seed, imgsz=imgsz, batch=16, val_period=4)
                for seed in range(bench.arguments.seeds)
            ]
            if finished := list(filter(None, runs)):
                rows.append([start, data, mean(finished, "seconds"), scores(finished)])
    print(table(rows, "<<>>"))


if __name__ == "__main__":
    main()
