"""A split that lies in several files, and one list of classes for all splits."""

import json
from pathlib import Path

import pytest

from detr_yaml import UserError
from tests.data.test_readers import BOXES, YOLO, boxes_of, coco, load, voc
from tests.helpers import write, write_coco, write_image


def test_a_split_may_list_files_and_folders_of_any_format():
    for name in ("a.jpg", "b.jpg", "voc/c.jpg", "yolo/d.jpg"):
        write_image(f"set/{name}")
    coco("set/a.json")
    write_coco("set/b.json", [(7, "b.jpg")], [(7, 1, [40, 30, 32, 24])], [(1, "dog"), (2, "emu")])
    write("set/voc/c.xml", voc("c.jpg"))
    write("set/yolo/d.txt", YOLO)
    write("set/data.yaml", "names: [cat, dog]\ntrain: [a.json, b.json, voc, yolo]")
    dataset = load()
    samples = dataset.splits["train"].samples
    assert dataset.names == ["cat", "dog", "emu"] and not dataset.left_out
    assert boxes_of(dataset, "train") == [*BOXES, *BOXES, BOXES[1], *BOXES]
    assert (samples.ids, samples.counts().tolist()) == (["d", "a", "b", "c"], [2, 2, 1, 2])


def test_an_image_in_two_of_a_splits_files_is_refused():
    write_image("set/a.jpg")
    coco("set/a.json"), coco("set/b.json")
    write("set/data.yaml", "train: [a.json, b.json]")
    with pytest.raises(UserError, match=r"a\.jpg is labelled in two of the files of the train split"):
        load()


def test_a_second_coco_folder_is_reported(cli):
    for folder in ("set", "set/batch2"):
        write_image(f"{folder}/a.jpg")
        coco(f"{folder}/labels.json")
    [(reason, [file])] = json.loads(cli("check", "data=set", "--json").out)["left_out"].items()
    assert "COCO files of other folders" in reason and Path(file).parent.name == "batch2"


def test_a_class_has_one_number_in_train_and_val_though_val_lacks_another(cli, tiny):
    for name in ("train/a", "train/b", "val/c"):
        write_image(f"set/{name}.jpg")
        write(f"set/{name}.xml", voc() if "train" in name else voc().replace("cat", "dog").replace(">dog<", ">emu<", 1))
    assert "1 class: dog" in cli("train", tiny, "data=set", "classes=1", "epochs=1", "plots=false").err
    scores = json.loads(cli("val", "runs/train/weights/last.pt", "data=set", "classes=1", "--json").out)
    assert [entry["name"] for entry in scores["classes"]] == ["dog"]
