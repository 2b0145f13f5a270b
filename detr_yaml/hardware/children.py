"""Running a function in another process, which ends when its parent does.

multiprocessing and torch's launcher would import the user's script again in each child, so a script with no
`if __name__ == "__main__"` would train twice.
"""

import faulthandler
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from detr_yaml.utils.errors import UserError

_ERROR_LINE = re.compile(r"^(?:[\w.]*(?:Error|Exception)\b|error:).*", re.MULTILINE)


class ChildFailed(Exception):
    pass


def start(function: Callable[..., object], *arguments: Any, stdout: Any = None, stderr: Any = None) -> subprocess.Popen:
    """The function and its arguments must be picklable."""
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path or str(Path.cwd()) for path in sys.path)}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, env=environment)
    assert process.stdin is not None
    with suppress(OSError), process.stdin:  # if it has died already, its status will say so
        pickle.dump((function, arguments), process.stdin)
    return process


def call(function: Callable[..., Any], *arguments: Any, seconds: float) -> Any:
    """The function's result. Raises `ChildFailed` if it crashes or takes too long."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        result, transcript = Path(folder, "result"), Path(folder, "transcript")
        with transcript.open("wb") as output:
            process = start(_store_result, result, function, arguments, stdout=output, stderr=output)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise ChildFailed(f"it did not finish in {seconds:g} s") from None
        finally:
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot be killed
                process.wait(5)
        if status or not result.is_file():
            raise ChildFailed(failure_reason(transcript, status))
        return pickle.loads(result.read_bytes())


def forked[Item](work: Callable[[], Iterator[Item]]) -> Iterator[Item]:
    """What `work` yields in a copy of this process. Raises `ChildFailed` if that crashes."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def serve() -> None:
        for item in work():
            sender.send([item])
        sender.send([])

    with warnings.catch_warnings(action="ignore"):  # about other threads, which the copy does not need
        child = os.fork()
    if not child:
        try:
            faulthandler.disable()
            receiver.close()
            # OpenMP keeps a pool for each thread that uses it, and the main thread's has not come along.
            thread = threading.Thread(target=serve)
            thread.start()
            thread.join()
        finally:
            os._exit(0)
    sender.close()
    try:
        while items := receiver.recv():
            yield items[0]
    except EOFError:
        raise ChildFailed("it ended early") from None
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def failure_reason(transcript: Path, status: int) -> str:
    errors = _ERROR_LINE.findall(transcript.read_text(errors="replace"))
    return errors[-1][:300] if errors else f"it ended with status {status}"


def _store_result(path: Path, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    path.write_bytes(pickle.dumps(function(*arguments)))


def _end_with(parent: int) -> None:
    """An orphan would hold its GPU and go on writing. It polls: on Windows, a blocked read stops libraries loading."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def _main() -> None:
    threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which the abrupt exit below would leak
    status = 1
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
        function(*arguments)
        status = 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        pass
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # the interpreter's own shutdown could wait for a device or a peer


if __name__ == "__main__":
    _main()
