"""What edits and pruning cost a trained model, and whether `ablate` is fair to an edit.

python scripts/bench_edits.py DATA                  every table; DATA holds raccoon, bccd and coco80
python scripts/bench_edits.py DATA --only pruned    the runs whose names hold that text

It keeps and times its runs as bench_learning.py does.
"""

import functools
import signal
import time
from pathlib import Path

import torch
from bench_learning import COCO, Bench, mean, parse_arguments, scores

import detr_yaml
from detr_yaml import DETR, Callback
from detr_yaml.report.comparison import comparison_text
from detr_yaml.report.text import table

DETR_EDITS = {
    "unedited": "",
    "cbam": "insert_after: {4: [-1, 1, CBAM, []]}",
    "c2f": "insert_after: {3: [-1, 1, C2f, [512]]}",
    "light": "replace: {5: [[-1, 1, SCDown, [512, 3, 2]], [-1, 1, C2f, [512, true]], [-1, 1, Conv, [2048, 1]]]}",
    "part": "swap: {5.cv2: GSConv}",
    "encoder": "replace: {8: [[features, positions], 3, DETREncoder, [2048, 8]]}",
    "backbone": "backbone: [[-1, 1, resnet18, [True]]]",
}
NANO_EDITS = {
    "c2f": "swap: {RepC3: C2f}",
    "bottleneck": "swap: {BasicBlock: BottleNeck}",
    "no-aifi": "remove: [9]",
    "p2": """\
insert_after:
  19:
    - lateral: [-1, 1, Conv, [256]]
    - [-1, 1, nn.Upsample, [None, 2, nearest]]
    - [4, 1, Conv, [256, {act: false}]]
    - [[-2, -1], 1, Concat, [1]]
    - p2: [-1, 3, RepC3, [256, 0.5]]
    - [-1, 1, Conv, [256, 3, 2]]
    - [[-1, lateral], 1, Concat, [1]]
    - [-1, 3, RepC3, [256, 0.5]]
replace:
  26: [[p2, 19, 22, 25], 1, RTDETRDecoder, [nc, {hidden: 128, queries: 100, heads: 4, layers: 2, ffn_width: 512}]]
""",
}
DATA_SETS = ("raccoon", "bccd")
NANO = {"imgsz": 160, "batch": 8, "val_period": 1000}  # validated only at the end
PARENT_EPOCHS = 150
# On BCCD, by the parent's data and how much of it is loaded. A backbone's further epoch stands for the warm start.
ABLATION_EPOCHS = {("bccd", "whole"): 4, ("bccd", "backbone"): 5, ("raccoon", "whole"): 8}
# RepC3 under other names, so that no weights fit it.
REDRAWN = """\
import torch
from detr_yaml.nn import RepC3

class Redrawn(torch.nn.Module):
    def __init__(self, c1, c2, n=3, e=1.0):
        super().__init__()
        self.inner = RepC3(c1, c2, n, e)

    def forward(self, x):
        return self.inner(x)
"""


class StopAtOnce(Callback):
    def on_step_end(self, step):
        if step == 1:
            signal.raise_signal(signal.SIGINT)


def edited(bench, base, name, text):
    path = bench.project / f"{base}-{name}.yaml"
    path.write_text(f"extends: {base}.yaml\n{text}\n")
    return str(path)


def parent(bench, data):
    """The weights of rtdetr-nano, trained from scratch, and their result."""
    result = bench.run(f"parent-{data}", "rtdetr-nano", data, epochs=PARENT_EPOCHS, **NANO)
    return str(bench.project / f"parent-{data}/weights/last.pt"), result


def detr_edits(bench):
    results = {name: [] for name in DETR_EDITS}
    for seed in range(bench.arguments.seeds):
        for name, text in DETR_EDITS.items():
            model = edited(bench, "detr-r50", name, text)
            results[name].append(bench.run(f"detr-{name}-seed{seed}", model, "raccoon", imgsz=224, epochs=2, seed=seed))
    rows = [[name, scores(each), mean(each, "seconds")] for name, each in results.items() if all(each)]
    return table([["DETR-R50", "AP", "seconds"], *rows], "<>>")


