import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from detr_yaml import DETR, UserError
from detr_yaml.hardware.ranks import Ranks
from detr_yaml.options import TrainOptions
from detr_yaml.training.job import load_data, settle
from detr_yaml.weights.source import ModelSource
from tests.helpers import TINY, identical, stopped_and_resumed, tensors_of, write

DETR_HEAD = "head:\n  - [-1, 1, SinePosition, []]\n  - [[3, 4], 1, DETRDecoder, [nc, 10, 4, 2, 64]]"


def test_it_labels_what_has_no_labels_and_never_the_val_split(trained, tiny):
    run, data = trained
    options = TrainOptions(data=str(data), fraction=0.2, teacher=str(run.best), unlabelled=str(data))
    known = load_data(options)
    taught = settle(ModelSource.open(tiny, options), options, known, torch.device("cpu"), Ranks())[0].samples
    whole = load_data(TrainOptions(data=str(data))).train.samples
    assert sorted(taught.paths) == whole.paths
    assert (taught.counts()[:40] >= known.train.samples.counts()).all()
    truth = dict(zip(whole.paths, whole.counts()))
    assert np.corrcoef(taught.counts()[40:], [truth[path] for path in taught.paths[40:]])[0, 1] > 0.5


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


def test_what_is_refused(train, trained, tiny, cli):
    with pytest.raises(UserError, match="needs teacher="):
        train(unlabelled=trained[1])
    with pytest.raises(UserError, match="has no weights"):
        train(teacher=tiny)
    stopped = stopped_and_resumed(train, tiny, resume=False)
    assert "the teacher" in cli("train", stopped.last, "resume=true", f"teacher={trained[0].best}", status=2).err
