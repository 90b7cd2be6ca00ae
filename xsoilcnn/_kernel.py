"""How every numba kernel is compiled."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function) -> Function:
    """Compile `function` to serial code that releases the GIL, since Dask supplies the threads.

    Of the fast-math flags only fused multiply-add is on: the others would hide NaN.
    """
    return _compiled(function, {"contract"})


def summing_kernel(function: Function) -> Function:
    """A `kernel` that may add in any order, so that its sums use vector instructions."""
    return _compiled(function, {"contract", "reassoc"})


def _compiled(function: Function, flags: set[str]) -> Function:
    compile_ = partial(numba.njit, nogil=True, fastmath=flags, error_model="numpy")
    try:
        return cast(Function, compile_(cache=True)(function))
    except RuntimeError:
        # numba can write no cache, as in a read-only container, so each process compiles anew.
        return cast(Function, compile_()(function))