def on_coco(bench, name, imgsz):
    """Straight after the warm start on raccoon's images, under DETR's own head for COCO's classes."""
    model, data, device = (
        edited(bench, "detr-r50", name, DETR_EDITS[name]),
        bench.arguments.data,
        bench.arguments.device,
    )
    detector, warmed = DETR(model), DETR(model)
    run = {"project": bench.project, "name": f"coco-{name}", "exist_ok": True, "plots": False, "device": device}
    warmed.train(data / "raccoon", imgsz=224, epochs=2, lr0=0, callbacks=[StopAtOnce()], **run)
    for own, fitted in zip(detector.model.rows[:-1], warmed.model.rows):
        own.load_state_dict(fitted.state_dict())
    return [detector.val(data / COCO, imgsz=size, plots=False, save_json=False, device=device)["map"] for size in imgsz]


def coco_table(bench):
    results = {
        name: bench.kept(f"coco-{name}", lambda name=name: on_coco(bench, name, (224, 800))) for name in DETR_EDITS
    }
    rows = [[name, *(f"{ap:.4f}" for ap in result)] for name, result in results.items() if result]
    return table([["DETR-R50 on coco80", "AP at 224", "at 800"], *rows], "<>>")


def nano_edits(bench):
    rows = [["data", "parent", "edit", "72 epochs, cold", "seconds", "warm, in a quarter of that"]]
    for data in DATA_SETS:
        weights, start = parent(bench, data)
        for name, text in NANO_EDITS.items() if start else []:
            model, same = edited(bench, "rtdetr-nano", name, text), NANO | {"pretrained": weights}
            if cold := bench.run(f"cold-{data}-{name}", model, data, warm_start=False, **same):
                warm = bench.run(f"warm-{data}-{name}", model, data, time=cold["seconds"] / 4 / 3600, **same)
                figures = [scores([cold]), mean([cold], "seconds"), scores([warm]) if warm else ""]
                rows.append([data, scores([start]), name, *figures])
    return table(rows, "<><>>>")


def prune(bench, weights, data):
    torch.set_num_threads(1)
    began, options = time.process_time(), {"project": bench.project, "name": f"prune-{data}", "exist_ok": True}
    model = DETR(weights).prune(bench.arguments.data / data, flops=0.5, device=bench.arguments.device, **options)
    seconds = time.process_time() - began
    ap = DETR(model).val(bench.arguments.data / data, plots=False, save_json=False)["map"]
    return {"model": str(model), "seconds": seconds, "last": ap}


def pruning(bench):
    rows = [["data", "parent", "pruned", "then trained", "seconds for both", "from scratch, in as many"]]
    for data in DATA_SETS:
        weights, start = parent(bench, data)
        if not (pruned := start and bench.kept(f"pruned-{data}", lambda w=weights, d=data: prune(bench, w, d))):
            continue
        if trained := bench.run(f"pruned-{data}-trained", pruned["model"], data, epochs=PARENT_EPOCHS // 4, **NANO):
            seconds = pruned["seconds"] + trained["seconds"]
            same_time = NANO | {"time": seconds / 3600, "pretrained": False}
            scratch = bench.run(f"pruned-{data}-scratch", pruned["model"], data, **same_time)
            rows.append(
                [
                    data,
                    *map(scores, ([start], [pruned], [trained])),
                    f"{seconds:.0f}",
                    scores([scratch]) if scratch else "",
                ]
            )
    return table(rows, "<>>>>>")


def ablation(bench, name, weights, epochs, backbone_only):
    Path(bench.project, "redrawn.py").write_text(REDRAWN)
    variant = edited(
        bench, "rtdetr-nano", "redrawn", "imports: [redrawn.py]\nreplace: {19: [-1, 3, Redrawn, [256, 0.5]]}"
    )
    options = {"pretrained": weights, "backbone_only": backbone_only, "epochs": epochs, **NANO}
    options |= {"project": bench.project, "name": name, "device": bench.arguments.device}
    return detr_yaml.ablate("rtdetr-nano", variant, data=bench.arguments.data / "bccd", plots=False, **options)


def fairness(bench):
    texts = []
    for (data, start), epochs in ABLATION_EPOCHS.items():
        name, (weights, _) = f"fair-{data}-{start}", parent(bench, data)
        if result := bench.kept(name, functools.partial(ablation, bench, name, weights, epochs, start == "backbone")):
            texts.append(f"{name}\n{comparison_text(result)}")
    return "\n\n".join(texts)


def main():
    bench = Bench(parse_arguments(__doc__))
    for make_table in (detr_edits, coco_table, nano_edits, pruning, fairness):
        print(make_table(bench), end="\n\n")


if __name__ == "__main__":
    main()
