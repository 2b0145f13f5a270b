"""Against a camera of the test's own, on the loopback address."""

import base64
import itertools
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from detr_yaml import DETR, UserError
from detr_yaml.cli import main
from detr_yaml.data import video
from detr_yaml.inference.outputs import Outputs
from detr_yaml.utils.errors import without_secrets
from tests.helpers import ROOT, write, write_image

PASSWORD, FRAME_SECONDS = "hunter2", 0.01


class Camera(BaseHTTPRequestHandler):
    """Each frame is as bright as its number. Each connection is dropped after the next of `server.lengths` frames."""

    def do_GET(self):
        if self.headers.get("Authorization") != "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode():
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            return self.end_headers()
        if self.path.startswith("/snapshot"):
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(cv2.imencode(".jpg", np.zeros((48, 64, 3), np.uint8))[1].tobytes())
        if (file := Path(self.path.partition("?")[0][1:])).is_file():
            self.send_response(200)
            if "chunked" not in self.path:
                self.send_header("Content-Length", str(file.stat().st_size))
            self.end_headers()
            return self.wfile.write(file.read_bytes())
        if not self.server.lengths or "Python" in self.headers["User-Agent"]:
            return self.send_error(503)
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        for _ in range(self.server.lengths.pop(0)):
            self.server.sent += 1
            jpeg = cv2.imencode(".jpg", np.full((48, 64, 3), self.server.sent, np.uint8))[1].tobytes()
            self.wfile.write(
                b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
            )
            time.sleep(FRAME_SECONDS)
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def camera(monkeypatch):
    monkeypatch.setattr(video, "RETRY_SECONDS", (0.01, 0.01))
    for proxy in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(proxy, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        server.sent, server.url = 0, f"http://me:{PASSWORD}@127.0.0.1:{server.server_port}/live.mjpg?token={PASSWORD}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_slow_reader_gets_the_newest_frame_across_a_dropped_connection(camera, trained):
    camera.lengths = [100, 140]
    results = DETR(trained[0].best).predict(camera.url, stream=True)
    first = next(results)
    while camera.lengths or camera.sent < 240:
        time.sleep(FRAME_SECONDS)
    time.sleep(1)
    assert next(results).orig_img.mean() > 230
    assert first.path == f"http://127.0.0.1:{camera.server_port}/live.mjpg"
    with pytest.raises(UserError, match="broke off after"):
        list(results)


def test_the_password_is_neither_printed_nor_saved(camera, trained, capfd):

    camera.lengths = [60, 60]
    assert main(["predict", str(trained[0].best), f"source={camera.url}", "--save_json", "--save_txt"]) == 2
    assert main(["predict", str(trained[0].best), f"source={camera.url}"]) == 2
    assert main(["predict", str(trained[0].best), camera.url]) == 2
    printed = "".join(capfd.readouterr())
    assert "trying again" in printed and "cannot open" in printed and PASSWORD not in printed
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert Path("runs/predict/stream0.mp4") in files
    assert not any(PASSWORD in str(path) or PASSWORD.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize("url", ["rtsp://me:p@ss/w#rd@cam:554/live", "rtsp://cam:554/live?pwd=w#rd"])
def test_odd_passwords(url):
    assert without_secrets(f"cannot read '{url}' at all") == "cannot read 'rtsp://cam:554/live' at all"
    assert "w0rd" not in without_secrets("rtsp://cam/user=me&password=w0rd&channel=1")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://cam/live?user=me@home.org&token=SECRET", "http://cam/live"),
        ("http://me:SECRET@cam:80/live?pwd=p@SECRET", "http://cam:80/live"),
        ("rtsp://me:SECRET?SECRET@cam/live", "rtsp://***"),
        ("http://cam/live?note=it's a&token=SECRET", "http://cam/live"),
        ("rtsp://cam/user=me&password=a_b@SECRET&channel=1", "rtsp://cam/user=me&password=***&channel=1"),
        ("rtps://me:a SECRET@cam/live", "rtps://cam/live"),
    ],
)
def test_no_reading_of_a_url_shows_a_secret(url, shown):
    assert without_secrets(url) == shown == without_secrets(shown)
    assert without_secrets(f"no {url!r} here") == f"no {repr(url)[0]}{shown}{repr(url)[0]} here"


@pytest.mark.parametrize("source", ["rtps://me:SECRET@cam/live", "me:SECRET@cam/live"])
def test_a_mistyped_url_is_not_shown(cli, tiny, source):
    error = cli("predict", tiny, f"source={source}", status=2).err
    assert "must start with" in error and "SECRET" not in error and "rtsp://, " in error


def test_a_url_that_gives_one_frame_is_a_picture(camera, trained):
    (result,) = DETR(trained[0].best).predict(camera.url.replace("live.mjpg", "snapshot"), save=True)
    assert result.frame is None and Path("runs/predict/image0.jpg").is_file()


