import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from detr_yaml.cli import main
from detr_yaml.data.demo import write_demo
from detr_yaml.utils.log import warned
from tests.helpers import ROOT, TINY

os.environ["HF_HUB_OFFLINE"] = "1"  # a test that forgets pretrained=False fails, and downloads nothing
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
SHARED = Path(os.environ.get("DETR_YAML_SHARED", ROOT.parent / "shared")).absolute()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests in tests/gpu, in place of all others")


def pytest_configure(config):
    if not config.getoption("gpu"):
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_") and (collection_path.parent.name == "gpu") != config.getoption("gpu"):
        return True
    return None


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    torch.manual_seed(0)
    warned.clear()


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"needs the reference files and data sets in {SHARED} (set DETR_YAML_SHARED)")
    return SHARED


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.yaml"
    path.write_text(TINY)
    return path


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("data") / "shapes", train=16, val=6)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny):
    """A run of about 200 steps, with default settings."""
    from detr_yaml import DETR

    folder = tmp_path_factory.mktemp("trained")
    data = write_demo(folder / "shapes", train=200, val=24)
    return DETR(tiny).train(data=data, epochs=8, batch=8, project=folder, device="cpu"), data


@pytest.fixture
def cli(capsys):
    """Run the command, check its status, and return what it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        code = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


@pytest.fixture
def train(tiny, shapes):
    """A quick run through the Python API."""
    from detr_yaml import DETR

    def run(model=tiny, **options):
        detector = model if isinstance(model, DETR) else DETR(model)
        return detector.train(**{"data": shapes, "epochs": 2, "batch": 4, "plots": False} | options)

    return run
