import itertools
import json
import re
import sys
import threading
import weakref
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from detr_yaml import DETR, UserError
from detr_yaml.data import pixels
from detr_yaml.inference.runner import TorchRunner
from detr_yaml.losses.boxes import iou_and_giou
from detr_yaml.report import explanations, lettering
from tests.helpers import write, write_image


@pytest.fixture
def detector(trained):
    return DETR(trained[0].best)


@pytest.fixture
def image(trained):
    return trained[1] / "val/images/0001.jpg"


def write_video(name, frames, size=(64, 48)):
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*"mp4v"), 25, size)
    for number in range(frames):
        writer.write(np.full((size[1], size[0], 3), number % 256, np.uint8))
    writer.release()
    return name


def test_every_kind_of_source_gives_the_same_boxes(detector, image):
    bgr, [expected] = cv2.imread(str(image)), detector.predict(image)
    tensor = torch.from_numpy(bgr[..., ::-1].copy()).permute(2, 0, 1)
    sources = [
        str(image),
        str(image.with_name("0001.*")),
        bgr,
        cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA),
        Image.fromarray(bgr[..., ::-1]),
        tensor,
        tensor[None] / 255,
    ]
    assert len(expected)
    assert all(torch.equal(result.boxes.data, expected.boxes.data) for result in detector.predict(sources))
    assert len(detector.predict(image.parent, batch=5)) == 24


@pytest.mark.parametrize(
    "source", [np.zeros((8, 8, 3)), torch.full((3, 8, 8), 255.0), torch.zeros(8, 8, 3), 1.5, "x.mp4"]
)
def test_a_source_that_would_be_misread_is_refused(detector, source):
    write("x.mp4", "not a video")
    with pytest.raises(UserError):
        detector.predict(source)


def test_results(detector, image):
    result = detector(cv2.resize(cv2.imread(str(image)), (320, 200)))[0]
    boxes = result.boxes
    torch.testing.assert_close(boxes.xyxyn * torch.tensor([320, 200] * 2), boxes.xyxy)
    torch.testing.assert_close(boxes.xywh[:, 2:], boxes.xyxy[:, 2:] - boxes.xyxy[:, :2])
    assert isinstance(boxes.cpu().numpy().xywhn, np.ndarray)
    assert [box.conf.item() for box in boxes] == sorted(result.conf.tolist(), reverse=True)
    assert result.summary()[0]["name"] == result.names[int(boxes.cls[0])]
    assert (result.plot() != result.orig_img).any()


def test_one_box_a_query_and_the_filters(detector, image):
    everything = detector.predict(image, conf=0)[0]
    assert len(everything) == len(everything.boxes.xyxy.unique(dim=0)) == 20
    assert torch.equal(detector.predict(image, conf=0, max_det=3)[0].conf, everything.conf[:3])
    assert torch.equal(
        detector.predict(image, conf=0, classes=["square", 2])[0].conf, everything.conf[everything.cls > 0]
    )
    assert len(detector.predict(image, conf=0, queries=5, layers=1)[0]) == 5
    for wrong, message in (({"classes": "sqare"}, "did you mean square"), ({"layers": 3}, "from 1 to 2")):
        with pytest.raises(UserError, match=message):
            detector.predict(image, **wrong)


def test_changes_to_the_model_are_used(detector, image):
    assert len(detector.predict(image)[0])
    with torch.no_grad():
        detector.model.head.dec_score_head[-1].bias -= 50
    assert not len(detector.predict(image)[0])


def test_val_and_predict_feed_the_same_tensor_with_exif_applied(detector, monkeypatch):
    exif, seen, call = Image.Exif(), [], TorchRunner.__call__
    exif[0x0112] = 6
    write_image("set/val/images/a.jpg", (700, 300), exif=exif)
    write("set/val/labels/a.txt", "0 .5 .5 .2 .2")
    write("set/classes.txt", "circle")
    monkeypatch.setattr(
        TorchRunner, "__call__", lambda runner, inputs: seen.append(inputs.pixels) or call(runner, inputs)
    )
    detector.val(data="set", plots=False)
    results = detector.predict(["set/val/images/a.jpg", Image.open("set/val/images/a.jpg")], batch=1)
    assert torch.equal(seen[0], seen[1])
    assert [result.orig_shape for result in results] == [(700, 300)] * 2


