"""How every numba kernel is compiled."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function) -> Function:
    """Compile `function` to serial code that releases the GIL, since Dask supplies the threads.

    Of the fast-math flags only fused multiply-add is on: the others would hide NaN.
    """
    compile_ = numba.njit(nogil=True, cache=True, fastmath={"contract"}, error_model="numpy")
    return cast(Function, compile_(function))
