"""Export every file in cfg/ to ONNX. `export` runs each against PyTorch, and raises if they differ."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from detr_yaml.config import load_spec
from detr_yaml.export.command import export
from detr_yaml.graph.reference import with_seeded_weights
from detr_yaml.options.commands import ExportOptions

FILES = sorted((Path(__file__).parents[1] / "cfg").glob("*.yaml"))


def check(file):
    torch.set_num_threads(1)
    graph = with_seeded_weights(load_spec(file).with_preprocessing(imgsz=288 if file.stem == "dfine-n" else 160))
    with tempfile.TemporaryDirectory() as folder:
        export(graph, file.stem, ExportOptions(project=folder))


if __name__ == "__main__":
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(check, FILES))
    print(f"exported all {len(FILES)} files")