def test_outputs_never_collide_and_names_stay_text(cli, trained):
    checkpoint = torch.load(trained[0].best)
    names = checkpoint["names"] = ["../a,b", "=1+<i>", "猫/狗"]
    torch.save(checkpoint, "odd.pt")
    for name in ("a/1.jpg", "b/1.jpg", "b/1.png", "b/1-2.jpg"):
        write_image(f"in/{name}")
    cli("predict", "odd.pt", "source=in", "conf=0", "--save_txt", "--save_conf", "--save_json", "--save_crop")
    out = Path("runs/predict")
    document = json.loads((out / "predictions.json").read_text())
    assert len(list(out.glob("[ab]/*"))) == len(list(out.glob("labels/*/*.txt"))) == len(document["images"]) == 4
    assert np.loadtxt(out / "labels/a/1.txt").shape == (20, 6)
    assert ([category["name"] for category in document["categories"]], len(document["annotations"])) == (names, 80)
    assert {path.name for path in out.glob("crops/*")} <= {"_a,b", "=1+_i_", "猫_狗"}
    assert len(list(out.glob("crops/*/*/*.jpg"))) > 40


@pytest.mark.parametrize("fonts", [None, []], ids=["the system's fonts", "no fonts"])
def test_chinese_is_legible(fonts, monkeypatch):
    monkeypatch.setattr(lettering, "_system_fonts", lettering._system_fonts if fonts is None else lambda: fonts)
    lettering._font_for.cache_clear()
    lettering._ink.cache_clear()

    def drawn(text):
        canvas = np.full((40, 40, 3), 255, np.uint8)
        lettering.put_text(canvas, text, 2, 30, 24)
        return canvas.tobytes()

    assert len({drawn(text) for text in ("猫", "狗", "?", " ")}) == 4


def test_an_unreadable_image_does_not_cost_the_others(cli, trained):
    write("in/a.jpg", "junk"), write_image("in/b.jpg")
    assert "a.jpg: not an image" in cli("predict", trained[0].best, "source=in", status=2).err
    assert Path("runs/predict/b.jpg").is_file()


def test_python_returns_the_readable_images_and_names_the_others(detector, capsys):
    write("in/a.jpg", "junk"), write_image("in/b.jpg")
    assert [Path(result.path).name for result in detector.predict("in")] == ["b.jpg"]
    assert re.search(r"warning: 1 file could not be read.*\n.*a\.jpg: not an image", capsys.readouterr().err)
    with pytest.raises(UserError, match="not an image"):
        detector.predict("in/a.jpg")


@pytest.mark.parametrize("tile", [0, 112])
def test_val_counts_the_boxes_that_predict_gives(detector, trained, tile):
    how = {"tile": tile, "amp": False}
    metrics = detector.val(trained[1], plots=False, **how)
    results = detector.predict(trained[1] / "val/images", conf=metrics["best_conf"], **how)
    given = np.bincount(torch.cat([result.cls for result in results]).int())
    counted = [entry["recall"] * entry["boxes"] / entry["precision"] for entry in metrics["classes"]]
    assert given.tolist() == pytest.approx(counted)
    assert given.min() > 10


def test_a_query_that_is_sure_of_two_classes_counts_once_in_precision_but_twice_in_ap(detector, trained):
    before = detector.val(trained[1], amp=False, plots=False)
    scores = detector.model.head.dec_score_head[-1]
    with torch.no_grad():  # every circle is now nearly as surely a square
        scores.weight[1], scores.bias[1] = scores.weight[0], scores.bias[0] - 0.01
    after = detector.val(trained[1], amp=False, plots=False)
    assert after["classes"][1]["precision"] == after["classes"][1]["recall"] == 0 < before["classes"][1]["recall"]
    saved = json.loads((after.save_dir / "predictions.json").read_text())
    assert any(entry["category_id"] == 1 and entry["score"] > after["best_conf"] for entry in saved)


def test_video_in_and_out(cli, trained):
    cli("predict", trained[0].best, f"source={write_video('v.mp4', 11)}", "vid_stride=2", "batch=4", "--save_txt")
    saved = cv2.VideoCapture("runs/predict/v.mp4")
    assert (saved.get(cv2.CAP_PROP_FRAME_COUNT), saved.get(cv2.CAP_PROP_FPS)) == (6, 12.5)
    assert Path("runs/predict/labels/v/000010.txt").is_file()


