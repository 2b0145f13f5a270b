import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import psutil
import pytest
import torch

from detr_yaml import DETR, UserError
from detr_yaml.export.checking import check_export
from detr_yaml.export.command import ScoringData
from detr_yaml.graph.flops import FlopCounter
from detr_yaml.graph.reference import query_gap
from detr_yaml.hardware.device import Hardware
from detr_yaml.inference import exported as runtimes
from detr_yaml.inference.deploy import Deployed
from detr_yaml.inference.exported import ExportedRunner
from detr_yaml.options.commands import ExportOptions
from tests.helpers import CONFIGS, ROOT, TINY, built, distance, randomised, write

onnx = pytest.importorskip("onnx")


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return DETR(trained[0].best).export(project=tmp_path_factory.mktemp("export"))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
@torch.no_grad()
def test_deploying_is_exact_and_saves_work(path):
    graph = built(path, imgsz=(128, 160) if path.stem != "dfine-n" else (256, 288))
    images = torch.rand(1, graph.preprocessing.ch, *graph.preprocessing.imgsz)
    randomised(graph).train()
    for norm in (module for module in graph.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0  # statistics that fit, or every cell would end up alike
    graph(torch.rand(2, *images.shape[1:]))
    networks, outputs, flops = [Deployed(graph, fuse=False), Deployed(graph)], [], []
    for network in networks:
        with (counter := FlopCounter()).counting():
            outputs.append([part[0] for part in network(images)])
        flops.append(counter.flops)
    assert distance(*outputs) < 2e-3
    assert flops[1] < flops[0] or path.stem.startswith(("detr", "rfdetr"))  # they have no branches to fold


def test_the_onnx_file(exported):
    model = onnx.load(exported)
    metadata = json.loads({entry.key: entry.value for entry in model.metadata_props}["detr_yaml"])
    assert model.opset_import[0].version >= 17
    assert "LayerNormalization" in {node.op_type for node in model.graph.node}
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert (metadata["names"], metadata["imgsz"]) == (["circle", "square", "triangle"], 96)
    assert str(ROOT).encode() not in exported.read_bytes()


@pytest.mark.parametrize("format", ["onnx", "openvino", "torch"])
def test_val_and_predict_take_exported_files(cli, trained, exported, format):
    run, data = trained
    path = exported if format == "onnx" else cli("export", run.best, f"format={format}").out.strip()
    image, original, copy = data / "val/images/0001.jpg", DETR(run.best), DETR(path)
    torch.testing.assert_close(
        *(model.predict(image, amp=False)[0].boxes.data for model in (copy, original)), atol=1e-2, rtol=0
    )
    expected = original.val(data=data, amp=False, plots=False)["map"]
    assert json.loads(cli("val", path, f"data={data}", "amp=false", "plots=false", "--json").out)[
        "map"
    ] == pytest.approx(expected, abs=1e-3)
    assert "settled at export" in cli("predict", path, f"source={image}", "layers=1", status=2).err


def test_the_documented_example_runs_without_torch(trained, exported):
    code = re.search(r"```python\n(from predict import[^`]*)```", (ROOT / "docs/deploy.md").read_text("utf-8"))[1]
    shutil.copy(exported.with_name("predict.py"), "predict.py")
    shutil.copy(exported, "best.onnx")
    photograph = cv2.resize(cv2.imread(str(trained[1] / "val/images/0001.jpg")), (1500, 700))
    cv2.imwrite(
        "image.jpg", cv2.add(photograph, np.random.default_rng(0).integers(60, size=(700, 1500, 3), dtype=np.uint8))
    )
    code = f"import sys; sys.modules['torch'] = None\n{code}\nprint(boxes.tolist())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    expected = DETR(trained[0].best).predict("image.jpg", amp=False)[0].boxes.data.numpy()
    assert len(expected) and np.array(json.loads(done.stdout)) == pytest.approx(expected, abs=0.01), done.stderr


def test_opencv_runs_the_file_that_the_docs_name(trained):
    detector, image = DETR(trained[0].best), trained[1] / "val/images/0001.jpg"
    network = cv2.dnn.readNetFromONNX(str(detector.export(batch=1, opset=20)))
    network.setInput(cv2.dnn.blobFromImage(cv2.imread(str(image)), 1 / 255, (96, 96), swapRB=True))
    [result] = detector.predict(image, amp=False, conf=0.25)
    assert np.sort(network.forward("scores")[0])[::-1][: len(result)] == pytest.approx(result.conf, abs=1e-3)


def test_a_cuda_provider_that_does_not_load_is_named(exported, capsys):
    runner = runtimes.ExportedRunner(exported, Hardware(torch.device("cuda", 0)))
    assert runner.hardware.is_cpu and "CUDA provider did not load" in capsys.readouterr().err


def test_detr_exports_for_any_size():
    head = "  - [-1, 1, SinePosition, []]\n  - [[3, 4], 1, DETREncoder, [64, 4]]\n  - [[5, 4], 1, DETRDecoder, [nc, 10, 4, 2, 64]]"
    detector = DETR(
        write("detr.yaml", "keep_aspect: true\n" + TINY.partition("head:")[0] + "head:\n" + head), pretrained=False
    )
    image = torch.rand(3, 150, 100)
    found, expected = (
        model.predict(image, conf=0, amp=False)[0].boxes.data for model in (DETR(detector.export(layers=2)), detector)
    )
    assert distance([found], [expected]) < 1e-2


def test_an_export_that_differs_fails_and_leaves_nothing(trained):
    write(
        "mine.py",
        "import torch\nclass Sly(torch.nn.Module):\n    def forward(self, x):\n        return x.tanh() if torch.compiler.is_exporting() else x",
    )
    model = write(
        "m.yaml",
        f"extends: {trained[0].folder / 'model.yaml'}\nimports: [mine.py]\ninsert_after: {{3: [-1, 1, Sly, []]}}",
    )
    with pytest.raises(UserError, match="differs from PyTorch"):
        DETR(model).load(trained[0].best).export(format="torch")
    assert not Path("runs").exists()


def test_benchmark(cli, trained):
    run, data = trained
    result = json.loads(cli("benchmark", run.best, f"data={data}", "runtimes=pytorch", "amp=false", "--json").out)
    assert [row["layers"] for row in result["rows"]] == [2, 1]
    assert all(0 < row["median_ms"] <= row["p95_ms"] and row["map50"] > 0.3 for row in result["rows"])
    assert Path(result["folder"], "benchmark.png").is_file()


def test_added_levels_train_validate_and_export(tiny, shapes):
    head = "[[3, 1, Conv, [64, 3, 2]], [[1, 2, 3, 4], 1, RTDETRDecoder, [nc, 64, 20, 4, 4, 1, 64]]]"
    model = write("m.yaml", f"extends: {tiny}\nhead: {head}")
    detector = DETR(model)
    assert [shape.stride for shape in detector.model.traces[-1].inputs] == [4, 8, 16, 32]
    run = detector.train(data=shapes, epochs=1, plots=False, amp=False)
    copy = DETR(detector.export(format="torch"))
    assert copy.val(data=shapes, plots=False)["images"] == 6
    found, expected = (  # boxes, since any two APs would be alike after so little training
        model.predict(shapes / "val/images/0001.jpg", conf=0, amp=False)[0].boxes.data
        for model in (copy, DETR(run.best))
    )
    assert found.shape == (20, 6)
    assert distance([found], [expected]) < 1e-2


def test_one_right_query_repeated_is_no_match():
    expected = torch.rand(2, 50, 7)
    assert query_gap(expected.flip(1), expected) == 0
    assert query_gap(expected[:, :1].expand(-1, 50, -1), expected) > 0.1
    assert distance([expected[0, :1].expand(50, -1)], [expected[0]]) > 0.1


def test_a_program_names_no_folder(trained):
    with zipfile.ZipFile(DETR(trained[0].best).export(format="torch")) as program:
        content = b"".join(map(program.read, program.namelist()))
    assert not any(str(folder).encode() in content for folder in (ROOT, sys.prefix, trained[0].folder))


def test_onnx_runtime_is_told_not_to_report_before_it_is_imported(monkeypatch):
    seen = []
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(
        runtimes, "import_extra", lambda *_: seen.append(os.environ.get("ORT_DISABLE_TELEMETRY")) or mock.Mock()
    )
    runtimes.import_runtime("onnx")
    assert seen == ["1"]


def test_openvino_leaves_its_files_free_to_be_deleted(trained):
    path = DETR(trained[0].best).export(format="openvino")
    detector = DETR(path)
    assert len(detector.names) == 3
    assert not any(Path(mapped.path).name == "best.bin" for mapped in psutil.Process().memory_maps())


@pytest.mark.parametrize("options", [{"opset": 16, "batch": 4}, {"half": True}], ids=["opset 16 and a batch", "fp16"])
def test_other_kinds_lie_beside_the_first_and_score_alike(trained, exported, options):
    run, data = trained
    detector = DETR(run.best)
    path = detector.export(project=exported.parents[1], **options)
    model = onnx.load(path)
    assert (path.parent, path.name) == (exported.parent, "best_fp16.onnx" if "half" in options else "best_batch4.onnx")
    assert DETR(path).val(data, plots=False)["map"] == pytest.approx(
        DETR(exported).val(data, plots=False)["map"], abs=0.003
    )
    if "half" in options:
        assert path.stat().st_size < 0.7 * exported.stat().st_size
        assert {output.type.tensor_type.elem_type for output in model.graph.output} == {
            onnx.TensorProto.FLOAT,
            onnx.TensorProto.INT64,
        }
    else:
        assert (model.opset_import[0].version, model.graph.input[0].type.tensor_type.shape.dim[0].dim_value) == (16, 4)
        assert len(DETR(path).predict(data / "val/images", batch=7)) == 24


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_int8(cli, trained, format):
    run, data = trained
    printed = cli("export", run.best, "int8=true", f"data={data}", f"format={format}", "max_loss=0.05")
    before, after = map(float, re.search(r"AP ([\d.]+) -> ([\d.]+)", printed.err).groups())
    path = Path(printed.out.strip())
    assert DETR(path).val(data, amp=False, plots=False)["map"] == pytest.approx(after, abs=1e-3)
    assert before - 0.05 <= after != before
    assert (b"QuantizeLinear" if format == "onnx" else b"FakeQuantize") in path.read_bytes()


def test_a_lossy_export_is_refused_and_leaves_nothing(cli, trained, monkeypatch):
    run, data = trained
    assert "needs data=" in cli("export", run.best, "int8=true", status=2).err
    monkeypatch.setattr(ScoringData, "pictures", lambda self, split, count, batch: [torch.zeros(batch, 3, 96, 96)])
    message = cli("export", run.best, "int8=true", f"data={data}", status=2).err
    assert "convolutions alone" in message and "loses more than max_loss=0.01" in message
    assert not Path("runs").exists()


def test_one_wrong_detection_among_right_queries_fails_the_check(trained, exported, monkeypatch):
    graph, real = DETR(trained[0].best).model, ExportedRunner.run

    def blind_to_the_best(runner, images):
        corners, probabilities = real(runner, images)
        return corners, probabilities * (probabilities < probabilities.max().clamp(min=0.3))

    assert check_export(graph, exported, ExportOptions())[1] > 0
    monkeypatch.setattr(ExportedRunner, "run", blind_to_the_best)
    with pytest.raises(UserError, match="differs from PyTorch"):
        check_export(graph, exported, ExportOptions())


def test_fp16_is_checked_even_where_nothing_is_detected(tiny):
    detector = DETR(tiny, pretrained=False)
    path = detector.export(half=True, batch=1)
    with pytest.raises(UserError, match="differs from PyTorch"):
        check_export(DETR(tiny, pretrained=False).model, path, ExportOptions(half=True, batch=1))


def test_a_vit_with_rotary_positions_and_huge_values_exports_in_fp16():
    rows = TINY.replace("[-1, 1, Conv, [16, 3, 2]]", "[-1, 1, ViT, [eva02_tiny_patch14_224, [1]]]").replace(
        "imgsz: 96", "imgsz: 256"
    )
    for scale in (1, 1e6):
        detector = DETR(write("vit.yaml", rows.replace("Conv, [32, 3, 2]", "Conv, [32]")), pretrained=False)
        with torch.no_grad():
            next(
                module for module in detector.model.rows[0].modules() if isinstance(module, torch.nn.Conv2d)
            ).weight *= scale
        detector = DETR(detector.save("vit.pt"))
        assert detector.export(format="torch", half=True).is_file()
