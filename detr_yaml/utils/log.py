"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno == logging.WARNING else ""
        with suppress(OSError):  # a terminal that has hung up must not keep a run from saving
            tqdm.write(prefix + self.format(record), file=sys.stderr)


log = logging.getLogger("detr_yaml")
log.addHandler(_AboveProgressBars())
log.setLevel(logging.INFO)
log.propagate = False
warned: set[str] = set()


@contextmanager
def verbosity(verbose: bool) -> Iterator[None]:
    """If not `verbose`, there are only warnings, and no progress bars."""
    level = log.level
    log.setLevel(level if verbose else max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)


def warn_once(message: str, example: str = "") -> None:
    """For what every epoch, call or image would repeat. Only the first `example` is given."""
    if message not in warned:
        warned.add(message)
        log.warning(f"{message} (the first is {example})" if example else message)


def in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def progress_bar(items: Any = None, *, shown: bool = True, **settings: Any) -> Any:
    """A tqdm bar, in a terminal or a notebook, but not in a log file."""
    from tqdm import tqdm

    shown = shown and log.isEnabledFor(logging.INFO)
    return tqdm(items, leave=False, disable=not (shown and (in_notebook() or sys.stderr.isatty())), **settings)
