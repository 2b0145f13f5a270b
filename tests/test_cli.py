import configparser
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from detr_yaml import UserError
from detr_yaml.cli import COMMANDS
from detr_yaml.options.commands import TrainOptions
from detr_yaml.options.ultralytics import ANSWERS
from tests.helpers import ROOT


def test_help_imports_nothing_heavy():
    code = "import sys; from detr_yaml.cli import main; main(['train', '--help']); assert not {'torch', 'numpy', 'yaml'} & set(sys.modules)"
    assert "lr0=" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


def test_info_imports_only_what_it_needs(tiny):
    heavy = {"torch._dynamo", "torchvision", "cv2", "scipy", "matplotlib"}
    code = (
        f"import sys; from detr_yaml.cli import main; main(['info', {str(tiny)!r}]); print({heavy} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.endswith(
        "set()\n"
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_has_help(cli, name):
    text = cli(name, "--help").out
    assert all(f"  {field.name}=" in text for field in COMMANDS[name].options.described())


def test_both_spellings_of_an_option(cli, tiny):
    assert cli("info", tiny, "imgsz=64", "json=true").out == cli("info", "--json", tiny, "--imgsz", "64").out


def test_values_from_text_and_from_python_agree():
    typed = {
        "epochs": "3",
        "lr0": "1e-4",
        "amp": "False",
        "freeze": "[0, p3]",
        "pretrained": "false",
        "device": "0,1",
        "optimizer": "[SGD, {eps: 1e-8}]",
    }
    given = {
        "epochs": 3,
        "lr0": 1e-4,
        "amp": False,
        "freeze": [0, "p3"],
        "pretrained": False,
        "device": [0, 1],
        "optimizer": ("SGD", {"eps": 1e-8}),
    }
    assert TrainOptions.parse(typed) == TrainOptions.parse(given)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "did you mean train"),
        ("info", "needs MODEL"),
        ("info rtdetr-r81.yaml", "did you mean rtdetr-r18.yaml"),
        ("info rtdetr-r18 scale=s", "has no `scales`"),
        ("info rtdetr-r18 swap=RepC3", "OLD:NEW"),
        ("info rtdetr-r18 imgsz = 320", "no spaces"),
        ("train rtdetr-r18 epoch=3", "did you mean epochs"),
        ("train rtdetr-r18 weights=a.pt", "use pretrained="),
        ("train rtdetr-r18 my/set", "did you mean data=my/set"),
        ("info .", "is a folder"),
        ("train rtdetr-r18 epochs=1.5", "whole number"),
        ("train rtdetr-r18 epochs=1 epochs=2", "given twice"),
        ("train rtdetr-r18 lr0=nan", "from 0 to 10"),
        ("train rtdetr-r18 --data", "needs a value"),
        ("train rtdetr-r18 data=nowhere", "no such file or folder"),
        ("train rtdetr-r18 device=7", "CUDA devices"),
        ("train rtdetr-r18 kernels=true", "needs a CUDA device"),
        ("train rtdetr-r18 resume=true", "weights/last.pt"),
        ("val rtdetr-nano data=nowhere", "has no weights"),
        ("predict rtdetr-r18 source=nowhere.jpg", "no such file"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(cli, words, message):
    printed = cli(*words.split(), status=2)
    assert message in printed.err
    assert (printed.out, printed.err.count("error:")) == ("", 1)


def test_a_missing_system_library_gets_its_cure(cli, tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    done = subprocess.run([sys.executable, "-m", "detr_yaml", "check", "data=."], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "apt-get install -y libgl1" in done.stderr


def test_the_wheel_works_from_another_folder(tmp_path):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
        assert sum(name.endswith(".py") for name in wheel.namelist()) == len(list(ROOT.glob("detr_yaml/**/*.py")))
    code = (
        "from detr_yaml.config import *; print(find_config('cfg/rtdetr-r34.yaml'), find_config('recipes/rtdetr.yaml'))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, text=True
    )
    assert done.stdout.count(str(tmp_path / "site/detr_yaml/cfg")) == 2, done.stderr


def test_commands_as_ultralytics_writes_them(cli, tiny, shapes):
    words = [f"model={tiny}", f"data={shapes}", "epochs=1", "plots=False", "exist_ok=True", "verbose=False"]
    assert cli("detect", "train", *words, "save_period=1").err == ""
    Path("runs/train/notes.txt").write_text("mine")
    cli("task=detect", "mode=train", *words)
    assert [path.name for path in Path("runs").iterdir()] == ["train"]
    assert (Path("runs/train/notes.txt").exists(), Path("runs/train/weights/epoch1.pt").exists()) == (True, False)
    assert "only boxes" in cli("segment", "train", *words, status=2).err
    assert (
        "a training run's folder"
        in cli("val", "runs/train/weights/best.pt", words[1], "name=train", "--exist_ok", status=2).err
    )


# Every key of Ultralytics 8.4's settings, but for the three that choose what to run.
ULTRALYTICS = """data epochs time patience batch imgsz save save_period cache device workers project name exist_ok pretrained
cls_remap optimizer verbose seed deterministic single_cls rect cos_lr close_mosaic resume amp fraction profile freeze
multi_scale compile channels_last overlap_mask mask_ratio dropout val split save_json conf iou max_det quantize dnn plots nms
source vid_stride stream_buffer visualize augment agnostic_nms classes retina_masks embed show save_frames save_txt save_conf
save_crop show_labels show_conf show_boxes line_width format optimize dynamic simplify opset workspace lr0 lrf momentum
weight_decay warmup_epochs warmup_momentum warmup_bias_lr distill_model dis box cls cls_pw dfl pose kobj rle angle dlog dgrad
dlam nbs hsv_h hsv_s hsv_v degrees translate scale shear perspective flipud fliplr bgr mosaic mixup cutmix copy_paste
copy_paste_mode auto_augment erasing cfg tracker half int8"""


def test_each_of_their_options_is_taken_or_answered():
    for command in COMMANDS.values():
        for name in set(ULTRALYTICS.split()) - {field.name for field in command.options.described()}:
            with pytest.raises(UserError) as error:
                command.options.parse({name: 1})
            assert name in ANSWERS or "belongs to other commands" in str(error.value), name
            assert "did you mean" not in str(error.value)


def test_the_wheel_lists_every_package():
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in ROOT.glob("detr_yaml/**/__init__.py")}
    found |= {".".join(("detr_yaml", *file.parent.relative_to(ROOT).parts)) for file in ROOT.glob("cfg/**/*.yaml")}
    assert set(settings["options"]["packages"].split()) == found
