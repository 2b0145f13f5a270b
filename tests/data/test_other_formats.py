"""The formats beyond YOLO, COCO and plain VOC, and boxes written against their format. The two boxes are the same."""

import json
from pathlib import Path

import pytest

from detr_yaml import UserError
from tests.data.test_readers import BOXES, boxes_of, load, voc
from tests.helpers import write, write_coco, write_image

CVAT = """<annotations><version>1.1</version><image id="0" name="a.jpg" width="80" height="60">
<box label="cat" xtl="12" ytl="2" xbr="36" ybr="34" rotation="90"/><tag label="day"/>
<polygon label="dog" points="40,30;72,41.5;50,54"/></image></annotations>"""
CVAT_ROUND = """<annotations><image name="a.jpg"><ellipse label="cat" cx="24" cy="18" rx="12" ry="16" rotation="90"/>
<mask label="dog" rle="1" left="40" top="30" width="32" height="24"/></image></annotations>"""
CSV = "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,80,60,cat,8,6,40,30\n\na.jpg,80,60,dog,40,30,72,54\n"
VOTT = '\ufeff"image";"xmin";"ymin";"xmax";"ymax";"Label"\r\n"a.jpg";8;6;40;30;"cat"\r\n"a.jpg";40;30;72;54;"dog"\r\n'
CENTRES = [
    {"label": name, "coordinates": {"x": x + 16, "y": y + 12, "width": 32, "height": 24}}
    for name, (x, y, _, _) in BOXES
]
KITTI = "cat 0.0 0 -1.5 8 6 40 30 1 1 1 1 1 1 0.1\ndog 0 0 1 40 30 72 54 1 1 1 1 1 1 1\nDontCare -1 -1 -10 1 1 5 5 -1 -1 -1 -1 -1 -1 -10"
DOTA = "imagesource:GoogleEarth\ngsd:0.1\n8 6 40 6 40 30 8 30 cat 0\n56.0 30.0 72.0 42.0 56.0 54.0 40.0 42.0 dog 1\n"
TURNED = "<object><name>{}</name><robndbox><cx>{}</cx><cy>{}</cy><w>24</w><h>32</h><angle>1.5707963</angle></robndbox></object>"
SETS = {
    "CVAT": ("all", {"images/a.jpg": None, "annotations.xml": CVAT}),
    "CVAT's ellipses and masks": ("all", {"images/a.jpg": None, "annotations.xml": CVAT_ROUND}),
    "Roboflow's CSV": ("val", {"valid/a.jpg": None, "valid/_annotations.csv": CSV}),
    "CSV beside the images' folder": ("all", {"images/a.jpg": None, "labels.csv": CSV, "results.csv": "epoch\n1"}),
    "VoTT's CSV, from a spreadsheet": ("all", {"a.jpg": None, "export.csv": VOTT}),
    "CSV in a data.yaml": ("train", {"a.jpg": None, "boxes.csv": CSV, "data.yaml": "train: boxes.csv"}),
    "CreateML": ("train", {"train/a.jpg": None, "train/x.json": json.dumps([{"image": "a.jpg", "annotations": CENTRES}])}),
    "KITTI": ("train", {"training/image_2/a.png": None, "training/label_2/a.txt": KITTI}),
    "DOTA": ("all", {"images/a.png": None, "labelTxt/a.txt": DOTA}),
    "roLabelImg": ("all", {"a.jpg": None, "a.xml": f"<annotation>{TURNED.format('cat', 24, 18)}{TURNED.format('dog', 56, 42)}</annotation>"}),
    "reversed corners": ("all", {"a.jpg": None, "a.xml": voc().replace("xmin", "LEFT").replace("xmax", "xmin").replace("LEFT", "xmax")}),
}  # fmt: skip


def lay_out(files):
    for name, text in files.items():
        write_image(f"set/{name}") if text is None else write(f"set/{name}", text)


@pytest.mark.parametrize("name", SETS)
def test_each_gives_the_same_boxes(name):
    split, files = SETS[name]
    lay_out(files)
    dataset = load()
    assert list(dataset.splits) == [split] and not dataset.left_out
    assert boxes_of(dataset, split) == BOXES


