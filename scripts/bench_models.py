"""The AP that each model reaches in the same time, for docs/choosing-a-model.md.

python scripts/bench_models.py DATA [--only TEXT] [--seeds N]      DATA holds aquarium and raccoon

It keeps and times its runs as bench_learning.py does.
"""

from bench_learning import Bench, parse_arguments, scores

from detr_yaml.report.text import table

MODELS = ("rtdetr-timm-resnet18", "rtdetr-dinov2-s")  # on a pretrained backbone
FROM_SCRATCH = ("rtdetr-nano", "rtdetr-r18", "dfine-n", "dfine-s", "dfine-m")
SECONDS = {"aquarium": 360, "raccoon": 180}


def main():
    bench = Bench(parse_arguments(__doc__))
    rows = [["model", *(f"{data}, {seconds} s" for data, seconds in SECONDS.items())]]
    for model in (*MODELS, *FROM_SCRATCH):
        rows.append([model])
        for data, seconds in SECONDS.items():
            options = {"imgsz": 320, "batch": 4, "time": seconds / 3600, "pretrained": model in MODELS}
            results = [
                bench.run(f"{model}-{data}-seed{seed}", model, data, seed=seed, **options)
                for seed in range(bench.arguments.seeds)
            ]
            rows[-1].append(scores(filter(None, results)))
    print(table(rows, "<>>"))


if __name__ == "__main__":
    main()
