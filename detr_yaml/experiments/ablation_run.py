"""One run of an ablation, begun or resumed. Its parent sends the order on standard input, and holds that open."""

import os
import pickle
import shutil
import sys
import threading

import torch

from detr_yaml.errors import UserError
from detr_yaml.options import TrainOptions
from detr_yaml.training.train import train
from detr_yaml.weights.source import ModelSource


def _end_with_parent() -> None:
    """An orphan would go on writing to the folder that the next `ablate` resumes."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    model, folder, values, neighbours = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(max(torch.get_num_threads() // neighbours, 1))
    try:
        options = TrainOptions.parse(values | {"project": folder.parent, "name": folder.name})
        if (last := folder / "weights" / "last.pt").is_file() and (folder / "results.csv").is_file():
            imports = ModelSource.open(model, options).spec.imports
            model, options = last, TrainOptions.parse({"resume": True, "device": options.device, "imports": imports})
        elif folder.exists():  # it ended within its first epoch, and its model file may have been mended since
            shutil.rmtree(folder)
        train(ModelSource.open(model, options), options)
    except UserError as error:
        sys.exit(f"error: {error}")
