"""Views memory by its address, so that one array of records can describe all the tensors of a network."""

from typing import Any

import numpy as np
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3_dueling_per.jit import compile_function


@intrinsic
def _cast_to_pointer(_: Any, address: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate_code


@compile_function
def view_floats(address: int, count: int | np.int64) -> np.ndarray:
    return carray(_cast_to_pointer(address), count, np.float32)  # type: ignore[call-arg, arg-type]


@compile_function
def view_indices(address: int, count: int) -> np.ndarray:
    return carray(_cast_to_pointer(address), count, np.int64)  # type: ignore[call-arg]
