"""Data sets as tools export them. Every one here holds the same two boxes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from detr_yaml import UserError
from detr_yaml.config.preprocessing import Preprocessing
from detr_yaml.data import image_io as inspection
from detr_yaml.data.dataset import load_dataset
from detr_yaml.data.formats import cache
from detr_yaml.data.formats.discovery import discover
from detr_yaml.data.formats.yolo import YoloReader
from detr_yaml.data.pixels import read_image
from tests.helpers import write, write_coco, write_image

BOXES = [("cat", [8, 6, 40, 30]), ("dog", [40, 30, 72, 54])]
YOLO = "0 0.3 0.3 0.4 0.4\n1 0.7 0.7 0.4 0.4\n"


def load(data="set"):
    return load_dataset(str(data), discover(data))


def boxes_of(dataset, split):
    samples = dataset.splits[split].samples
    return [(dataset.names[label], box) for label, box in zip(samples.labels, samples.boxes.round(3).tolist())]


def voc(name="a.jpg", size=(80, 60)):
    corners = "<xmin>{}</xmin><ymin>{}.0</ymin><xmax> {} </xmax><ymax>{}</ymax>"
    part = f"<part><name>head</name><bndbox>{corners.format(1, 1, 5, 5)}</bndbox></part>"
    objects = "".join(
        f"<object><name>{n}</name>{part}<bndbox>{corners.format(*box)}</bndbox></object>" for n, box in BOXES
    )
    return f"<annotation><filename>{name}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>{objects}</annotation>"


def coco(file, image="a.jpg", ids=(1, 2)):
    boxes = [(7, id, [x, y, right - x, bottom - y]) for id, (_, (x, y, right, bottom)) in zip(ids, BOXES)]
    return write_coco(file, [(7, image)], boxes, zip(ids, ("cat", "dog")))


NAMES = "names: [cat, dog]\n"
TREE = {"train/images/a.JPG": None, "train/labels/a.txt": YOLO, "valid/images/a.jpg": None, "valid/labels/a.txt": YOLO}
LISTED = {"images/a.jpg": None, "images/b.jpg": None, "labels/a.txt": YOLO, "labels/b.txt": YOLO}
BOTH = ["train", "val"]
EXPORTS = {
    "Roboflow YOLO": (BOTH, TREE | {"data.yaml": NAMES + "train: ../train/images\nval: ../valid/images\ntest: ../test/images"}),
    "another machine": (BOTH, TREE | {"data.yaml": NAMES + "train: /home/x/d/train/images\nvalid: C:\\My data\\d\\valid\\images"}),
    "stale path key": (BOTH, TREE | {"data.yaml": "names: {1: dog, 0: cat}\npath: ../datasets/x\ntrain: [train/images]\nval: val/images"}),
    "text lists": (BOTH, LISTED | {"d.yml": NAMES + "train: t.txt\nval: v.txt", "t.txt": "./images/a.jpg\r\n\r\n", "v.txt": "D:\\x\\images\\b.jpg"}),
    "CVAT YOLO": (["train"], {"obj_train_data/a.png": None, "obj_train_data/a.txt": YOLO, "obj.names": "cat\ndog\n", "train.txt": "data/obj_train_data/a.png"}),
    "Label Studio YOLO": (["all"], {"images/a.jpg": None, "labels/a.txt": YOLO, "classes.txt": "cat\ndog", "notes.json": '{"categories": []}'}),
    "LabelImg YOLO": (["all"], {"猫 1.jpg": None, "猫 1.txt": YOLO, "classes.txt": "cat\ndog"}),
    "LabelImg VOC": (["all"], {"renamed.png": None, "renamed.xml": voc("old.jpg", (0, 0)), "._renamed.xml": "junk"}),
    "Roboflow VOC": (BOTH, {"train/a.jpg": None, "train/a.xml": voc(), "valid/a.jpg": None, "valid/a.xml": voc()}),
    "CVAT VOC": (["all"], {"JPEGImages/a.PNG": None, "Annotations/a.xml": voc(), "ImageSets/Main/default.txt": "a", "labelmap.txt": "cat:::"}),
    "Label Studio VOC": (["all"], {"images/a.jpg": None, "Annotations/1.xml": voc()}),
    "beside a README": (BOTH, {"README.md": "", **{f"ds/{name}": content for name, content in TREE.items()}, "ds/data.yaml": NAMES + "train: train\nval: valid"}),
    "Roboflow, no validation": (["train"], {"export/images/a.jpg": None, "export/labels/a.txt": YOLO, "data.yaml": NAMES + "train: ../train/images\nval: ../valid/images"}),
    "CVAT tracks": (["train"], {"images/default/a.jpg": None, "labels/default/a.txt": YOLO.replace("\n", " 12\n"), "default.txt": "data/images/default/a.jpg", "data.yaml": NAMES + "path: .\ndefault: default.txt"}),
    "LabelImg save dir": (["all"], {"img/a.jpg": None, "annotations/a.txt": YOLO, "annotations/classes.txt": "cat\ndog", "notes.xml": "<x/>"}),
    "two CVAT exports": (BOTH, {f"{s}/obj_train_data/a.{e}": c for s in BOTH for e, c in (("jpg", None), ("txt", YOLO))} | {"train/obj.names": "cat\ndog"}),
    "a list for each folder": (BOTH, {"train/a.jpg": None, "train/a.txt": YOLO, "train/classes.txt": "cat\ndog", "val/a.jpg": None, "val/a.txt": "1 .3 .3 .4 .4\n0 .7 .7 .4 .4", "val/classes.txt": "dog\ncat"}),
    "CVAT subsets": (BOTH, {"images/default/a.jpg": None, "images/Validation/a.jpg": None, "annotations/instances_default.json": coco, "annotations/instances_Validation.json": coco}),
    "Label Studio local files": (["all"], {"images/a.jpg": None, "result.json": lambda file: coco(file, "/data/local-files/?d=pets%5Ca.jpg")}),
    "VOCdevkit": (["train"], {"VOC2007/JPEGImages/a.jpg": None, "VOC2007/Annotations/a.xml": voc(), "VOC2007/ImageSets/Main/trainval.txt": "a"}),
    "Roboflow COCO": (BOTH, {"train/a.jpg": None, "train/_annotations.coco.json": coco, "valid/a.jpg": None, "valid/_annotations.coco.json": coco}),
    "COCO": (BOTH, {"train2017/a.jpg": None, "val2017/a.jpg": None, "annotations/instances_train2017.json": coco, "annotations/instances_val2017.json": coco, "annotations/person_keypoints_val2017.json": coco}),
    "CVAT COCO": (["all"], {"images/default/a.jpg": None, "annotations/instances_default.json": coco}),
    "Label Studio COCO": (["all"], {"images/a b.jpg": None, "result.json": lambda file: coco(file, "..\\media\\upload\\1\\a%20b.jpg", ("0", "10"))}),
}  # fmt: skip


def lay_out(files):
    for name, content in files.items():
        path = Path("set", name)
        write_image(path) if content is None else content(path) if callable(content) else write(path, content)


@pytest.mark.parametrize("export", EXPORTS)
def test_exports(export):
    splits, files = EXPORTS[export]
    lay_out(files)
    before = sorted(Path("set").rglob("*"))
    dataset = load()
    assert list(dataset.splits) == splits
    assert all(boxes_of(dataset, split) == BOXES and not dataset.splits[split].problems for split in splits)
    assert len({path for split in splits for path in dataset.splits[split].samples.paths}) == len(splits)
    assert all(len(dataset.splits[split].samples) == 1 for split in splits)
    assert sorted(Path("set").rglob("*")) == before


def test_a_coco_file_finds_its_relatives():
    lay_out(EXPORTS["Roboflow COCO"][1])
    assert list(load("set/train/_annotations.coco.json").splits) == BOTH


def test_resolving_says_what_it_chose_or_what_it_tried():
    lay_out(EXPORTS["another machine"][1])
    assert f"using {Path('set/train/images').absolute()}" in load().notes[0]
    write("set/data.yaml", NAMES + "train: train/images\nval: /gone/validation/images")
    with pytest.raises(UserError, match=r"(?s)data.yaml:3: cannot find the val split; tried:.*set/validation/images"):
        load()


def yolo(text, names=NAMES):
    lay_out({"images/a.jpg": None, "labels/a.txt": text, "data.yaml": names + "train: images"})
    return load()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + YOLO.replace("\n", "\r\n"),
        "\n" + YOLO.replace(" ", "\t").replace("\n", " \n\n"),
        YOLO.replace("0 0.3", "0.0 3e-1"),
        "0 .1 .1 .5 .2 .3 .5\n1 .5 .5 .9 .5 .9 .9 .5 .9",
    ],
)
def test_yolo_labels_as_typed(text):
    assert boxes_of(yolo(text), "train") == BOXES


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 24 18 32 24", "look like pixels"),
        ("2 .5 .5 .1 .1", "not in `names`"),
        ("0 0,5 0,5 0,1 0,1", "decimal points"),
        ("0 .5 .5 .1", "found 4 values"),
        ("0 nan .5 .1 .1", "finite"),
    ],
)
def test_yolo_mistakes(line, message):
    with pytest.raises(UserError, match=rf"a\.txt:3: .*{message}"):
        yolo(YOLO + line)


@given(st.lists(st.text("0123456789.-e,naif", min_size=1, max_size=4), min_size=1, max_size=9))
def test_any_yolo_line_is_a_finite_box_or_an_error(words):
    try:
        label, *box = YoloReader([], [], None)._parse(words)
    except ValueError as error:
        assert "could not convert" not in str(error)
    else:
        assert label == int(label) >= 0
        assert np.isfinite(box).all()


def test_a_missing_image_is_never_replaced_by_a_namesake():
    lay_out({"train/cam1/a.jpg": None})
    write_coco("set/train/x.json", [(1, "cam1/a.jpg"), (2, "cam2/a.jpg")], [(1, 1, [1, 1, 5, 5])], [(1, "cat")])
    coco("set/val/x.json")
    assert [len(split.problems) for split in load().splits.values()] == [1, 1]


def test_a_mix_of_formats_is_refused():
    lay_out({"a.jpg": None, "a.xml": voc(), "b.jpg": None, "b.txt": YOLO})
    with pytest.raises(UserError, match=r"a\.xml and b\.txt"):
        load()


def test_cvats_rotated_boxes_are_enclosed():
    lay_out({"a.jpg": None})
    write_coco("set/x.json", [(1, "a.jpg")], [(1, 1, [12, 20, 40, 8], {"attributes": {"rotation": 90}})], [(1, "cat")])
    assert boxes_of(load(), "all") == [("cat", [28, 4, 36, 44])]


def test_names_stay_text():
    assert yolo(YOLO, "names: [no, 007]\n").names == ["no", "007"]
    assert yolo(YOLO, 'names: ["red\xa0cell ", "cafe\u0301\\0"]\n').names == ["red cell", "caf\xe9"]


def test_splits_are_matched_by_name_and_keep_their_own_ids():
    lay_out({"train/a.jpg": None, "val/a.jpg": None})
    write_coco("set/train/x.json", [(1, "a.jpg")], [(1, 90, [1, 1, 5, 5])], [(90, "dog"), (1, "cat"), (5, "unused")])
    write_coco("set/val/x.json", [("1", "a.jpg")], [(1, "0", [1, 1, 5, 5])], [(0, "dog"), (1, "cat")])
    dataset = load()
    assert dataset.names == ["cat", "unused", "dog"]
    assert boxes_of(dataset, "train") == boxes_of(dataset, "val") == [("dog", [1, 1, 6, 6])]
    assert dataset.splits["val"].category_ids == [1, None, 0]


def test_roboflows_parent_category_is_no_class():
    lay_out({"a.jpg": None})
    document = json.loads(coco("set/x.json").read_text())
    document["categories"] = [{"id": 0, "name": "pets", "supercategory": "none"}] + [
        c | {"supercategory": "pets"} for c in document["categories"]
    ]
    assert load(write("set/x.json", json.dumps(document))).names == ["cat", "dog"]


def test_repairs_are_counted():
    split = yolo(YOLO + "0 0.3 0.3 0.4 0.4\n1 .5 .5 0 .2\n1 .9 .5 .4 .2").splits["train"]
    assert split.repairs == {"zero-area boxes dropped": 1, "duplicate boxes dropped": 1, "overhanging boxes clipped": 1}
    assert split.samples.boxes[2].round().tolist() == [56, 24, 80, 36]
    assert {path for path, _ in split.repaired} == {split.samples.paths[0]}


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("RGBA", "png"), ("P", "png"), ("CMYK", "jpg"), ("RGB", "webp"), ("I;16", "png"), ("I;16", "tif")],
)
def test_image_kinds(mode, suffix):
    colour = (120, 120, 120) if mode in ("L", "I;16") else (204, 51, 0)
    image = (
        Image.fromarray(np.full((6, 8), 120 * 257, np.uint16))
        if mode == "I;16"
        else Image.new("RGB", (8, 6), colour).convert(mode)
    )
    image.save(f"é图.{suffix}")
    assert np.abs(read_image(f"é图.{suffix}", Preprocessing(3, pixel_range=(0, 65535))).astype(int) - colour).max() <= 4


@pytest.mark.parametrize("decode", [0, 10])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_drawn_before_exif_rotation_are_turned(orientation, decode, monkeypatch):
    monkeypatch.setattr(inspection, "_DECODE_ALL_FILES", decode)
    pixels, exif = np.zeros((60, 80, 3), np.uint8), Image.Exif()
    pixels[6:30, 8:40], exif[0x0112] = 255, orientation
    coco("set/x.json")
    Image.fromarray(pixels).save("set/a.jpg", exif=exif, quality=100)
    split, upright = load().splits["all"], read_image("set/a.jpg", Preprocessing())
    rows, columns = np.nonzero(upright[..., 0] > 128)
    assert np.abs(upright.astype(int) - np.asarray(ImageOps.exif_transpose(Image.open("set/a.jpg")))).max() < 3
    assert split.samples.boxes[0].round().tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert "EXIF" in next(iter(split.repairs))


def test_a_size_that_disagrees_is_scaled_or_reported():
    coco("set/x.json")
    write_image("set/a.jpg", (160, 120))
    assert boxes_of(load(), "all")[0] == ("cat", [16, 12, 80, 60])
    write_image("set/a.jpg", (100, 100))
    assert "its size is 100 x 100, but its annotation says 80 x 60" in load().splits["all"].problems[0]


@pytest.mark.parametrize("decode", [0, 10])
def test_all_bad_images_are_named_before_training(cli, tiny, decode, monkeypatch):
    monkeypatch.setattr(inspection, "_DECODE_ALL_FILES", decode)
    names = ["good.jpg", "gone.jpg", "text.jpg", "half.jpg", "half.png", "empty.jpg"]
    write_coco("set/x.json", list(enumerate(names)), [(0, 1, [1, 1, 9, 9])], [(1, "cat")])
    lay_out({"good.jpg": None, "text.jpg": "hello", "empty.jpg": "", "half.jpg": None, "half.png": None})
    for path in Path("set").glob("half.*"):
        write(path, path.read_bytes()[:1500])
    message = cli("train", tiny, "data=set", status=2).err
    assert [name in message for name in names] == [False] + [True] * 5
    assert not Path("runs").exists()
    assert "leaving out 5 images" in cli("train", tiny, "data=set", "skip_bad=true", "epochs=1", "plots=false").err


def test_check(cli):
    lay_out(
        EXPORTS["Roboflow YOLO"][1] | {"train/images/b.jpg": None, "train/images/c.jpg": None, "train/labels/c.txt": ""}
    )
    write("set/valid/images/a.jpg", Path("set/train/images/a.JPG").read_bytes())
    report = json.loads(cli("check", "data=set", "queries=1", "--json").out)
    train = report["splits"]["train"]
    assert (report["images"], report["boxes"], train["backgrounds"], train["classes"]) == (
        4,
        4,
        2,
        {"cat": 1, "dog": 1},
    )
    assert (train["images_over_queries"], len(report["shared"][0]["images"])) == (1, 1)
    assert read_image(report["contact_sheet"], Preprocessing()).any()
    assert "shared between train and val" in cli("check", "data=set").out
    write("set/valid/labels/a.txt", "")
    assert "val split of set has 1 images but no labels" in cli("check", "data=set", status=2).err


def test_the_cache_serves_until_a_file_changes(monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_KEEPING", 1)
    assert boxes_of(yolo(YOLO), "train") == BOXES
    with monkeypatch.context() as patch:
        patch.setattr(YoloReader, "read", None)
        assert boxes_of(load(), "train") == BOXES
    os.utime(write("set/labels/a.txt", YOLO.replace("1 0.7", "0 0.7")), (1, 1))
    assert [name for name, _ in boxes_of(load(), "train")] == ["cat", "cat"]
    write_image("set/images/a.jpg", (160, 120))
    assert boxes_of(load(), "train")[0][1] == [16, 12, 80, 60]


@pytest.mark.parametrize(
    ("name", "images", "most"), [("bccd", 364, 30), ("aquarium", 575, 56), ("cells", 38, 381), ("coco80", 80, None)]
)
def test_real_sets(shared, cli, name, images, most):
    report = json.loads(cli("check", f"data={shared / 'data' / name}", "--json").out)
    assert report["images"] == images
    assert most in (None, max(split["most_boxes"] for split in report["splits"].values()))


def test_the_cache_notices_an_edit_that_keeps_size_and_time(monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_KEEPING", 1)
    assert boxes_of(yolo(YOLO), "train") == BOXES
    before = os.stat("set/labels/a.txt")  # noqa: PTH116
    os.utime(write("set/labels/a.txt", YOLO.replace("1 0.7", "0 0.7")), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [name for name, _ in boxes_of(load(), "train")] == ["cat", "cat"]
