import csv
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from detr_yaml import DETR, UserError
from detr_yaml.options.commands import TrainOptions
from detr_yaml.training.splits import load_data
from tests.helpers import TINY, identical, job_of, stopped_and_resumed, tensors_of, write

DETR_HEAD = "head:\n  - [-1, 1, SinePosition, []]\n  - [[3, 4], 1, DETRDecoder, [nc, 10, 4, 2, 64]]"


def taught_by(teacher, model, data, **values):
    return job_of(model, data=data, teacher=teacher, **values).samples


def test_it_labels_what_has_no_labels_and_never_the_val_split(trained, tiny):
    run, data = trained
    taught = taught_by(run.best, tiny, data, fraction=0.2, unlabelled=data)
    whole = load_data(TrainOptions(data=str(data))).train.samples
    assert sorted(taught.paths) == whole.paths
    # Each box that it adds to the other 160 images should lie on a true box of its class.
    added = taught.keep_boxes(taught.owners >= 40)
    owners = np.array([whole.paths.index(path) for path in added.paths])[added.owners]
    same = (owners[:, None] == whole.owners) & (added.labels[:, None] == whole.labels)
    best_iou = (box_iou(torch.tensor(added.boxes), torch.tensor(whole.boxes)).numpy() * same).max(1)
    assert len(best_iou) > 0.4 * len(whole.boxes)
    assert (best_iou > 0.5).mean() > 0.6


@pytest.mark.parametrize(
    "student",
    [TINY.replace("RTDETRDecoder", "DFINEDecoder"), TINY.partition("head:")[0] + DETR_HEAD],
    ids=["D-FINE", "DETR"],
)
def test_any_student_imitates_resumes_exactly_and_keeps_nothing_of_its_teacher(train, trained, student):
    model, teacher = write("student.yaml", student), Path(shutil.copy(trained[0].best, "teacher.pt")).absolute()
    options = {"teacher": teacher, "unlabelled": trained[1] / "val"}
    run = train(model, **options)
    assert identical(tensors_of(run.last), tensors_of(stopped_and_resumed(train, model, **options).last))
    first, last = (float(row["train/teacher_loss"]) for row in csv.DictReader((run.folder / "results.csv").open()))
    assert last < first
    assert tensors_of(run.best).keys() == tensors_of(train(model, epochs=1).best).keys()
    assert str(teacher.parent).encode() not in run.best.read_bytes()
    teacher.unlink()
    assert DETR(run.best).predict(trained[1] / "val/images/0000.jpg", conf=0)[0]


def test_labels_and_backgrounds_stay_as_they_are(trained, tiny):
    run, data = trained
    shutil.copytree(data, "set")
    for file in sorted(Path("set/train/labels").iterdir())[:20]:
        file.write_text("")
    own = load_data(TrainOptions(data="set", fraction=0.5)).train.samples
    taught = taught_by(run.best, tiny, "set", fraction=0.5, unlabelled="set")
    assert np.array_equal(taught.boxes[taught.owners < len(own)], own.boxes) and len(taught.boxes) > len(own.boxes)


def test_what_is_refused(train, trained, tiny, cli):
    with pytest.raises(UserError, match="needs teacher="):
        train(unlabelled=trained[1])
    with pytest.raises(UserError, match="has no weights"):
        train(teacher=tiny)
    with pytest.raises(UserError, match="needs teacher="):
        train(teacher_gain=3)
    with pytest.raises(UserError, match="is an exported file"):
        train(teacher="best.onnx")
    stopped = stopped_and_resumed(train, tiny, resume=False)
    assert "the teacher" in cli("train", stopped.last, "resume=true", f"teacher={trained[0].best}", status=2).err


def test_one_merged_class_takes_only_the_chosen_classes_boxes(trained, tiny):
    run, data = trained
    values = {"fraction": 0.2, "unlabelled": data, "classes": DETR(run.best).names[1]}
    merged, plain = (taught_by(run.best, tiny, data, single_cls=single, **values) for single in (True, False))
    assert np.array_equal(merged.boxes, plain.boxes) and merged.counts()[40:].sum() > 20


def test_it_labels_in_the_students_tiles_and_is_refused_where_it_sees_nothing(trained, tiny):
    run, data = trained
    for split, first in (("train", 0), ("val", 16), ("more", 32)):
        files = sorted(data.glob("train/images/*"))[first : first + 16]
        images = [cv2.imread(str(file)) for file in files]
        side, lines = len(images[0]), []
        for place, file in enumerate(files):
            for label, x, y, width, height in np.loadtxt(data / "train/labels" / f"{file.stem}.txt", ndmin=2):
                lines.append(f"{label:.0f} {(x + place) / 16} {y} {width / 16} {height}\n")
        folder = "more" if split == "more" else f"wide/{split}"
        write(f"{folder}/0.txt", "".join(lines))
        cv2.imwrite(f"{folder}/0.png", np.hstack(images))
    write("wide/data.yaml", f"train: train\nval: val\nnames: {DETR(run.best).names}")
    assert taught_by(run.best, tiny, "wide", unlabelled="more", tile=side).counts()[1] > len(lines) / 3
    with pytest.raises(UserError, match="scores an AP50 of only"):
        taught_by(run.best, tiny, "wide", unlabelled="more")


def test_a_teacher_that_lacks_a_class_labels_no_new_images(trained, tiny, shapes):
    other = shutil.copytree(shapes, "other")
    write("other/data.yaml", (shapes / "data.yaml").read_text().replace(DETR(trained[0].best).names[0], "cat"))
    assert len(taught_by(trained[0].best, tiny, other)) == 16
    with pytest.raises(UserError, match="has no class cat"):
        taught_by(trained[0].best, tiny, other, unlabelled=trained[1] / "val")
