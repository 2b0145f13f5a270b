import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from detr_yaml.cli import COMMANDS
from detr_yaml.options import TrainOptions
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
        "optimizer": "AdamW",
    }
    given = {
        "epochs": 3,
        "lr0": 1e-4,
        "amp": False,
        "freeze": [0, "p3"],
        "pretrained": False,
        "device": [0, 1],
        "optimizer": "adamw",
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
