"""Checks on arguments, with messages that name the argument and what it accepts."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real

MAX_WINDOW = 129


def join_names(items: Iterable[object], most: int = 12) -> str:
    """Quote the first few items for a message."""
    quoted = [repr(item) if isinstance(item, str) else str(item) for item in items]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def as_names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def require_known(names: Iterable[str], known: Collection[str], what: str) -> None:
    """Refuse names that are not in `known`, suggesting the nearest spelling."""
    unknown = [name for name in names if name not in known]
    if not unknown:
        return
    by_spelling = {name.strip().lower(): name for name in known}
    close = difflib.get_close_matches(str(unknown[0]).lower(), by_spelling, n=1)
    hint = f" Did you mean {by_spelling[close[0]]!r}?" if close else ""
    raise ValueError(f"Unknown {what} {join_names(unknown)}.{hint} Choose from: {join_names(known, 30)}.")


def require_unique(names: Iterable[str], what: str, remedy: str) -> None:
    ordered = list(names)
    if len(set(ordered)) < len(ordered):
        repeated = sorted({name for name in ordered if ordered.count(name) > 1})
        raise ValueError(f"Duplicate {what} {join_names(repeated)}. {remedy}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {join_names(choices)}, not {value!r}.")


def as_integer(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def as_float(name: str, value: object, *, below: float = math.inf, zero: bool = True) -> float:
    """Return `value` if it lies from 0 (excluded unless `zero`) up to, but not at, `below`."""
    if isinstance(value, Real) and 0 <= float(value) < below and (zero or value != 0):
        return float(value)
    upper = f" and below {below:g}" if below < math.inf else ""
    raise ValueError(f"{name} must be a number {'of at least' if zero else 'above'} 0{upper}, not {value!r}.")


def as_windows(windows: int | Iterable[int]) -> tuple[int, ...]:
    """Return distinct odd window sizes, smallest first."""
    given = windows if isinstance(windows, Iterable) else [windows]
    sizes = sorted({as_integer("A window", size) for size in given})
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
