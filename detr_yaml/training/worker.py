"""A rank other than the first, started by `device=0,1`. Its parent sends the job on standard input."""

import logging
import os
import pickle
import sys

from detr_yaml.errors import UserError
from detr_yaml.hardware.ranks import READY, joined
from detr_yaml.log import log
from detr_yaml.training.train import train_as_rank

if __name__ == "__main__":
    device, rank, count, address, job = pickle.load(sys.stdin.buffer)
    log.setLevel(logging.ERROR)
    os.write(1, b"\n" + READY)
    os.dup2(2, 1)  # the parent listens no further
    try:
        with joined(device, rank, count, count, address) as ranks:
            train_as_rank(job, device, ranks)
    except UserError as error:
        sys.exit(f"rank {rank}: {error}")
