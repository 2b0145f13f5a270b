"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

import functools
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


@contextmanager
def verbosity(verbose: bool) -> Iterator[None]:
    """If not `verbose`, there are only warnings, and no progress bars."""
    level = log.level
    log.setLevel(level if verbose else max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)


@functools.cache
def warn_once(message: str) -> None:
    """For what every epoch or every call would repeat."""
    log.warning(message)


def progress_bar(items: Any = None, *, shown: bool = True, **settings: Any) -> Any:
    """A tqdm bar, in a terminal or a notebook, but not in a log file."""
    from tqdm import tqdm

    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    shown = shown and log.isEnabledFor(logging.INFO)
    return tqdm(items, leave=False, disable=not (shown and (in_notebook or sys.stderr.isatty())), **settings)
