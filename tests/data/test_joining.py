"""`data=a,b`."""

import json
import os

import pytest
import torch

import detr_yaml
from detr_yaml import DETR, UserError
from tests.helpers import stopped_and_resumed, write, write_image


def write_voc(folder, name, count):
    for number in range(count):
        write_image(f"{folder}/{number}.png", (80 + number, 60))
        box = "<bndbox><xmin>8</xmin><ymin>6</ymin><xmax>40</xmax><ymax>30</ymax></bndbox>"
        write(f"{folder}/{number}.xml", f"<annotation><object><name>{name}</name>{box}</object></annotation>")
    return folder


def test_a_second_batch_adds_a_class_and_is_held_out_too(shapes, train, cli, capsys):
    first = train(epochs=1)
    data = f"{shapes},{write_voc('batch', 'star', 20)}"
    run = train(first.best, data=[shapes, "batch"], epochs=1)
    assert "drops" not in capsys.readouterr().err
    assert list(DETR(run.best).names.values()) == ["circle", "square", "triangle", "star"]
    scored = json.loads(cli("val", run.best, f"data={data}", "--json").out)
    assert scored["classes"] == run.metrics["classes"] and scored["classes"][-1]["name"] == "star"
    splits = detr_yaml.check(data)["splits"]
    assert splits["val"]["images"] == scored["images"] == 16 + 6 + 20 - splits["train"]["images"]
    assert torch.load(run.best)["options"]["data"] == f"{shapes.name},batch"


def test_images_keep_their_sides_and_the_run_resumes_from_elsewhere(train, tiny):
    alone = train(data=write_voc("a", "cat", 20), epochs=1)
    stopped = stopped_and_resumed(train, tiny, resume=False, data=f"a,{write_voc('b', 'dog', 30)}", epochs=1)
    before, after = (set((run.folder / "holdout.txt").read_text().splitlines()) for run in (alone, stopped))
    assert before < after and all(f"{os.sep}b{os.sep}" in path for path in after - before)
    last = stopped.last.absolute()
    os.chdir("a")
    assert DETR(last).train(resume=True).finished


def test_classes_that_a_run_drops_are_named_first(train, capsys):
    first = train(epochs=1)
    train(first.best, data=write_voc("circles", "circle", 8), epochs=1)
    printed = capsys.readouterr().err
    assert "warning: this run drops 2 classes that the weights know: square, triangle" in printed


def test_numbers_are_not_joined_with_names(shapes):
    write_image("numbers/a.png")
    write("numbers/a.txt", "0 0.5 0.5 0.2 0.2")
    with pytest.raises(UserError, match="the classes of numbers have only numbers"):
        detr_yaml.check(f"{shapes},numbers")
    with pytest.raises(UserError, match="no such file or folder: nowhere"):
        detr_yaml.check(f"{shapes},nowhere")
    assert detr_yaml.check(write_voc("one, with a comma", "cat", 3))["images"] == 3