def test_a_camera_streams(detector, monkeypatch):
    capture, video = cv2.VideoCapture, write_video("v.mp4", 3)
    monkeypatch.setattr(cv2, "VideoCapture", lambda number: capture({0: video}[number]))
    numbers = [result.frame for result in itertools.islice(detector.predict(0, stream=True), 3)]
    assert numbers == sorted(set(numbers))
    assert len(numbers) == 3
    with pytest.raises(UserError, match="stream=True"):
        detector.predict(0)


def test_memory_is_flat_over_3000_frames(detector):
    results = detector.predict(write_video("v.mp4", 3000, (320, 240)), stream=True, batch=10, save=True, save_json=True)
    sizes = [psutil.Process().memory_info().rss for result in results if result.frame % 500 == 499]
    assert len(sizes) == 6
    assert sizes[-1] - sizes[0] < 30e6  # the frames alone would be 570 MB


def test_tiles_find_what_the_whole_image_is_too_coarse_for(detector, image):
    scene, large = cv2.imread(str(image)), np.full((640, 800, 3), 40, np.uint8)
    large[240:400, 384:544] = scene
    expected = detector.predict(scene, conf=0.4)[0].boxes.xywh + torch.tensor([384, 240, 0, 0])
    tiled = detector.predict(large, conf=0.3, tile=160)[0].boxes.xywh
    assert len(expected)
    assert (iou_and_giou(expected[:, None], tiled)[0].amax(1) > 0.5).all()


def test_explain(cli, trained, image):
    paths = cli("explain", trained[0].best, f"source={image}", "rows=2,7").out.split()
    assert [Path(path).name for path in paths] == ["row2.jpg", "row7.jpg", "sampling_points.jpg"]
    assert all(cv2.imread(path).std() > 10 for path in paths)
    assert "row 8 gives no feature map" in cli("explain", trained[0].best, f"source={image}", "rows=8", status=2).err


def test_a_folder_is_searched_without_the_earlier_results_in_it(cli, trained):
    write_image("a.jpg")
    assert [len(cli("predict", trained[0].best, "source=.").out.splitlines()) for _ in range(2)] == [1, 1]


def test_an_edited_model_warns_of_untrained_rows(cli, trained, tiny, image):
    write("m.yaml", f"extends: {tiny}\nswap: {{RepC3: C2f}}\nauthor: me")
    said = cli("predict", "m.yaml", f"pretrained={trained[0].best}", f"source={image}").err
    assert "untrained (rows: 7)" in said
    assert "no row uses 'author'" in said


def test_a_heat_map_is_hottest_on_what_was_detected(detector, image, monkeypatch):
    drawn, save = [], explanations.save_heat_map
    monkeypatch.setattr(explanations, "save_heat_map", lambda *arguments: drawn.append(arguments) or save(*arguments))
    path, _ = detector.explain(image, rows=[2], conf=0.3)
    [(_, picture, heat, found)] = drawn
    on_objects = np.zeros(heat.shape, bool)
    for left, top, right, bottom in found[0] * len(heat):
        on_objects[int(top) : int(bottom) + 1, int(left) : int(right) + 1] = True
    assert heat[on_objects].mean() > 2 * heat[~on_objects].mean() > 0
    blank = save(Path("blank.jpg"), picture, np.zeros_like(heat), found)
    assert np.abs(cv2.imread(str(path)).astype(int) - cv2.imread(str(blank))).max() > 50


def test_large_photographs_are_not_held_by_the_batch(detector, monkeypatch):
    """In validation none stays at full size. Results carry theirs, so prediction bounds its batches by their bytes."""
    for index in range(12):
        write_image(f"set/val/images/{index}.png", (400, 300))
        write(f"set/val/labels/{index}.txt", "0 .5 .5 .2 .2")
    write("set/classes.txt", "circle")
    alive, most, threads, read = weakref.WeakValueDictionary(), [], set(), pixels.convert_image

    def watched(*arguments):
        picture = read(*arguments)
        alive[id(picture)] = picture
        most.append(len(alive))
        threads.add(threading.current_thread().name.startswith("loader"))
        return picture

    monkeypatch.setattr(pixels, "convert_image", watched)
    detector.val(data="set", batch=12, workers=1, plots=False)
    assert (max(most), threads) == (1, {True})
    monkeypatch.setattr("detr_yaml.inference.detection._HELD_BYTES", 500_000)
    most.clear(), threads.clear()
    assert sum(1 for _ in detector.predict("set/val/images", batch=12, workers=0, stream=True)) == 12
    assert max(most) <= 5
    assert threads == {False}


