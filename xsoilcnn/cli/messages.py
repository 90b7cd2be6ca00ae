"""Errors, warnings and progress as single lines on standard error, in the command line's own terms."""

import logging
import re
import warnings
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from xsoilcnn import XsoilcnnWarning

# Errors whose message says all that a user needs.
EXPECTED = (ValueError, OSError, ArithmeticError, TypeError)
# Remedies in the library's messages that take another form on the command line.
SPELLINGS = {
    r"xs\.open_predictors\((?:\[\.\.\.\]|\.\.\.), ([^()]*)\)": r"\1",
    r"nodata=\{'(.*?)': (.*?)\}": r"nodata=\1=\2",
    r"xs\.from_table": "--from-table",
    r"hoose a new store": "hoose another --out",
    r"depth=None": "--pool-depths",
    r"depth=\('(.*?)', '(.*?)'\)": r"--depth \1 \2",
    r"probe=False": "--no-probe",
    r"transform=None": "no --transform",
    r"samples\.dsm\.dropped(?: or model\.dropped)?": "report.md",
    r"\b(variable|depth|band)s=": r"--\1 ",
}


class _OneLine(logging.Formatter):
    def __init__(self, keywords: Collection[str]) -> None:
        super().__init__()
        self._keywords = keywords

    def format(self, record: logging.LogRecord) -> str:
        text = " ".join(record.getMessage().split())
        if record.levelno == logging.INFO:
            return f"xsoilcnn: {text}"
        return f"xsoilcnn: {record.levelname.lower()}: {as_options(text, self._keywords)}"


@contextmanager
def messages_to_stderr(options: Namespace) -> Iterator[None]:
    """Show the package's log records, and all warnings, one to a line."""
    logger = logging.getLogger("xsoilcnn")
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(vars(options)))
    level = logger.level
    logger.setLevel(logging.WARNING if options.quiet else logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", XsoilcnnWarning)
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def describe_error(error: Exception) -> str:
    """Return an error's message with its notes, and with its type if it is not an expected one."""
    text = " ".join([str(error), *getattr(error, "__notes__", ())])
    return text if isinstance(error, EXPECTED) else f"{type(error).__name__}: {text} (--debug shows the traceback)"


def as_options(message: str, keywords: Collection[str]) -> str:
    """Turn a remedy's keywords into options.

    >>> as_options("Pass crs='EPSG:4326', or target_min=0, with x= and y=.", ["crs", "target_min", "x", "y"])
    'Pass --crs EPSG:4326, or --target-min 0, with --x and --y.'
    """

    def option(match: re.Match[str]) -> str:
        return f"--{match[1].replace('_', '-')} {match[2] or ''}" if match[1] in keywords else match[0]

    for pattern, spelling in SPELLINGS.items():
        message = re.sub(pattern, spelling, message)
    message = re.sub(r"(?<![\w'(-])(\w+)=(?:\[?'([^']*)'\]?)?", option, message)
    return re.sub(r"(--[a-z-]+) (?=[ .,;])", r"\1", message)
