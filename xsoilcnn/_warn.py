"""Warnings that point at the user's own line."""

import inspect
import warnings


def warn_user(message: str) -> None:
    """A fixed `stacklevel` would be right for only one of the calls that lead here, such as `train` or `fit`."""
    frame, level = inspect.currentframe(), 1
    while frame and (frame.f_globals.get("__package__") or "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
