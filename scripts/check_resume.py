"""Kill a run with SIGKILL at random moments, resume it each time, and compare its weights with an unbroken run's."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from detr_yaml.data.demo import write_demo

KILLS = 20


def main():
    with tempfile.TemporaryDirectory() as folder:
        train = [sys.executable, "-m", "detr_yaml", "train"]
        data = write_demo(Path(folder, "data"), train=8, val=4)
        start = [
            *train,
            "rtdetr-nano",
            f"data={data}",
            "imgsz=96",
            "batch=4",
            "epochs=80",
            "plots=false",
            f"project={folder}",
        ]
        subprocess.run([*start, "name=whole"], check=True, capture_output=True)
        rows = Path(folder, "whole/results.csv").read_text().splitlines()
        epoch_seconds = (float(rows[-1].split(",")[1]) - float(rows[1].split(",")[1])) / (len(rows) - 2)

        last, command, killed = Path(folder, "killed/weights/last.pt"), [*start, "name=killed"], 0
        for _ in range(KILLS):
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
                any(line.startswith(("training", "resuming")) for line in process.stderr)
                while not last.exists():
                    time.sleep(0.01)
                time.sleep(random.uniform(0, 5 * epoch_seconds))  # in a step, a validation or a save
                killed += process.poll() is None
                process.kill()
            print(f"killed; the checkpoint is at step {torch.load(last, weights_only=True)['step']}")
            command = [*train, str(last), "resume=true"]
        subprocess.run(command, check=True, capture_output=True)

        def tensors(run):
            files = (Path(folder, run, "weights", name) for name in ("best.pt", "last.pt"))
            return [
                t
                for file in files
                for row in torch.load(file, weights_only=True)["rows"]
                for t in row["tensors"].values()
            ]

        same = all(map(torch.equal, tensors("whole"), tensors("killed")))
    print(f"killed {killed} times: the weights are {'bit-identical' if same else 'DIFFERENT'}")
    sys.exit(not same or killed < KILLS)


if __name__ == "__main__":
    main()
