"""Layouts that could be misread, and the account of every file."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detr_yaml import UserError, check
from detr_yaml.options.commands import TrainOptions
from detr_yaml.training.splits import load_data
from detr_yaml.utils.classes import match_classes
from tests.data.test_readers import BOXES, NAMES, YOLO, boxes_of, coco, lay_out, load, voc, yolo
from tests.helpers import write, write_coco


def files_of(dataset, split):
    return [os.path.relpath(path, "set") for path in dataset.splits[split].samples.paths]


def left_out(dataset):
    return sorted(os.path.relpath(path, "set") for paths in dataset.left_out.values() for path in paths)


def test_the_named_file_is_the_one_trained_on(capsys):
    for name in ("cleaned", "train", "val"):
        lay_out({f"images/{name}.jpg": None})
        coco(f"set/annotations/{name}.json", f"{name}.jpg")
    data = load_data(TrainOptions(data="set/annotations/cleaned.json"))
    assert [Path(split.samples.paths[0]).stem for split in (data.train, data.val)] == ["cleaned", "val"]
    assert "annotations/cleaned.json" in capsys.readouterr().err


def test_folds_stay_together():
    for name in ("fold1_train", "fold1_val", "fold2_train", "fold2_val"):
        lay_out({f"{name}.jpg": None})
        coco(f"set/{name}.json", f"{name}.jpg")
    dataset = load("set/fold2_train.json")
    assert [files_of(dataset, split) for split in dataset.splits] == [["fold2_train.jpg"], ["fold2_val.jpg"]]


def test_digits_are_names_too():
    as_text, in_order = sorted(map(str, range(12))), list(map(str, range(12)))
    assert match_classes(as_text, in_order)[:4] == [0, 1, 10, 11]
    assert match_classes(as_text, in_order, offered_are_named=False)[:4] == [0, 1, 2, 3]


def test_labelme():
    def shape(kind, *points, **more):
        return {"label": "a", "shape_type": kind, "points": points, "group_id": None} | more

    shapes = [
        shape("rectangle", [48, 36], [16, 12]),
        shape("rotation", [2, 6], [7, 2], [12, 6], [7, 10]),
        shape("polygon", [50, 4], [60, 8], [54, 9], group_id=1),
        shape("polygon", [52, 15], [56, 15], [54, 20], group_id=1),
        shape("circle", [8, 38], [11, 42]),
        shape("point", [30, 44], label="tip"),
    ]
    document = json.dumps(
        {"version": "5", "shapes": shapes, "imagePath": "..\\gone\\b.png", "imageWidth": 80, "imageHeight": 60}
    )
    lay_out({"a.png": None, "a.json": document, "b.png": None, "renamed.json": document, "c.png": None})
    dataset = load()
    expected = [[16, 12, 48, 36], [2, 2, 12, 10], [50, 4, 60, 20], [3, 33, 13, 43]]
    assert boxes_of(dataset, "all") == [("a", box) for box in expected * 2]
    assert (dataset.format, dataset.names, files_of(dataset, "all")) == ("LabelMe", ["a"], ["a.png", "b.png", "c.png"])
    assert dataset.splits["all"].repairs == {"shapes of the kind point skipped": 2}


@pytest.mark.parametrize(
    ("files", "images", "boxes", "unused"),
    [
        ({"JPEGImages/0.jpg": None, "Previews/0.jpg": None, "Annotations/0.xml": voc()}, ["JPEGImages/0.jpg"], [2], ["Previews/0.jpg"]),
        ({"images/a.jpg": None, "images/b.jpg": None, "labels/a.txt": YOLO, "images/b.txt": YOLO, "labels/c.txt": YOLO}, ["images/a.jpg", "images/b.jpg"], [2, 2], ["labels/c.txt"]),
        ({"pos/0.jpg": None, "pos/0.xml": voc(), "neg/0.jpg": None}, ["pos/0.jpg", "neg/0.jpg"], [2, 0], []),
        ({"img/a.jpg": None, "img/README.txt": "hello", "annotations/a.txt": YOLO, "Classes.txt": "cat\ndog"}, ["img/a.jpg"], [2], []),
        ({"a.jpg": None, "a.xml": voc(), "a.txt": YOLO}, ["a.jpg"], [2], ["a.txt"]),
        ({"a.jpg": None, "b.jpg": None, "x.json": coco}, ["a.jpg"], [2], ["b.jpg"]),
        ({"x/a.jpg": None, "x/a.txt": YOLO, "data.YAML": NAMES + "train: x"}, ["x/a.jpg"], [2], []),
        ({"images/a.jpg": None, "annotations/xmls/a.xml": voc(), "annotations/trimaps/a.png": None}, ["images/a.jpg"], [2], ["annotations/trimaps/a.png"]),
        ({"images/x/a.jpg": None, "Annotations/x/a.xml": voc(), "rotation/x/a.jpg": None}, ["images/x/a.jpg"], [2], ["rotation/x/a.jpg"]),
        ({"a.jpg": None, "a.png": None, "a.xml": voc().replace("a.jpg", "a.png")}, ["a.png"], [2], ["a.jpg"]),
        ({"a.jpg": None, "a.xml": voc(), "a_json/img.png": None, "a_json/label.png": None}, ["a.jpg"], [2], ["a_json/img.png", "a_json/label.png"]),
        ({"images/a b.jpg": None, "labels/a%20b.txt": YOLO, "labels/more/c.txt": YOLO}, ["images/a b.jpg"], [2], ["labels/more/c.txt"]),
        ({"x/images/a.jpg": None, "x/labels/a.txt": YOLO, "x/more/b.jpg": None, "x/more/b.txt": YOLO, "data.yaml": NAMES + "train: x"}, ["x/images/a.jpg"], [2], ["x/more/b.jpg", "x/more/b.txt"]),
        ({"x/images/a.jpg": None, "x/annotations/a.xml": voc(), "data.yaml": NAMES + "train: x/images"}, ["x/images/a.jpg"], [2], []),
    ],
    ids=["previews", "labels in two places", "backgrounds", "notes", "two formats", "unlisted", "upper case", "masks", "rotated copies", "two suffixes", "LabelMe's exports", "as in a URL", "nested", "described VOC"],
)  # fmt: skip
def test_every_file_is_used_rightly_or_reported(files, images, boxes, unused):
    lay_out(files)
    dataset = load()
    [(name, split)] = dataset.splits.items()
    assert (files_of(dataset, name), split.samples.counts().tolist(), left_out(dataset)) == (images, boxes, unused)
    assert "Classes.txt" not in files or dataset.names == ["cat", "dog"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pos/0.jpg": None, "negatives/0.jpg": None, "labels/0.txt": YOLO}, "could belong to"),
        ({"train/0.jpg": None, "val/0.jpg": None, "labels/0.txt": YOLO}, "could belong to"),
        ({f"{kind}/a.{end}": text for kind in ("bus", "car", "train") for end, text in (("jpg", None), ("txt", YOLO))}, "or just a name"),
        ({"train/0.jpg": None, "annotations/train.json": '{"images": [{"id": 0, "filename": "0.jpg"}], "annotation": [], "categories": []}'}, r"train\.json .*`annotations` \(it has `annotation`\).*`file_name` \(it has `filename`\)"),
    ],
)  # fmt: skip
def test_what_is_ambiguous_is_refused(files, message):
    lay_out(files)
    with pytest.raises(UserError, match=message):
        load()


def test_an_image_gives_the_split_where_its_label_file_names_none():
    lay_out(
        {"images/train/a.jpg": None, "images/val/b.jpg": None, "annotations/a.xml": voc(), "annotations/b.xml": voc()}
    )
    assert [boxes_of(load(), split) for split in ("train", "val")] == [BOXES, BOXES]


def test_each_year_of_voc_brings_its_own_lists():
    for year in ("VOC2007", "VOC2012"):
        for split in ("train", "val"):
            name = year + split[0]
            lay_out({f"{year}/JPEGImages/{name}.jpg": None, f"{year}/Annotations/{name}.xml": voc()})
            lay_out({f"{year}/ImageSets/Main/{split}.txt": name})
    assert files_of(load(), "val") == ["VOC2007/JPEGImages/VOC2007v.jpg", "VOC2012/JPEGImages/VOC2012v.jpg"]


def test_oriented_boxes_near_the_centre_are_no_keypoints():
    assert boxes_of(yolo("0 .45 .45 .55 .45 .55 .55 .45 .55"), "train") == [("cat", [36, 27, 44, 33])]


def test_trainval_less_val_is_the_training_split():
    lay_out(
        {
            f"{folder}/{stem}.{end}": text
            for stem in "ab"
            for folder, end, text in (("JPEGImages", "jpg", None), ("Annotations", "xml", voc()))
        }
    )
    lay_out({"ImageSets/Main/trainval.txt": "a\nb", "ImageSets/Main/val.txt": "b"})
    assert [files_of(load(), split) for split in ("train", "val")] == [["JPEGImages/a.jpg"], ["JPEGImages/b.jpg"]]


@pytest.mark.parametrize(("ending", "said"), [(" 0.93", "a confidence"), (" 7", "an angle"), (" 0.93 1", "not used")])
def test_values_after_a_box(ending, said):
    dataset = yolo(YOLO.replace("\n", f"{ending}\n"))
    assert boxes_of(dataset, "train") == BOXES
    assert said in next(iter(dataset.splits["train"].repairs))


def test_keypoints_and_angles_are_not_guessed_at():
    for points in (" .2 .2 .4 .4", " .2 .2 2 .4 .4 1 0 0 0"):
        with pytest.raises(UserError, match="a box with keypoints, or an outline"):
            yolo(f"0 0.3 0.3 0.4 0.4{points}")
        assert boxes_of(yolo(f"0 0.3 0.3 0.4 0.4{points}", NAMES + "kpt_shape: [2, 2]\n"), "train") == BOXES[:1]
    assert boxes_of(yolo("0 0.3 0.3 0.4 0.4 .2 .2 .4 .4", NAMES + "outlines: true\n"), "train") == [
        ("cat", [16, 12, 32, 24])
    ]
    with pytest.raises(UserError, match="If it is an angle"):
        yolo("0 0.3 0.3 0.4 0.4 -12.5")


def test_our_results_are_never_data(cli, tiny):
    for stem in (*"abcd", os.fsdecode(b"caf\xe9")):
        lay_out({f"{len(stem)}{stem[0]}.jpg": None, f"{stem}.txt": YOLO})
        Path(f"set/{len(stem)}{stem[0]}.jpg").rename(f"set/{stem}.jpg")
    os.chdir("set")
    cli("train", tiny, "data=.", "epochs=1")
    cli("val", "runs/train/weights/best.pt", "data=.", "split=all")
    cli("predict", "runs/train/weights/best.pt", "source=.", "--save_txt", "--save_json")
    assert json.loads(cli("check", "data=.", "--json").out)["images"] == check(".")["images"] == 5


@pytest.mark.parametrize(
    ("size", "side", "count", "expected"),
    [
        ((640, 480), 100, 3, {"imgsz": 320, "rect": False, "tile": None, "queries": 300}),
        ((1280, 400), 14, 350, {"imgsz": 832, "rect": True, "tile": None, "queries": 400}),
        ((3000, 3000), 16, 400, {"imgsz": 640, "rect": False, "tile": 640, "queries": 300}),
    ],
)
def test_advice(size, side, count, expected):

    corners = np.random.default_rng(0).random((count, 2)) * np.subtract(size, side)
    file = write_coco(
        "set/x.json", [(1, "a.jpg")], [(1, 1, [*corner, side, side]) for corner in corners.tolist()], [(1, "cat")]
    )
    write(file, file.read_text().replace('"width": 80, "height": 60', '"width": 0, "height": 0'))
    Image.new("L", size, 9).save("set/a.jpg")
    report = check("set")
    assert report["advice"].items() >= expected.items()
    assert len(report["splits"]["all"]["nearly_blank"]["images"]) == 1


@pytest.mark.parametrize(
    "name",
    [
        "float32",
        "four_channels",
        "mono12",
        "thermal16",
        "transparent",
        "voc_with_previews",
        "with_confidence",
        "with_track_id",
    ],
)
def test_the_shared_inputs(shared, name):
    report, dataset = check(shared / "inputs" / name), load(shared / "inputs" / name)
    assert {tuple(box) for split in dataset.splits for _, box in boxes_of(dataset, split)} == {(16, 12, 48, 36)}
    assert not report["faults"]
    assert not any(split["nearly_blank"]["images"] for split in report["splits"].values())
