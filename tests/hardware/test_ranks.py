import subprocess
import sys
from unittest import mock

import pytest
import torch

from detr_yaml import DETR, UserError
from detr_yaml.hardware import ranks
from tests.helpers import ROOT, TINY, write, write_still_model

RANK = """
import os, sys, torch
sys.path.insert(0, sys.argv[1])
from detr_yaml.data.loader import Batch
from detr_yaml.training import trainer
from detr_yaml.training.step import Step
from detr_yaml import DETR
from tests.helpers import random_targets

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(5)
# The second rank's two images have no boxes.
whole = Batch(torch.randint(256, (4, 96, 96, 3), dtype=torch.uint8), *random_targets([3, 0, 2, 0]), None)
own = Batch(*(part[rank::ranks] for part in whole[:4]), whole.normalizer.clone(), None)
terms = Step.loss_terms  # and it lacks a term that the first has
Step.loss_terms = lambda step, batch: ({"some": torch.zeros(())} if batch.mask.any() else {}) | terms(step, batch)
trainer.Loader.make = lambda *_: own
seen, update = {}, Step.update

def watch(step, schedule):
    seen.setdefault("gradient", step.gradient.clone())
    update(step, schedule)
    seen["weights"] = step.flat.weights

Step.update = watch
run = DETR("model.yaml").train(data=sys.argv[2], epochs=1, batch=4, amp=False, freeze_norm=True, plots=False, name=f"of{ranks}")
torch.save(seen | {"boxes": sum(entry["boxes"] for entry in run.metrics["classes"])}, f"{rank}of{ranks}.pt")
"""


def test_two_ranks_under_torchrun_act_as_one(shapes):
    write_still_model()
    script = [str(write("rank.py", RANK)), str(ROOT), str(shapes)]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for prefix in ([], launcher):
        subprocess.run([sys.executable, *prefix, *script], check=True, timeout=300)
    alone, first, second = (torch.load(f"{name}.pt") for name in ("0of1", "0of2", "1of2"))
    assert torch.equal(first["weights"], second["weights"])
    torch.testing.assert_close(first["gradient"], alone["gradient"], atol=1e-5, rtol=1e-3)
    assert first["boxes"] == alone["boxes"]


def test_several_devices_launch_themselves_and_count_each_image_once(trained):
    run, data = trained
    detector = DETR(run.best)
    result = detector.train(data=data, device="cpu,cpu", epochs=1, fraction=0.1, lr0=1e-5, plots=False, amp=False)
    assert abs(result.metrics["map"] - detector.val(data=data, amp=False, plots=False)["map"]) < 1e-4
    assert result.metrics["map50"] > 0.3


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        ("os.kill(os.getpid(), 9) if dist.get_rank() else None", "rank 1 was killed by signal 9"),
        ("1 / (1 - dist.get_rank())", "ZeroDivisionError"),
        ("1 / dist.get_rank()", "ZeroDivisionError"),
    ],
    ids=["a rank is killed", "a rank raises", "the leader raises"],
)
def test_when_one_rank_fails_its_error_is_printed_and_all_end(shapes, failure, said):
    write(
        "mine.py",
        f"import os, torch, torch.distributed as dist\nclass Bad(torch.nn.Module):\n    def forward(self, x):\n        if self.training and len(x) > 2:\n            {failure}\n        return x",
    )
    write("m.yaml", "imports: [mine.py]\n" + TINY.replace("AIFI, [64, 4]", "Bad, []"))
    command = [sys.executable, "-m", "detr_yaml", "train", "m.yaml", f"data={shapes}", "device=cpu,cpu", "batch=8"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)  # it waits for all who hold the pipes
    assert done.returncode
    assert said in done.stderr
    assert "gloo" not in done.stderr


def test_a_failing_rank_aborts_its_collectives_before_it_leaves(monkeypatch):
    """NCCL's `destroy_process_group` would otherwise wait for the peers."""
    calls = []
    monkeypatch.setattr(ranks, "dist", mock.Mock())
    ranks.dist.group.WORLD.abort = lambda: calls.append("abort")
    ranks.dist.destroy_process_group = lambda: calls.append("destroy")
    with pytest.raises(ZeroDivisionError), ranks.joined(torch.device("cuda", 0), ranks.Ranks(0, 2, 2)):
        raise ZeroDivisionError
    assert calls == ["abort", "destroy"]


def test_several_gpus_without_nccl_are_refused(monkeypatch):
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: False)
    with pytest.raises(UserError, match="needs NCCL"):
        ranks.check_backend(torch.device("cuda", 0))
