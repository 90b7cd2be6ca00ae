"""The package's warnings.

One rule tells a warning from a log record. A *warning* is a doubt that the caller can settle: the call went on, but
an input or a result may not be what they meant. A *log record* is an account of what was done, such as the rows or
files that were left out. Whatever is found on a worker is logged too, since a warning would not reach the caller.
"""

import inspect
import warnings
from pathlib import Path

PACKAGE_FOLDER = Path(__file__).parents[1]


class XsoilcnnWarning(UserWarning):
    """The category of every warning that xsoilcnn gives.

    Examples
    --------
    >>> import warnings
    >>> import xsoilcnn as xs
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", xs.XsoilcnnWarning)
    """


def warn_user(message: str) -> None:
    """Warn from the first line outside the package.

    A fixed `stacklevel` would be right for only one of the calls that lead here, such as `train` or `fit`.
    """
    frame = inspect.currentframe()
    level = 1
    while frame and Path(frame.f_code.co_filename).is_relative_to(PACKAGE_FOLDER):
        frame = frame.f_back
        level += 1
    warnings.warn(message, XsoilcnnWarning, stacklevel=level)
