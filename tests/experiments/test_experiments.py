import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
from scipy import stats

from detr_yaml import DETR, compare
from detr_yaml.experiments.compare import difference
from detr_yaml.graph import registry
from detr_yaml.training import job
from tests.helpers import TINY, job_of, write, write_blocks


@pytest.mark.parametrize(
    ("counts", "spreads"), [((3, 3), (1, 1)), ((3, 3), (1, 2)), ((5, 3), (1, 1)), ((10, 10), (3, 1))]
)
def test_the_interval_covers_at_its_stated_rate(counts, spreads):
    random = np.random.default_rng(0)
    draws = [
        difference(*(random.normal(mean, spread, count) for mean, spread, count in zip((0.7, 0), spreads, counts)))
        for _ in range(3000)
    ]
    assert 0.935 <= np.mean([draw.low <= 0.7 <= draw.high for draw in draws]) <= 0.975


def test_the_interval_is_welchs_and_one_seed_gives_no_verdict():
    variant, baseline = [0.52, 0.55, 0.53], [0.41, 0.40, 0.44, 0.43]
    assert difference(variant, baseline)[1:] == pytest.approx(
        stats.ttest_ind(variant, baseline, equal_var=False).confidence_interval()
    )
    assert [difference(*pair).verdict for pair in ((variant, baseline), (baseline, variant), (variant, variant))] == [
        "better",
        "worse",
        "no clear difference",
    ]
    assert difference([0.9], baseline).verdict.startswith("no verdict")


@pytest.fixture
def fake_run(trained):
    def make(name, seed, ap, model="tiny", lr0="0.001"):
        folder = Path(
            shutil.copytree(trained[0].folder, f"runs/{name}", ignore=shutil.ignore_patterns("weights", "*.jpg"))
        )
        identity = json.loads((folder / "identity.json").read_text())
        identity["parts"] |= {"seed": seed, "lr0": lr0}
        write(folder / "identity.json", json.dumps(identity))
        write(
            folder / "metrics.json",
            json.dumps(json.loads((folder / "metrics.json").read_text()) | {"map": ap, "model": model}),
        )
        return folder

    return make


def test_runs_that_differ_only_by_seed_show_no_difference(fake_run):
    result = compare(*(fake_run(seed, seed, ap) for seed, ap in enumerate([0.3, 0.4, 0.5])))
    [variant] = result["variants"]
    assert variant["verdict"].startswith("no difference")
    assert (variant["map"]["mean"], variant["map"]["deviation"], result["settings"]) == (
        pytest.approx(0.4),
        pytest.approx(0.1),
        {},
    )


def test_differing_settings_are_shown_and_names_stay_text(cli, fake_run):
    name = "=a_b,<i>|50%"
    runs = [fake_run(f"a{n}", n, 0.3 + n / 100) for n in range(3)] + [
        fake_run(f"b{n}", n, 0.5 + n / 100, name, "0.5") for n in range(3)
    ]
    said = cli("compare", *runs).out
    texts = {path.suffix: path.read_text("utf-8") for path in Path("runs/compare").iterdir() if path.suffix != ".png"}
    assert all(part in said for part in ("+0.200 [+0.177, +0.223]", "better", "lr0"))
    assert list(csv.DictReader(texts[".csv"].splitlines()))[1]["model"] == f"'{name}"
    assert r"=a\_b,\textless{}i\textgreater{}\textbar{}50\%" in texts[".tex"]
    assert r"\|50%" in texts[".md"]
    assert "<i>" not in texts[".html"]
    assert texts[".html"].count('src="data:image/png') == texts[".html"].count("src=") == 2


@pytest.fixture
def ablation(tiny, shapes):
    variant = write("plain.yaml", f"extends: {tiny}\nremove: [4]")
    return ["ablate", tiny, variant, f"data={shapes}", "epochs=2", "seeds=2", "plots=false"]


def test_a_typo_fails_before_any_training(cli, ablation):
    write("typo.yaml", "extends: plain.yaml\nswap: {RepC3: C2g}")
    assert "did you mean C2f" in cli(*ablation, "typo.yaml", status=2).err
    assert not Path("runs").exists()