@pytest.mark.parametrize(("imgsz", "batches"), [(64, [16, 8]), (320, [4] * 6), (640, [1] * 24)])
def test_a_cpu_takes_as_many_images_at_once_as_keep_it_busy(trained, image, monkeypatch, imgsz, batches):
    seen, run = [], TorchRunner.__call__
    monkeypatch.setattr(TorchRunner, "__call__", lambda self, x: seen.append(len(x.pixels)) or run(self, x))
    assert len(DETR(trained[0].best, imgsz=imgsz).predict(image.parent, device="cpu")) == 24
    assert seen == batches


def test_a_batch_that_does_not_fit_is_run_in_parts(detector, trained, monkeypatch):
    expected, run = detector.val(data=trained[1], batch=3, plots=False)["map"], TorchRunner._run

    def small_device(runner, pixels, mask):
        if len(pixels) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(runner, pixels, mask)

    monkeypatch.setattr(TorchRunner, "_run", small_device)
    assert detector.val(data=trained[1], batch=24, plots=False)["map"] == expected


def test_output_that_is_not_finite_is_an_error(detector, trained, image):
    detector.model.head.dec_score_head[-1].bias.data[0] = torch.nan
    for call in (lambda: detector.val(data=trained[1]), lambda: detector.predict(image)):
        with pytest.raises(UserError, match="NaN or infinity"):
            call()


def test_a_damaged_video_is_named_and_stops_nothing_else(cli, trained):
    Path("videos").mkdir()
    writer = cv2.VideoWriter("videos/a.avi", cv2.VideoWriter.fourcc(*"MJPG"), 25, (64, 48))
    for _ in range(40):
        writer.write(np.zeros((48, 64, 3), np.uint8))
    writer.release()
    whole = Path("videos/a.avi").read_bytes()
    write("videos/a.avi", whole[: len(whole) * 2 // 3]), write("videos/b.mp4", "junk"), write_video("videos/c.mp4", 4)
    message = cli("predict", trained[0].best, "source=videos", status=2).err
    assert re.search(r"a\.avi broke off after \d+ of its 40 frames\n.*b\.mp4: not a video", message)
    assert cv2.VideoCapture("runs/predict/c.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 4


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_a_video_that_did_not_fit_on_the_disk_is_an_error(detector):
    import resource

    video, limits = write_video("v.mp4", 30, (320, 240)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UserError, match="0 of the 30 frames that were written"):
            detector.predict(video, save=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_what_plot_draws(detector, image):
    result = detector.predict(image)[0]
    settings = [{"labels": False}, {"conf": False}, {}]
    painted = [(result.plot(**each) != result.orig_img).any(2).sum() for each in settings]
    assert 0 < painted[0] < painted[1] != painted[2]
    assert (result.plot(labels=False, line_width=4) != result.orig_img).any(2).sum() > 2 * painted[0]


def test_explain_puts_models_and_images_side_by_side_for_a_class(cli, trained, image):
    run, name = trained[0], DETR(trained[0].best).names[1]
    words = [run.best, run.last, f"source={image.parent}/000[12].jpg", f"classes={name}", "method=gradcam++", "rows=7"]
    sheet, *others = cli("explain", *words).out.split()
    assert cv2.imread(sheet).shape[1] > 3 * 480 and len(others) == 2 * 2 * 2
    assert Path(others[2]).parts[-2:] == ("0001", "model2_row7.jpg")


@pytest.mark.parametrize("method", ["gradcam", "xgradcam", "hirescam", "layercam", "eigencam", "eigengradcam"])
def test_each_kind_of_heat_map_is_drawn(method, detector, image):
    heat = cv2.imread(str(detector.explain(image, rows=[7], method=method)[0]))[:, 800:]
    assert np.ptp(heat.astype(int) @ [-1, 0, 1]) > 100


def test_a_receptive_field_is_within_its_rows_reach_and_grows_with_depth(detector, image, monkeypatch):
    drawn = {}
    monkeypatch.setattr(explanations, "save_receptive_fields", lambda path, fields: drawn.update(fields))
    detector.explain(image.parent, method="erf", rows=[1, 3])
    near, far = drawn.values()
    assert np.ptp(np.nonzero(near), axis=1).tolist() == [6, 6]  # two strided 3x3 convolutions see 7 pixels
    assert explanations.central_area(near, 0.5) < explanations.central_area(far, 0.5) < 0.5
