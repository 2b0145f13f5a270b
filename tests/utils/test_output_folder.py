"""`exist_ok=true` removes our own earlier results, all of them, and nothing else."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from detr_yaml import DETR, UserError, check
from tests.helpers import contents, stopped_and_resumed, write, write_image


def test_a_run_in_the_data_sets_own_folder_deletes_no_image_and_adds_none(train, shapes):
    data = Path(shutil.copytree(shapes, "set", ignore=shutil.ignore_patterns(".detr-yaml")))
    for file in list(data.glob("val/*/*")):
        file.rename(data / "val" / f"val_{file.name}")
    write(data / "data.yaml", (data / "data.yaml").read_text().replace("val/images", "val"))
    shutil.rmtree(data / "val/images")
    before = contents(data)
    for _ in range(2):
        train(data=data, project=data, name="val", exist_ok=True, epochs=1, plots=True)
    assert contents(data).items() > before.items()
    assert check(data)["splits"]["val"]["images"] == 6


@pytest.mark.parametrize("use", ["model", "pretrained", "teacher"])
def test_weights_that_the_run_reads_are_never_replaced(train, use):
    first = train(epochs=1)
    before = contents(first.folder)
    with pytest.raises(UserError, match=r"best\.pt is an input of this command"):
        train(**{use: first.best}, exist_ok=True)
    assert contents(first.folder) == before


def test_resuming_under_its_own_name_keeps_the_best_weights(train, tiny):
    still = {"epochs": 3, "lr0": 0, "ema": 0, "freeze": 8}  # so that the first epoch stays the best
    run = stopped_and_resumed(train, tiny, resume=False, step=6, **still)
    best = run.best.read_bytes()
    resumed = DETR(run.last).train(resume=True, name="train", exist_ok=True)
    assert (resumed.finished, resumed.best.resolve(), resumed.best.read_bytes()) == (True, run.best.resolve(), best)


def test_predict_never_draws_over_its_source(cli, trained):
    before = write_image("photos/a.jpg").read_bytes()
    words = ["predict", trained[0].best, "source=photos", "project=.", "name=photos", "exist_ok=true"]
    assert "a.jpg is an input" in cli(*words, status=2).err
    cli(*words, "save=false", "--save_txt", "--save_crop", "conf=0")
    assert len(cli(*words, "save=false", "--save_txt").out.splitlines()) == 1  # the crops are no source
    assert Path("photos/a.jpg").read_bytes() == before


def test_a_file_of_the_users_is_not_replaced(cli, trained):
    write("mine/metrics.json", "mine")
    words = ["val", trained[0].best, f"data={trained[1]}", "project=.", "name=mine", "exist_ok=true"]
    assert "metrics.json was not written by detr-yaml" in cli(*words, status=2).err
    assert Path("mine/metrics.json").read_text() == "mine"


def test_all_earlier_results_go(cli, trained):
    def results(folder):
        return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("[!.]*")}

    write_image("a.jpg"), write_image("b.jpg")
    cli("predict", trained[0].best, "source=a.jpg", "conf=0", "--save_crop", "--save_txt", "--save_json")
    write("runs/predict/notes.txt", "mine")
    cli("predict", trained[0].best, "source=b.jpg", "exist_ok=true")
    assert results("runs/predict") == {"b.jpg", "notes.txt"}
    for options in ([], ["plots=false", "save_json=false", "name=val", "exist_ok=true"]):
        cli("val", trained[0].best, f"data={trained[1]}", *options)
    assert results("runs/val") == {"metrics.json", "images.csv"}


def test_a_listing_cannot_reach_outside_its_folder(cli, trained):
    words = ["predict", trained[0].best, f"source={write_image('a.jpg')}", "exist_ok=true"]
    cli(*words)
    write("runs/predict/.detr-yaml-predict", json.dumps("../../thesis.txt") + '\n"cut sh')
    thesis = write("thesis.txt", "mine")
    cli(*words)
    assert thesis.is_file()


def test_a_failed_export_leaves_the_good_file_and_a_later_one_clears_other_weights(trained, tiny, monkeypatch):
    def full_disk(source, target):
        target.write(source.read(1000))
        raise OSError(errno.ENOSPC, "No space left on device")

    detector = DETR(trained[0].best)
    path = detector.export(format="torch")
    before = contents(path.parent)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(shutil, "copyfileobj", full_disk)
        detector.export(format="torch", exist_ok=True)
    assert contents(path.parent) == before
    DETR(tiny, pretrained=False).export(format="torch", exist_ok=True)
    assert [file.name for file in path.parent.glob("*.pt2")] == ["tiny.pt2"]
