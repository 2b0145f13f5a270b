"""With their real libraries: offline, and against a store in the test's own folder."""

import pytest

from tests.helpers import stopped_and_resumed


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CONFIG", "CACHE", "DATA")}
    settings["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path / 'mlflow.db'}"
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def test_a_resumed_run_continues_each_record(train, tiny, shapes, capsys):
    mlflow, wandb = pytest.importorskip("mlflow"), pytest.importorskip("wandb")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = stopped_and_resumed(train, tiny, step=6, epochs=2, plots=True, wandb=True, mlflow=True, tensorboard=True)
    wandb.teardown()
    assert "failed" not in capsys.readouterr().err

    client = mlflow.MlflowClient()
    (record,) = client.search_runs([client.get_experiment_by_name("detr-yaml").experiment_id])
    assert [each.step for each in client.get_metric_history(record.info.run_id, "metrics/mAP50-95")] == [1, 2]
    assert (record.info.status, record.data.params["data"]) == ("FINISHED", shapes.name)
    assert "results.png" in [each.path for each in client.list_artifacts(record.info.run_id)]

    first, second = sorted(run.folder.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name and b"train/giou_loss" in first.read_bytes()
    assert b"results" in second.read_bytes() and list(second.parent.rglob("*.png"))

    assert "val_predictions" in EventAccumulator(str(run.folder)).Reload().Tags()["images"]


def test_a_tracker_that_fails_does_not_end_the_run(train, monkeypatch, capsys):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown://store")
    assert train(mlflow=True, epochs=1).finished
    assert "warning: mlflow failed, and the run goes on" in capsys.readouterr().err