def test_a_picture_by_url_is_read_as_its_file_is(camera, trained):
    turned = Image.Exif()
    turned[0x0112] = 6
    write_image("turned.jpg", exif=turned)
    cv2.imwrite("deep.png", np.random.default_rng(0).integers(3000, 3400, (40, 50), dtype=np.uint16))
    cv2.imwrite("clear.png", np.random.default_rng(0).integers(0, 256, (40, 50, 4), dtype=np.uint8))
    for name in ("turned.jpg", "deep.png", "clear.png"):
        by_url, by_path = DETR(trained[0].best).predict([camera.url.replace("live.mjpg", name), name])
        assert by_url.frame is None and np.array_equal(by_url.orig_img, by_path.orig_img)


@pytest.mark.parametrize("query", ["?", "?chunked&"])
def test_a_video_that_states_no_frame_count_is_played_once(query, camera, trained):
    writer = cv2.VideoWriter("clip.ts", cv2.VideoWriter.fourcc(*"mp4v"), 25, (64, 48))
    for number in range(12):
        writer.write(np.full((48, 64, 3), 20 * number, np.uint8))
    writer.release()
    results = DETR(trained[0].best).predict(camera.url.replace("live.mjpg?", f"clip.ts{query}"), stream=True)
    numbers = [result.frame for result in itertools.islice(results, 30)]
    assert numbers == list(range(12)) if query == "?" else 0 < numbers[-1] < 12


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("openssl"), reason="needs Linux and openssl")
def test_https_trusts_the_systems_roots(camera, trained, monkeypatch, tmp_path):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out root.pem -subj /CN=camera -addext"
    subprocess.run(["openssl", *request.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("root.pem", "key.pem")
    camera.socket, camera.lengths = context.wrap_socket(camera.socket, server_side=True), [20]
    roots = ssl.get_default_verify_paths()._replace(cafile=str(tmp_path / "root.pem"))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: roots)
    monkeypatch.setenv("SSL_CERT_FILE", "")  # so that what the product sets is undone
    monkeypatch.delenv("SSL_CERT_FILE")
    results = DETR(trained[0].best).predict(camera.url.replace("http:", "https:"), stream=True)
    assert next(results).orig_shape == (48, 64)
    assert os.environ["SSL_CERT_FILE"] == roots.cafile


def test_no_password_is_shown_for_a_bad_segment_a_model_or_a_path(camera, trained, capfd):
    write("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nbad.ts\n#EXT-X-ENDLIST\n")
    write("bad.ts", "not a video")
    cv2.VideoCapture("bad.ts")  # a program's own use of FFmpeg, which settles OpenCV's level of logging
    camera.lengths = []
    assert main(["predict", str(trained[0].best), f"source={camera.url.replace('live.mjpg', 'list.m3u8')}"]) == 2
    for model in (camera.url, camera.url.replace("live.mjpg?", "best.pt?") + ".pt"):
        assert main(["predict", model, "source=bad.ts"]) == 2
    with pytest.raises(UserError, match="must be text") as raised:
        DETR(trained[0].best).predict(Path(camera.url))
    assert PASSWORD not in "".join(capfd.readouterr()) + str(raised.value)


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGTERM to catch")
def test_sigterm_ends_a_stream_with_its_results_saved(camera, trained, monkeypatch):
    camera.lengths, real = [250], Outputs.write

    def write_and_signal(outputs, frame, result):
        real(outputs, frame, result)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Outputs, "write", write_and_signal)
    assert main(["predict", str(trained[0].best), f"source={camera.url}", "--save_json"]) == 0
    assert len(json.loads(Path("runs/predict/predictions.json").read_text())["images"]) == 1
    assert cv2.VideoCapture("runs/predict/stream0.mp4").read()[0]


def test_the_documented_tracking_counts_what_crosses_the_line(trained):
    pytest.importorskip("trackers")
    writer = cv2.VideoWriter("street.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 25, (160, 160))
    for x in range(30, 130, 3):
        writer.write(
            cv2.rectangle(np.full((160, 160, 3), 40, np.uint8), (x - 20, 60), (x + 20, 100), (90, 250, 200), -1)
        )
    writer.release()
    DETR(trained[0].best).save("best.pt")
    code = re.search(r"```python\n(import supervision.*?)```", (ROOT / "docs/deploy.md").read_text("utf-8"), re.DOTALL)[
        1
    ]
    exec(code.replace("Point(320, 0), sv.Point(320, 480)", "Point(80, 0), sv.Point(80, 160)"), names := {})
    assert len(code.strip().splitlines()) <= 12
    assert sorted([names["line"].in_count, names["line"].out_count]) == [0, 1]
