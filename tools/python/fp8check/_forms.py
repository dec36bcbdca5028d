"""What only strides and Python's types tell of a tensor. The checker settles the rest by shape."""

from typing import Any

import numpy as np

from ._arrays import arrays_of

_COLUMN_MAJOR = ("transposed", "tma-aligned", "packed-ue8m0")


def is_scalar_scale(name: str, value: Any) -> bool:
    is_number = isinstance(value, int | float | np.generic) and not isinstance(value, bool)
    return is_number and name.endswith("scale")


def as_given_to_checker(name: str, value: Any, layout: object) -> Any:
    """A number as an array, and column-major scales of a square shape in the order of memory."""
    if is_scalar_scale(name, value):
        return np.array([value], np.float32)
    if arrays_of(value) and layout in _COLUMN_MAJOR and value.ndim == 2:
        rows, columns = value.shape
        # Where the layout pads the rows, the shape already says which way round they are.
        if rows == columns and rows % _row_multiple(layout) == 0 and _strides(value)[0] == 1:
            return value.T
    return value


class ResultPlaces:
    """Finds the view of an output's buffer that has the shape of what one function returns.

    Scales of [rows, groups] keep a column-major layout only if their strides are that layout's.
    Square ones with those strides may also be a view of [groups, rows]. They are taken as the
    function's last results of another shape were, or else in the order of their memory.
    """

    def __init__(self) -> None:
        self._gives_stored_shape = False

    def place_for(self, value: Any, output: Any, layout: object) -> Any:
        if not arrays_of(value):
            return output
        if layout in _COLUMN_MAJOR and value.ndim == output.ndim == 2:
            (rows, groups), (down, across) = value.shape, _strides(value)
            has_stored_shape = tuple(value.shape) == tuple(output.shape)
            if rows != groups:
                self._gives_stored_shape = has_stored_shape
            if has_stored_shape and self._gives_stored_shape:
                return output
            is_stored_so = (rows == 1 or down == 1) and (groups == 1 or across == output.shape[1])
            padding = output.shape[1] - rows
            if is_stored_so and groups == len(output) and 0 <= padding < _row_multiple(layout):
                return output.T[:rows]
        if value.shape != output.shape and _without_ones(value) == _without_ones(output):
            axes = tuple(None if length == 1 else slice(None) for length in value.shape)
            return output.squeeze()[axes or ...]
        return output


def _row_multiple(layout: object) -> int:
    return 1 if layout == "transposed" else 4


def _without_ones(array: Any) -> list[int]:
    return [length for length in array.shape if length != 1]


def _strides(array: Any) -> list[int]:
    """In elements."""
    if isinstance(array, np.ndarray):
        return [stride // array.itemsize for stride in array.strides]
    return list(array.stride())
