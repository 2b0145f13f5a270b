"""Each release stopped these runs at step 3 of 6, and 0.3.0 predicted boxes.json. They must never be written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from detr_yaml import DETR
from tests.helpers import contents, tensors_of, write, write_blocks

RELEASED = Path(__file__).with_name("released")
BOXES = json.loads((RELEASED / "boxes.json").read_text())


@pytest.mark.parametrize("run", BOXES)
def test_it_predicts_the_boxes_that_it_did(run):
    image = write_blocks("blocks") / "val/images/1.png"
    found = DETR(RELEASED / run / "weights/last.pt").predict(image, conf=0, amp=False)[0].boxes.data
    torch.testing.assert_close(found, torch.tensor(BOXES[run]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("run", BOXES)
def test_its_unfinished_run_finishes_with_its_own_settings(run, cli):
    write_blocks("blocks")
    last = Path(shutil.copytree(RELEASED / run, "old")) / "weights/last.pt"
    start, stored = tensors_of(last), torch.load(last)["options"]
    assert "mixup=0.5 differs" in cli("train", last, "resume=true", "mixup=0.5", status=2).err
    resumed = DETR(last).train(resume=True)
    end, finished = tensors_of(resumed.last), torch.load(resumed.last)
    assert (resumed.finished, finished["step"]) == (True, 6)
    assert all(finished["options"][name] == stored[name] for name in ("lr0", "optimizer", "accumulate", "epochs"))
    assert len((resumed.folder / "results.csv").read_text().splitlines()) == 4
    assert 0 < (end["5.conv.weight"] - start["5.conv.weight"]).norm() < 0.1 * start["5.conv.weight"].norm()
    assert resumed.box.maps.shape == (len(finished["names"]),)


def test_edited_labels_are_still_noticed(cli):
    write(write_blocks("blocks") / "train/labels/0.txt", "1 .5 .5 .1 .1")
    for run in BOXES:
        last = Path(shutil.copytree(RELEASED / run, run)) / "weights/last.pt"
        assert "the training labels changed" in cli("train", last, "resume=true", status=2).err


def test_a_folder_that_does_not_say_whose_it_is_is_left_alone():
    write_blocks("blocks")
    before = contents(shutil.copytree(RELEASED / "format_1/muon", "old"))
    assert DETR("old/weights/last.pt").train(resume=True).folder == Path("runs/muon")
    assert contents("old") == before


def test_format_3_brings_its_chosen_classes():
    metrics = DETR(RELEASED / "format_3/muon/weights/last.pt").val(write_blocks("blocks"), split="train", plots=False)
    lines = [line for file in Path("blocks/train/labels").iterdir() for line in file.read_text().splitlines()]
    assert metrics["classes"][0]["boxes"] == sum(line.startswith("0") for line in lines) < len(lines)
