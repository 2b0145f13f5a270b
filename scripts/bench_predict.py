"""Prediction latency beside Ultralytics and transformers: one network and one image, all taking turns in one process.

python scripts/bench_predict.py              image in, boxes out
python scripts/bench_predict.py --size rfdetr-nano --imgsz 384     beside the rfdetr package
python scripts/bench_predict.py --exported   each one's ONNX file on ONNX Runtime and on OpenVINO
python scripts/bench_predict.py --models     the bundled models, in PyTorch and on ONNX Runtime
python scripts/bench_predict.py --script     an export's predict.py, beside `predict` on the same file
python scripts/bench_predict.py --int8       INT8 exports, beside fp32 ones and Ultralytics'
"""

import argparse
import contextlib
import functools
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import peers
import torch

from detr_yaml import DETR
from detr_yaml.inference.exported import import_runtime, openvino_core
from detr_yaml.inference.timing import time_in_turn
from detr_yaml.report.text import table
from detr_yaml.utils.torch_private import cpu_has_bf16

MODELS = ("dfine-s", "dfine-n", "dfine-m", "rtdetr-nano", "rtdetr-r18", "rtdetr-dinov2-s")


def report(title, calls, in_turn=True):
    groups = [list(calls.values())] if in_turn else [[call] for call in calls.values()]
    times = [own for group in groups for own in time_in_turn(group, seconds=2, fewest=20)]
    medians = list(map(np.median, times))
    best = min((median for name, median in zip(calls, medians) if name.startswith("detr-yaml")), default=medians[0])
    rows = [
        [name, f"{median:.1f}", f"{np.percentile(own, 95):.1f}", f"{median / best:.2f}"]
        for name, median, own in zip(calls, medians, times)
    ]
    print(table([[title, "median ms", "p95 ms", "it / ours"], *rows], "<>>>"), end="\n\n", flush=True)


def ultralytics_call(model, image, imgsz, device="cpu"):
    threads = torch.get_num_threads()
    call = functools.partial(model.predict, image, imgsz=imgsz, device=device, verbose=False)
    call()
    torch.set_num_threads(threads)  # it has just given one up
    return call


def varied(model):
    """Exporters merge equal tensors and drop products with zeros, which trained weights would not allow."""
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return model


def rfdetr_calls(image, imgsz, device):
    from rfdetr import RFDETRNano

    calls = {}
    for dtype in ("float32", "float16") if device == "cuda" else ("float32",):
        model = RFDETRNano(pretrain_weights=None, resolution=imgsz, device=device)
        model.inference(dtype=dtype, compile_backend="torchscript" if hasattr(torch.jit, "trace") else "inductor")
        calls[f"rfdetr optimised, {dtype}"] = functools.partial(model.predict, image, include_source_image=False)
    return calls


def as_if_trained(name, imgsz):
    detector = DETR(name, pretrained=False, imgsz=imgsz)
    varied(detector.model).load_state_dict(detector.model.state_dict())
    return detector


def end_to_end(size, imgsz, device, folder):
    from transformers import RTDetrImageProcessor

    image = peers.photo(np.random.default_rng(0))
    variants = {"detr-yaml": {}, "detr-yaml amp=false": {"amp": False}}
    variants |= {"detr-yaml captured": {"kernels": True, "cuda_graph": True}} if device == "cuda" else {}
    variants |= {"detr-yaml captured, amp=false": {"cuda_graph": True, "amp": False}} if device == "cuda" else {}
    calls = {
        name: functools.partial(
            DETR(peers.our_name(size), pretrained=False, imgsz=imgsz).predict, image, device=device, **settings
        )
        for name, settings in variants.items()
    }
    if size == "rfdetr-nano":
        report(f"{size} at {imgsz} on {device}", calls | rfdetr_calls(image, imgsz, device))
        return
    if not size.startswith("dfine"):
        calls["ultralytics"] = ultralytics_call(peers.ultralytics_model(size, folder), image, imgsz, device)
    processor = RTDetrImageProcessor(size={"height": imgsz, "width": imgsz})

    def run(model, layout, tuned):
        pixels = processor(image, return_tensors="pt")["pixel_values"].to(device, memory_format=layout)
        with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=tuned):
            return processor.post_process_object_detection(model(pixels), 0.25, [image.shape[:2]])[0]["boxes"].cpu()

    layouts = {"transformers": torch.contiguous_format, "transformers tuned": torch.channels_last}
    if device == "cpu" and not cpu_has_bf16():  # it would be emulated
        del layouts["transformers tuned"], calls["detr-yaml amp=false"]
    for name, layout in layouts.items():
        model = peers.transformers_model(size).eval().to(device, memory_format=layout)
        calls[name] = functools.partial(run, model, layout, "tuned" in name)
    report(f"{size} at {imgsz} on {device}", calls)


