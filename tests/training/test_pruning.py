import shutil
from pathlib import Path

import pytest
import torch

from detr_yaml import DETR, UserError
from detr_yaml.graph import build
from detr_yaml.training.pruning.cuts import Cutter
from tests.helpers import TINY, built, write


@pytest.fixture(autouse=True)
def short_fit(monkeypatch):
    monkeypatch.setattr("detr_yaml.training.warm_start.descent.MOST_STEPS", 100)


def test_a_pruned_model_is_an_ordinary_one(trained, cli):
    run, data = trained
    printed = cli("prune", run.best, f"data={data}", "flops=0.6")
    assert Path(printed.out.strip()) == Path("runs/prune/pruned.yaml")
    model = Path(shutil.move("runs/prune", "elsewhere")) / "pruned.yaml"
    assert 0.5 < DETR(model).info()["gflops"] / DETR(run.best).info()["gflops"] <= 0.6
    assert DETR(model).val(data=data, plots=False)["map"] > 0.7 * run.metrics["map"]
    assert DETR(model).export().is_file()

    printed = cli("train", model, f"data={data}", "epochs=1", "fraction=0.1", "plots=false").err
    assert "warm start" not in printed
    edit = write("edit.yaml", "extends: elsewhere/pruned.yaml\nswap: {RepC3: C2f}")
    assert "warm start: fitted to" in cli("train", edit, f"data={data}", "epochs=1", "fraction=0.1", "plots=false").err


def test_it_keeps_the_channels_and_blocks_that_matter(trained, train, monkeypatch):
    """The first half of a row's channels, and the second of its three blocks, are made to do nothing."""
    run, data = trained
    write("deep.yaml", TINY.replace("[64, BasicBlock, 1, 4]", "[64, BasicBlock, 3, 4]"))
    detector = DETR("deep.yaml", pretrained=run.best)
    detector.train(data=data, epochs=1, batch=8, plots=False)
    rows = detector.model.rows
    with torch.no_grad():
        rows[2].blocks[0].branch2a.conv.weight[:, :16] = rows[2].blocks[0].short.conv.conv.weight[:, :16] = 0
        for parameter in rows[3].blocks[1].branch2b.norm.parameters():
            parameter.zero_()
    monkeypatch.setattr("detr_yaml.training.warm_start.descent.MOST_STEPS", 0)
    smaller = TINY.replace("[32, 3, 2]", "[16, 3, 2]").replace("BasicBlock, 1, 4]", "BasicBlock, 2, 4]")
    options = {"pretrained": detector.save("deep.pt"), "lr0": 0, "epochs": 1}
    kept = DETR(train(write("smaller.yaml", smaller), **options).last).model.rows
    torch.testing.assert_close(kept[1].conv.weight, rows[1].conv.weight[16:])
    torch.testing.assert_close(
        kept[3].blocks[1].branch2b.conv.weight, rows[3].blocks[2].branch2b.conv.weight, atol=0.01, rtol=0
    )


@pytest.mark.parametrize("model", ["rtdetr-nano", "detr-r50", "dfine-n", "rtdetr-dla34-ida"])
def test_a_file_without_its_multipliers_builds_the_same_model_and_can_be_cut(model):
    graph = built(model, imgsz=256)
    cutter = Cutter(graph)
    shapes = [{name: value.shape for name, value in each.state_dict().items()} for each in (graph, build(cutter.spec))]
    assert shapes[0] == shapes[1]
    smaller = build(cutter.apply(cutter.choices()[1][:1]))
    assert sum(trace.flops for trace in smaller.traces) < sum(trace.flops for trace in graph.traces)


def test_what_is_refused(trained, tiny):
    run, data = trained
    with pytest.raises(UserError, match="needs data="):
        DETR(run.best).prune()
    with pytest.raises(UserError, match="has no weights"):
        DETR(tiny).prune(data)
    with pytest.raises(UserError, match=r"flops=0\.01 is out of reach"):
        DETR(run.best).prune(data, flops=0.01)