def test_a_killed_ablation_continues_without_repeating_a_run(cli, ablation):
    with subprocess.Popen(
        [sys.executable, "-m", "detr_yaml", *map(str, ablation)], stderr=subprocess.PIPE, text=True
    ) as process:
        assert any("plain, seed 0: AP" in line for line in process.stderr)
        children = psutil.Process(process.pid).children()
        process.kill()
    assert not psutil.wait_procs(children, timeout=15)[1]
    assert not Path("runs/ablate/plain/seed1/metrics.json").exists()  # it was killed with work still to do
    before = {path: path.stat().st_mtime_ns for path in Path("runs/ablate").glob("*/seed0/weights/*")}
    assert "epochs=3 differs" in cli(*ablation[:4], "epochs=3", "plots=false", status=2).err
    printed = cli(*ablation, "--json")
    assert "2 have finished already" in printed.err
    assert [(variant["name"], variant["seeds"]) for variant in json.loads(printed.out)["variants"]] == [
        ("tiny", [0, 1]),
        ("plain", [0, 1]),
    ]
    assert len(before) == 4
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_one_runs_crash_spares_the_others(cli, tiny, shapes, trained):
    write(
        "mine.py",
        "import os, torch\nclass Crash(torch.nn.Module):\n    def forward(self, x):\n        return os._exit(9) if self.training and len(x) > 2 else x",
    )
    write("crash.yaml", f"extends: {tiny}\nimports: [mine.py]\ninsert_after: {{3: [-1, 1, Crash, []]}}")
    printed = cli(
        "ablate",
        tiny,
        "crash.yaml",
        f"data={shapes}",
        f"pretrained={trained[0].best}",
        "epochs=1",
        "seeds=1",
        "device=cpu,cpu",
        status=2,
    )
    assert "crash, seed 0: it ended with status 9" in printed.err
    assert "no verdict" in printed.out


def test_info_shows_only_the_rows_that_differ(cli, tiny):
    write(
        "b.yaml",
        f"extends: {tiny}\ninsert_after: {{1: [-1, 1, CBAM, []]}}\nreplace: {{0: [-1, 1, Conv, [16, 3, 2, None, 1]], 6: [[2, -1], 1, Concat, []]}}",
    )
    result = json.loads(cli("info", tiny, "b.yaml", "--json").out)
    first, second = result["models"]
    assert [(row["change"], row["index"], row["module"]) for row in result["rows"]] == [
        ("+", 2, "CBAM"),
        ("-", 6, "Concat"),
        ("+", 7, "Concat"),
    ]
    assert second["parameters"] - first["parameters"] == 32 * 33 + 98
    assert "no row differs" in cli("info", tiny, tiny).out


def test_profile(cli, tiny):
    rows = json.loads(cli("info", tiny, "--profile", "amp=false", "--json").out)["rows"]
    assert rows[0]["output_mb"] == 16 * 48 * 48 * 4 / 1e6
    assert rows[0]["saved_mb"] == pytest.approx((3 * 96 * 96 + 2 * 16 * 48 * 48) * 4 / 1e6, rel=0.01)
    assert all(row["ms"] > 0 for row in rows)


@pytest.mark.parametrize(("model", "nodes"), [("rtdetr-r18", 27), ("rtdetr-timm-resnet18", 24), ("detr-r50", 10)])
def test_a_drawing_has_a_box_for_each_row_and_none_overlap(cli, model, nodes):
    cli("info", model, "imgsz=128", "--draw", "graph.svg")
    boxes = [element for element in ElementTree.parse("graph.svg").getroot() if element.get("rx") == "6"]
    assert len({(box.get("x"), box.get("y")) for box in boxes}) == nodes


def test_tensorboard(tiny, shapes):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = DETR(tiny).train(data=shapes, epochs=2, plots=False, tensorboard=True)
    assert [event.step for event in events.EventAccumulator(str(run.folder)).Reload().Scalars("metrics/mAP50")] == [
        1,
        2,
    ]


