"""Checks on arguments, with messages that name the argument and what it accepts."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real

# The side of the widest window, in cells. A larger number is most likely meant in metres.
MAX_WINDOW = 129


def join_names(items: Iterable[object], limit: int = 12) -> str:
    """List the first `limit` items for a message, with strings in quotes, and count the rest.

    >>> join_names(["clay", "silt", "sand"], 2)
    "'clay', 'silt' and 1 more"
    """
    quoted = [repr(item) if isinstance(item, str) else str(item) for item in items]
    text = ", ".join(quoted[:limit])
    if len(quoted) > limit:
        text += f" and {len(quoted) - limit} more"
    return text


def require_known(names: Iterable[str], known: Collection[str], what: str) -> None:
    """Refuse names that are not in `known`, suggesting the nearest spelling. `what` says what they are names of."""
    unknown = [name for name in names if name not in known]
    if not unknown:
        return
    by_spelling = {name.strip().lower(): name for name in known}
    matches = difflib.get_close_matches(str(unknown[0]).lower(), by_spelling, n=1)
    hint = f" Did you mean {by_spelling[matches[0]]!r}?" if matches else ""
    raise ValueError(f"Unknown {what} {join_names(unknown)}.{hint} Choose from: {join_names(known, limit=30)}.")


def require_unique(names: Iterable[str], what: str, remedy: str) -> None:
    """Refuse names that occur twice. `what` says what they are names of, and `remedy` ends the message."""
    names = list(names)
    if len(set(names)) < len(names):
        repeated = sorted({name for name in names if names.count(name) > 1})
        raise ValueError(f"Duplicate {what} {join_names(repeated)}. {remedy}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse a `value` of the argument `name` that is not among the `choices`."""
    # A list, since a set or a dict would fail on a value that cannot be hashed.
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {join_names(choices)}, not {value!r}.")


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Return one name, or several, as a tuple of strings."""
    if isinstance(names, str):
        return (names,)
    return tuple(str(name) for name in names)


def as_integer(name: str, value: object, minimum: int = 1) -> int:
    """Return the argument `name` as an int, or raise unless it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def as_float(name: str, value: object, *, below: float = math.inf, allow_zero: bool = True) -> float:
    """Return the argument `name` as a float, or raise unless ``0 <= value < below``. 0 needs `allow_zero`."""
    if isinstance(value, Real) and 0 <= float(value) < below and (allow_zero or value != 0):
        return float(value)
    allowed = "of at least 0" if allow_zero else "above 0"
    if below < math.inf:
        allowed += f" and below {below:g}"
    raise ValueError(f"{name} must be a number {allowed}, not {value!r}.")


def as_windows(windows: int | Iterable[int]) -> tuple[int, ...]:
    """Return the distinct window sizes, smallest first, or raise unless all are odd and within the limit."""
    if not isinstance(windows, Iterable):
        windows = [windows]
    sizes = sorted({as_integer("A window", size) for size in windows})
    if not sizes:
        raise ValueError("windows is empty. Give at least one odd size, such as windows=(3, 9).")
    for size in sizes:
        if size % 2 == 0:
            raise ValueError(
                f"Window {size} is even, so it has no centre cell. Use an odd size: {size - 1} or {size + 1}."
            )
        if size > MAX_WINDOW:
            raise ValueError(
                f"Window {size} is past the limit of {MAX_WINDOW} cells. Windows count cells, not metres; "
                "for wider context, coarsen the cube."
            )
    return tuple(sizes)
