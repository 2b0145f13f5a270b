"""Progress messages. They go to standard error, which leaves standard output to results."""

import logging
import sys


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


log = logging.getLogger("detr_yaml")
log.addHandler(_AboveProgressBars())
log.setLevel(logging.INFO)
log.propagate = False
