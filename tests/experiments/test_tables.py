"""Ablations of recipes and combinations, other splits, and other tools' rows."""

import json
import shutil
from pathlib import Path

import pytest

import detr_yaml
from detr_yaml import DETR
from detr_yaml.data.demo import write_demo
from detr_yaml.experiments.variants import ideas_of, list_variants
from tests.helpers import write


def test_combinations_on_the_test_split_beside_another_tool(cli, tiny, trained):
    data = write_demo(Path("set"), train=8, val=3)
    shutil.copytree(write_demo(Path("other"), train=20, val=4) / "val", data / "test")
    write(data / "data.yaml", (data / "data.yaml").read_text() + "test: test/images")
    write("a.yaml", f"extends: {tiny}\nremove: [4]"), write("b.yaml", "box_loss: ciou")
    write(
        "yolo/predictions.json",
        json.dumps([{"image_id": 3, "file_name": "0003.jpg", "category_id": 3, "bbox": [9, 9, 30, 30], "score": 1}]),
    )
    settings = ["data=set", "epochs=1", "seeds=1", "split=test", "combine=true", "plots=false"]
    settings += [f"pretrained={trained[0].best}", "backbone_only=false"]
    printed = cli("ablate", tiny, "a.yaml", "b.yaml", "yolo/predictions.json", *settings).out
    result = json.loads(Path("runs/ablate/compare.json").read_text())
    assert [(each["name"], each["ideas"], each["split"]) for each in result["variants"]] == [
        ("tiny", [], "test"),
        ("a", ["a"], "test"),
        ("b", ["b"], "test"),
        ("a+b", ["a", "b"], "test"),
        ("yolo", None, "test"),
    ]
    assert result["settings"] == {"box_loss": ["giou", "giou", "ciou", "ciou", "-"]}
    assert (printed.count("✓"), "other images" in printed) == (4, False)
    both = DETR("runs/ablate/a+b/seed0/weights/best.pt")
    assert len(both.model.rows) == 8
    on_test, on_val = (both.val("set", split=split, plots=False)["map"] for split in ("test", "val"))
    assert on_val != result["variants"][3]["map"]["mean"] == on_test > 0.3
    assert result["variants"][0]["map"]["mean"] != on_test


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "would train just what tiny does"),
        ("replace: {0: [-1, 1, Conv, [16, 3, 2, None, 1]]}\ntrain: {box_loss: GIoU, class_loss: mal}", [], "just what"),
        ("train: {cls_cost: 2}", [], "just what"),
        ("train: {lr0: 0.01}", ["lr0=0.1"], "lr0 is given for all models, as 0.1, which would override v's 0.01"),
        ("train: {seed: 5}", [], "its own seed"),
        ("train: {box_loss: nonsense}", [], "unknown name 'nonsense'"),
        ("remove: [4]", ["split=test"], "has no test split"),
    ],
)
def test_ablate_refuses_before_training(cli, tiny, shapes, text, options, message):
    assert (
        message
        in cli("ablate", tiny, write("v.yaml", f"extends: {tiny}\n{text}"), f"data={shapes}", *options, status=2).err
    )
    assert not Path("runs").exists()


def test_a_recipe_neither_overrides_a_variant_nor_edits_rows(cli, tiny, shapes):
    variant = write("v.yaml", f"extends: {tiny}\nremove: [4]\ntrain: {{box_loss: ciou}}")
    for recipe, message in (("box_loss: siou", "differ in box_loss"), ("swap: RepC3:C2f", "`swap` belongs to a model")):
        words = (tiny, variant, write("r.yaml", recipe), f"data={shapes}", "combine=true")
        assert message in cli("ablate", *words, status=2).err


def test_one_runs_best_and_last_weights_are_two_rows(train, shapes):
    run = train()
    folders = [DETR(weights).val(shapes, plots=False).save_dir for weights in (run.best, run.last)]
    assert [each["name"] for each in detr_yaml.compare(*folders)["variants"]] == ["tiny", "tiny-last"]


def test_val_folders_are_rows_and_group_by_seed(train, shapes, trained):
    runs = [train(seed=seed, epochs=1, pretrained=trained[0].best) for seed in (0, 1)]
    ours = [DETR(run.best).val(shapes, plots=False).save_dir for run in runs]
    theirs = [detr_yaml.val(folder / "predictions.json", shapes, name="yolo", plots=False).save_dir for folder in ours]
    elsewhere = DETR(runs[0].best).val(shapes, split="train", plots=False).save_dir
    variants = detr_yaml.compare(*(run.folder for run in runs), *ours, *theirs, elsewhere)["variants"]
    assert [(each["name"], each["seeds"]) for each in variants] == [
        ("tiny", [0, 1]),
        ("tiny-2", [0, 1]),
        ("yolo", [None, None]),
        ("tiny-3", [0]),
    ]
    assert variants[0]["map"] == variants[1]["map"] == variants[2]["map"] != variants[3]["map"]
    assert 0.3 < min(variants[1]["map"]["values"]) < max(variants[1]["map"]["values"])
    assert [each["verdict"] for each in variants[2:]] == ["no clear difference", "no verdict: scored on other images"]
    assert variants[0]["fps"] == 1000 / variants[0]["latency_ms"]


def test_chosen_columns_ap50_by_class_and_another_tools_costs(trained, cli):
    run, data = trained
    predictions = DETR(run.best).val(data, plots=False).save_dir / "predictions.json"
    cli("val", predictions, f"data={data}", "name=yolo", "plots=false", "parameters=2.6e6", "gflops=6.5", "fps=125")
    printed = cli("compare", run.folder, "runs/yolo", "columns=ap50,params,GFLOPs,fps").out
    heading, _, yolo = (line.split() for line in printed.splitlines()[:3])
    assert heading == ["model", "AP50", "params", "(M)", "GFLOPs", "FPS"] and yolo[2:] == ["2.60", "6.50", "125.0"]
    assert "AP50 by class" in printed and "but for yolo, whose figure was given" in printed
    assert "choose from" in cli("compare", run.folder, "runs/yolo", "columns=speed", status=2).err


def test_every_idea_of_a_chain_has_its_tick(tiny, shapes):
    for name, base, edit in (
        ("a", tiny, "remove: [4]"),
        ("b", "a.yaml", "swap: {RepC3: C2f}"),
        ("c", "b.yaml", "train: {box_loss: ciou}"),
    ):
        write(f"{name}.yaml", f"extends: {base}\n{edit}")
    variants = list_variants([str(tiny), "a.yaml", "c.yaml"], combine=False)
    ideas = ideas_of({variant: variant.request({"data": str(shapes)}) for variant in variants})
    assert ideas == {"tiny": [], "a": ["a"], "c": ["a", "b", "c"]}


def test_info_compares_any_number_of_models(tiny, cli):
    write("a.yaml", f"extends: {tiny}\nswap: {{3.branch2b: PConv}}"), write("b.yaml", f"extends: {tiny}\nremove: [4]")
    printed = cli("info", tiny, "a.yaml", "b.yaml").out
    assert "[branch2b=PConv]" in printed and "- tiny, + b" in printed
    assert [line.split()[0] for line in printed.split("\n\n")[-2].splitlines()] == ["model", "tiny", "a", "b"]
