"""When `Captured` calls, records and replays, with stand-ins for CUDA's graphs and streams."""

import time
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from detr_yaml import Callback
from detr_yaml.hardware.cuda.capture import Captured
from detr_yaml.training.progress import Pace
from detr_yaml.training.step import Accelerated


@pytest.fixture
def events(monkeypatch):
    events, cuda = [], mock.MagicMock()

    @contextmanager
    def recording(*_, **__):
        events.append("record")
        yield

    cuda.graph, cuda.empty_cache = recording, lambda: events.append("release")
    cuda.CUDAGraph = lambda: mock.Mock(replay=lambda: events.append("replay"))
    monkeypatch.setattr("detr_yaml.hardware.cuda.capture.torch", mock.Mock(cuda=cuda))
    return events


def test_each_shape_runs_twice_for_real_with_no_graph_holding_memory(events):
    captured = Captured(lambda x: events.append(len(x)), torch.device("cpu"))
    for size in (1, 1, 1, 1, 2, 1):
        captured(torch.zeros(size))
    assert events == [1, 1, "record", 1, "replay", "replay", "release", 2, "record", 1, "replay"]


def test_a_capture_that_fails_costs_one_warning_and_no_call(events, capsys):
    def function(x):
        if events[-1:] == ["record"]:
            events.append("failed")
            raise RuntimeError("operation not permitted when stream is capturing")
        return x + 1

    captured = Captured(function, torch.device("cpu"))
    assert [captured(torch.tensor([number])).item() for number in range(5)] == [1, 2, 3, 4, 5]
    assert capsys.readouterr().err.count("capturing one failed: operation not permitted") == 1


def test_a_second_shape_that_runs_out_of_memory_frees_the_first_and_falls_back(events, capsys):
    def function(x):
        if len(x) == 2 and events[-1:] == ["record"]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return len(x)

    captured = Captured(function, torch.device("cpu"))
    assert [captured(torch.zeros(size)) for size in (2, 2, 1, 1, 1, 2, 1)] == [2, 2, 1, 1, 1, 2, 1]
    assert (events, captured.graphs) == (["record", "replay", "record", "release"], {})
    assert "out of memory" in capsys.readouterr().err


def test_graphs_go_with_their_owner_with_no_collection(events):
    class Owner:
        def __init__(self):
            self.captured = Captured(self.run, torch.device("cpu"))

        def run(self, x):
            return x

    owner = Owner()
    for _ in range(3):
        owner.captured(torch.zeros(1))
    captured = weakref.ref(owner.captured)
    del owner
    assert captured() is None


def test_a_run_releases_its_graphs_however_it_ends(train, monkeypatch):
    class Failing(Callback):
        def on_step_end(self, step):
            raise ZeroDivisionError

    monkeypatch.setattr(Accelerated, "release", release := mock.Mock())
    with pytest.raises(ZeroDivisionError):
        train(callbacks=[Failing()])
    release.assert_called_once()


def test_a_host_that_waits_while_the_device_is_busy_is_not_reported(monkeypatch):
    reached = iter([100, 100, 200, 230])  # by the device, in milliseconds

    class Event:
        def __init__(self, enable_timing):
            self.at = next(reached)

        def record(self):
            pass

        def elapsed_time(self, later):
            return later.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    pace, slow_loader = Pace(by_cuda_events=True), map(time.sleep, [0.05, 0.05])
    for _ in range(2):
        pace.wait_for(slow_loader, 1)
    assert pace.idle_seconds() == 0.03
