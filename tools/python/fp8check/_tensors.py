"""Judging and computing tensors in hand."""

from collections.abc import Mapping
from typing import Any

from . import _core
from ._arrays import arch_of, arrays_of, pack
from ._forms import as_given_to_checker
from ._keys import File, key_texts, path_of
from ._report import Report


def verify(
    *, kernel: str, arch: str | None = None, profile: File = None, **tensors_and_keys: Any
) -> Report:
    """Judges every element of the outputs (`out=`, ...), given the inputs and contract keys.

    With no `arch`, the GPU that holds the tensors decides.
    """
    file = path_of("profile", profile)
    return Report(_core.verify(case_of("tensors", kernel, arch, tensors_and_keys), file))


def reference(
    *, kernel: str, arch: str | None = None, profile: File = None, **tensors_and_keys: Any
) -> Any:
    """The output (a tuple for several), bit for bit as the arch's default schedule computes it.

    It has the framework and the device of the first tensor.
    """
    file = path_of("profile", profile)
    filled = _core.reference(case_of("tensors", kernel, arch, tensors_and_keys), file)
    arrays = next(filter(None, map(arrays_of, tensors_and_keys.values())))
    outputs = tuple(arrays.from_bytes(*packed) for packed in filled.outputs().values())
    return outputs[0] if len(outputs) == 1 else outputs


def case_of(name: str, kernel: str, arch: str | None, values: Mapping[str, Any]) -> _core.Case:
    """Arrays among the values are its tensors, and the rest are its keys."""
    inputs = _core.inputs(kernel)
    places = {key: arrays for key, value in values.items() if (arrays := arrays_of(value))}
    gpu = next(filter(None, (arrays.gpu() for arrays in places.values())), None)
    arch = arch or arch_of(gpu)
    # A key may have the name of an optional tensor, and then says whether there is one.
    tensors = {
        key: pack(key, as_given_to_checker(key, value, values.get(f"{key}_layout")))
        for key, value in values.items()
        if key in places
        or (key in (*inputs, "out_scale") and not isinstance(value, bool | str | None))
    }
    keys = key_texts({key: value for key, value in values.items() if key not in tensors})
    return _core.make_case(name, kernel, arch, keys, tensors, {"device": gpu[1]} if gpu else {})
