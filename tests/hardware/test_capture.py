"""When `Captured` calls, records and replays, with stand-ins for CUDA's graphs and streams."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from detr_yaml.hardware.cuda.capture import Captured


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