def test_a_csv_file_can_be_named_and_trained_on(cli, tiny):
    lay_out({"a.jpg": None, "b.jpg": None, "c.jpg": None, "l.csv": CSV + "b.jpg,80,60,cat,1,1,9,9\nc.jpg,,,,,,,"})
    assert "3 images, 3 boxes, 1 background" in cli("train", tiny, "data=set/l.csv", "epochs=1", "plots=false").err


def test_class_names_that_look_like_slips_are_named(cli):
    lay_out({"a.jpg": None, "b.jpg": None, "l.csv": CSV + "b.jpg,80,60,Bird,1,1,9,9\nb.jpg,80,60,bird.,1,1,9,9"})
    assert "'Bird' and 'bird.' count as different classes" in cli("check", "data=set/l.csv").out


def test_visdrone_has_its_own_names_and_ignored_regions():
    lay_out({"V-val/images/a.jpg": None, "V-val/annotations/a.txt": "8,6,32,24,1,4,0,0\n1,1,9,9,0,0,0,0,\n"})
    dataset = load()
    assert boxes_of(dataset, "val") == [("car", [8, 6, 40, 30])]
    assert sum(dataset.splits["val"].repairs.values()) == 1


def test_lists_by_class_give_the_splits():
    lists = {"cat_train": "a.jpg 1\nb.jpg -1", "cat_val": "c.jpg 1", "dog_train": "a.jpg 1", "dog_val": "b.jpg  1"}
    lay_out({f"ImageSets/Main/{name}.txt": text for name, text in lists.items()})
    for name in "abc":
        lay_out({f"JPEGImages/{name}.jpg": None, f"Annotations/{name}.xml": voc(f"{name}.jpg")})
    assert {name: sorted(split.samples.ids) for name, split in load().splits.items()} == {
        "train": ["a"],
        "val": ["b", "c"],
    }


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"l.csv": CSV.replace(",8,", ",eight,")}, r"l\.csv:2.*must be numbers"),
        ({"l.csv": CSV.replace("class", "kind")}, "no column `class`"),
        ({"l.csv": CSV.replace("cat", "")}, "has no class"),
        ({"annotations.xml": "<annotations><track/></annotations>"}, "CVAT's format for video"),
        ({"annotations.xml": CVAT.replace('xtl="12"', "")}, "lacks 'xtl'"),
        ({"a.txt": KITTI + "\ncat 1 2"}, r"a\.txt:4.*not a line of KITTI's format"),
    ],
)
def test_a_mistake_is_named(files, message):
    lay_out({"a.jpg": None} | files)
    with pytest.raises(UserError, match=message):
        load()


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (lambda x, y, w, h: [x / 80, y / 60, w / 80, h / 60], "fractions of the image"),
        (lambda x, y, w, h: [x, y, x + w, y + h], "two corners"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "a centre and a size"),
    ],
)
def test_coco_boxes_in_another_convention_are_refused(written, message, cli):
    boxes = [(2 + 9 * n, 1 + 7 * n, 30 - n, 20) for n in range(6)]
    write_image("set/a.jpg")
    write_coco("set/labels.json", [(1, "a.jpg")], [(1, 1, written(*box)) for box in boxes], [(1, "cat")])
    assert message in cli("check", "data=set", status=2).err
    write_coco("set/labels.json", [(1, "a.jpg")], [(1, 1, box) for box in [*boxes, (70, 50, 30, 30)]], [(1, "cat")])
    cli("check", "data=set")


def test_labelmes_marks_are_no_classes_and_a_set_that_is_mostly_unlabelled_is_said_to_be(cli):
    shapes = [{"label": name, "points": [[8, 6], [40, 30]]} for name in ("cat", "__ignore__", "_background_")]
    lay_out({"a.jpg": None, "b.jpg": None, "c.jpg": None, "a.json": json.dumps({"shapes": shapes})})
    found = json.loads(cli("check", "data=set", "--json").out)
    assert found["names"] == ["cat"] and sum(found["splits"]["all"]["repairs"].values()) == 2
    assert any("2 of the 3 images of all have no label file" in note for note in found["notes"])


def test_pictures_that_predict_drew_are_never_data(cli, trained):
    run, data = trained
    cli("predict", run.best, f"source={min(data.rglob('*.jpg'))}", "save_txt=true")
    assert any(Path("runs/predict/labels").iterdir())
    assert "is a picture that detr-yaml drew" in cli("check", "data=runs/predict", status=2).err