MARKING = "import os, torch\nos.makedirs('ran', exist_ok=True)\nclass Gain(torch.nn.Module):\n    def forward(self, x):\n        return x * {}"


def test_runs_whose_drop_in_code_differs_are_apart_and_none_of_it_is_run(cli, train, tmp_path):
    for gain in (2, 3):
        write(f"{gain}/gain.py", MARKING.format(gain))
        train(write(f"{gain}/m.yaml", "imports: [gain.py]\n" + TINY.replace("AIFI, [64, 4]", "Gain, []")), epochs=1)
    Path("ran").rmdir()
    registry._load.cache_clear()
    result = json.loads(cli("compare", "runs", "--json").out)
    assert list(result["settings"]) == ["drop-in code"]
    assert [variant["latency_ms"] for variant in result["variants"]] == [None, None]
    assert not Path("ran").exists()
    assert str(tmp_path.parent) not in Path(result["folder"], "report.html").read_text("utf-8")
    timed = compare("runs/train", "runs/train2", imports="3/gain.py")["variants"]
    assert [variant["latency_ms"] is None for variant in timed] == [True, False]


def test_runs_from_different_checkpoints_are_apart(train, tmp_path):
    starts = [train(epochs=1, seed=seed, project="starts").best.absolute() for seed in (0, 1)]
    runs = [train(start, epochs=1, seed=seed).folder for seed, start in enumerate(starts)]
    runs.append(train(shutil.copy(starts[0], "renamed.pt"), epochs=1, seed=2).folder)
    result = compare(*runs)
    assert [variant["seeds"] for variant in result["variants"]] == [[0, 2], [1]]
    assert list(result["settings"]) == ["starting weights"]
    assert str(tmp_path.parent) not in Path(result["folder"], "report.html").read_text("utf-8")


def test_a_checkpoint_is_no_baseline_for_an_untrained_variant(cli, ablation, trained):
    message = cli("ablate", trained[0].best, *ablation[2:], status=2).err
    assert "start from different weights" in message
    assert f"pretrained={trained[0].best}" in message


def test_an_ablation_is_refused_once_its_data_has_changed(cli, tiny):
    command = ["ablate", tiny, write("b.yaml", f"extends: {tiny}\nremove: [4]"), "data=set", "epochs=1", "seeds=1"]
    train = DETR(tiny).train(data=write_blocks("set"), epochs=1, plots=False, project="runs/ablate/tiny", name="seed0")
    assert train.finished
    write("set/train/labels/0.txt", "0 .5 .5 .1 .1")
    assert "from another experiment: the training labels changed\n" in cli(*command, status=2).err


def test_neighbouring_runs_share_the_memory_for_their_caches(tiny, shapes, monkeypatch):
    monkeypatch.setattr(job, "memory_bytes", lambda: 6 * 16 * 160 * 160 * 3)
    jobs = [job_of(tiny, neighbours, data=shapes) for neighbours in (1, 2)]
    assert [each.cache for each in jobs] == [True, False]


def test_ablate_starts_from_the_whole_detector_where_a_warm_start_makes_that_fair(trained, tiny, cli):
    run, data = trained
    words = [f"data={data}", f"pretrained={run.best}", "epochs=1", "fraction=0.2", "seeds=1", "plots=false"]
    gated = write("gated.yaml", f"extends: {tiny}\ninsert_after: {{2: [-1, 1, C2f, [32]]}}")
    cli("ablate", tiny, gated, *words)
    for name in ("tiny", "gated"):
        assert json.loads(Path(f"runs/ablate/{name}/seed0/metrics.json").read_text())["map"] > 0.6 * run.metrics["map"]

    other_head = write("other.yaml", f"extends: {tiny}\nswap: {{RTDETRDecoder: DFINEDecoder}}")
    with mock.patch("detr_yaml.experiments.ablate._train_all", lambda runs, *_: [str(runs[0].variant.backbone_only)]):
        printed = cli("ablate", tiny, other_head, *words, "name=heads", status=2).err
    assert "every model gets only the weights of its backbone" in printed
    assert printed.split()[-1] == "True"
