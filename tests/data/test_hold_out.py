"""Data sets with no val split."""

import shutil
from pathlib import Path

import numpy as np

from detr_yaml.data.hold_out import hold_out
from tests.data.test_readers import YOLO, load
from tests.helpers import stopped_and_resumed, write, write_image


def add(names):
    for name in names:
        write_image(f"set/images/{name}.png", (32, 32))
        write(f"set/labels/{name}.txt", YOLO)


def sides():
    return [{Path(path).stem for path in split.samples.paths} for split in hold_out(load().splits["all"])]


def listed(run):
    return {Path(line).stem for line in (run.folder / "holdout.txt").read_text().splitlines()}


def test_an_image_keeps_its_side_as_the_set_grows():
    add(range(40))
    trained, held = sides()
    add(range(40, 200))
    later_trained, later_held = sides()
    assert trained < later_trained and held < later_held
    assert 25 < len(later_held) < 55


def test_copies_of_a_photograph_stay_on_one_side():
    add(f"shot{shot}_jpg.rf.{shot * 3 + copy:032x}" for shot in range(30) for copy in range(3))
    add(range(30))
    for number in range(30):
        shutil.copy(f"set/images/{number}.png", f"set/images/{number}.again.png")
    trained, held = ({name.partition(".")[0] for name in side} for side in sides())
    assert trained.isdisjoint(held) and len(held) > 5


def test_each_side_has_a_labelled_image_however_few_there_are():
    for first in range(0, 24, 2):
        shutil.rmtree("set", ignore_errors=True)
        add([first, first + 1])
        assert list(map(len, sides())) == [1, 1]


def test_what_the_weights_held_out_by_another_draw_stands(train, tiny, monkeypatch):
    add(range(16))
    with monkeypatch.context() as patch:
        patch.setattr("detr_yaml.data.hold_out._drawn", lambda split: np.arange(16) < 4)
        first = train(data="set", epochs=1)
    add(range(16, 32))
    assert listed(train(first.best, data="set", epochs=1)) == listed(first) != sides()[1]


def test_training_on_from_a_smaller_set_holds_out_new_images_too(train, tiny):
    add(range(16))
    first = stopped_and_resumed(train, tiny, data="set")
    add(range(16, 48))
    assert listed(first) < listed(train(first.best, data="set", epochs=1)) == sides()[1]