def exported(size, imgsz, folder):
    threads, images = torch.get_num_threads(), np.random.default_rng(0).random((1, 3, imgsz, imgsz), np.float32)
    runtime, openvino = import_runtime("onnx"), openvino_core()

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = varied(peers.transformers_model(size))

        def forward(self, images):
            output = self.model(images)
            return output.logits, output.pred_boxes

    ours, theirs = as_if_trained(peers.our_name(size), imgsz), peers.ultralytics_model(size, folder)
    varied(theirs.model)
    files = {
        "detr-yaml": ours.export(project=folder),
        "ultralytics": theirs.export(format="onnx", imgsz=imgsz, simplify=False),
    }
    files["transformers"] = Path(folder, "transformers.onnx")
    torch.onnx.export(Plain().eval(), (torch.from_numpy(images),), files["transformers"], verbose=False)
    torch.set_num_threads(threads)

    settings = runtime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = {name: runtime.InferenceSession(str(file), settings) for name, file in files.items()}
    report(
        "ONNX Runtime",
        {name: functools.partial(s.run, None, {s.get_inputs()[0].name: images}) for name, s in sessions.items()},
    )
    for precision in ("default", "f32"):
        hints = {"INFERENCE_NUM_THREADS": threads} | (
            {} if precision == "default" else {"INFERENCE_PRECISION_HINT": precision}
        )
        calls = {}
        for name, file in files.items():
            model = openvino.read_model(file)
            model.reshape(images.shape)  # the peers' files have a fixed batch
            calls[name] = functools.partial(openvino.compile_model(model, "CPU", hints), images)
        report(f"OpenVINO, {precision} precision", calls)


def models(imgsz, folder):
    image, detectors = peers.photo(np.random.default_rng(0)), {}
    for name in MODELS:
        saved = as_if_trained(name, imgsz).save(Path(folder, f"{name}.pt"))
        detectors[name] = DETR(saved), DETR(DETR(saved).export(project=folder))
    for title, index, amp in (("PyTorch, fp32", 0, False), ("PyTorch", 0, True), ("ONNX Runtime", 1, False)):
        report(
            title, {name: functools.partial(pair[index].predict, image, amp=amp) for name, pair in detectors.items()}
        )


def script(folder):
    random = np.random.default_rng(0)
    cv2.imwrite("small.jpg", peers.photo(random))
    cv2.imwrite("large.jpg", peers.photo(random, 4000, 3000))
    cv2.imwrite("tiled.jpg", peers.photo(random, 1600, 1200))
    cv2.imwrite("deep.png", peers.photo(random, 1280, 960).astype(np.uint16) * 16)
    settings = {"small.jpg": "", "large.jpg": "", "tiled.jpg": "tile: 480", "deep.png": "pixel_range: [0, 4095]"}
    for image, setting in settings.items():
        Path("model.yaml").write_text(f"extends: rtdetr-nano.yaml\n{setting}\n")
        exported = Path(as_if_trained("model.yaml", 320).export(project=folder))
        predictor = runpy.run_path(str(exported.with_name("predict.py")))["Predictor"](exported)
        calls = {"detr-yaml predict": DETR(exported).predict, "predict.py": predictor}
        # One after the other, since the script's idle threads spin on, and would slow the next call.
        report(image, {name: functools.partial(call, image) for name, call in calls.items()}, in_turn=False)


def int8(size, imgsz, folder):
    """Speed alone: the weights are random."""
    from ultralytics import RTDETR

    image, calls = peers.photo(np.random.default_rng(0)), {}
    data = str(peers.write_dataset(Path(folder, "data"), images=16, boxes=7))
    ours, theirs = as_if_trained(peers.our_name(size), imgsz), peers.ultralytics_model(size, folder)
    for runtime in ("openvino", "onnx"):
        for precision, options in (("int8", {"int8": True, "data": data, "max_loss": 1}), ("fp32", {})):
            detector = DETR(ours.export(format=runtime, project=folder, **options))
            calls[f"detr-yaml {runtime} {precision}"] = functools.partial(detector.predict, image, amp=False)
    calls["ultralytics predict"] = ultralytics_call(theirs, image, imgsz)
    varied(theirs.model)
    threads = torch.get_num_threads()
    quantised = RTDETR(theirs.export(format="openvino", int8=True, data=data, imgsz=imgsz))
    torch.set_num_threads(threads)
    core = openvino_core()  # in fp32 where it is not INT8, as ours is here
    core.set_property("CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    with mock.patch("openvino.Core", lambda: core):
        calls["ultralytics openvino int8"] = ultralytics_call(quantised, image, imgsz)
    report(f"{size} at {imgsz}", calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="r18", choices=["r18", "r50", "dfine-s", "rfdetr-nano"])
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--exported", action="store_true")
    parser.add_argument("--models", action="store_true")
    parser.add_argument("--script", action="store_true")
    parser.add_argument("--int8", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # Ultralytics exports to where it runs
        if arguments.exported:
            exported(arguments.size, arguments.imgsz, folder)
        elif arguments.models:
            models(arguments.imgsz, folder)
        elif arguments.script:
            script(folder)
        elif arguments.int8:
            int8(arguments.size, arguments.imgsz, folder)
        else:
            end_to_end(arguments.size, arguments.imgsz, arguments.device, folder)


if __name__ == "__main__":
    main()
