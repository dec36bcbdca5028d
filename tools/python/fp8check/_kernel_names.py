"""Naming a code path by its GPU kernels and their compile-time settings. See docs/python.md.

Two calls that run the same code must get the same name, in any process. So whatever only follows
the size of the inputs is left out: it would make every shape a path of its own.
"""

import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_LONGEST_KERNEL = 100  # characters
_LONGEST_PATH = 300

_TILE = re.compile(
    r"block|tile|split|group|chunk|stage|warp|wave|vec|unroll|pad|^b_?[a-z]$", re.IGNORECASE
)
_LENGTH = re.compile(
    r"stride|len(gth)?s?(_|$)|size|dim|grid|count|^(n|num)_|^[a-z]$", re.IGNORECASE
)

# torch picks among these by size and alignment, for every copy, cast, sum and sort.
_TORCH_HELPER = re.compile(
    r"(at|at_cuda_detail|cub|thrust|rocprim|hipcub)::|_ZN(2at|14at_cuda_detail|7rocprim)"
    r"|elementwise_kernel|softmax_warp|Memcpy|Memset|memcpy|memset|__amd_rocclr"
)
_TORCH_MAIN_KERNEL = re.compile(r"[^<]*(norm|moments|gemm|attention)", re.IGNORECASE)
_NAMESPACE = re.compile(r"\w+::")


def _shortened(text: str, most: int) -> str:
    """The checksum keeps names apart that differ only in what is cut off."""
    return text if len(text) <= most else f"{text[: most - 12]}...#{zlib.crc32(text.encode()):08x}"


def _is_round(value: int) -> bool:
    return value <= 16 or value.bit_count() == 1


def _may_be_tile(value: int, lengths: Collection[int]) -> bool:
    return _is_round(value) or (value <= 256 and value not in lengths)


def _is_setting(name: str, value: Any, lengths: Collection[int]) -> bool:
    """Whether a constexpr chooses code. Its value cannot tell: BLOCK_K and K may both be 128."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value is not None and value is not False
    if isinstance(value, float) or "stride" in name.lower():
        return False
    if _TILE.search(name):
        return _may_be_tile(value, lengths)
    return not _LENGTH.search(name) and _is_round(value) and (value <= 1 or value not in lengths)


def setting_text(name: str, value: Any) -> str:
    if value is True:
        return name
    shown = getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))
    return f"{name}={shown}"


def triton_name(
    kernel: str, tuned: Mapping[str, Any], others: Mapping[str, Any], lengths: Collection[int]
) -> str:
    """`tuned` is an autotuner's config, and `others` has the constexprs and compiler options."""
    kept = [x for x in others.items() if x[0] not in tuned and _is_setting(*x, lengths)]
    kept.sort(key=lambda x: (not _TILE.search(x[0]), x[0].islower()))  # what tells most comes first
    settings = " ".join(setting_text(*setting) for setting in [*tuned.items(), *kept])
    return f"{kernel}({_shortened(settings, _LONGEST_KERNEL)})" if settings else kernel


def native_name(symbol: str, lengths: Collection[int]) -> str:
    """From a kernel's name in the profiler. Empty for one of torch's helpers."""
    name = symbol.replace("(anonymous namespace)::", "")
    name = re.sub(r"^(void|std::enable_if<.*?>::type) ", "", name)
    if _TORCH_HELPER.match(name) and not _TORCH_MAIN_KERNEL.match(name):
        return ""
    name = _NAMESPACE.sub("", _without_parameters(name)).replace(", ", ",").replace(" >", ">")
    name = re.sub(
        r"(?<=[<,])(\d+)[ul]*(?=[,>])",
        lambda number: number[1] if _may_be_tile(int(number[1]), lengths) else "_",
        name,
    )
    return _shortened(name, _LONGEST_KERNEL)


def _without_parameters(name: str) -> str:
    depth = 0
    for at, letter in enumerate(name):
        depth += (letter == "<") - (letter == ">")
        if letter == "(" and depth == 0:
            return name[:at].rstrip()
    return name


def path_name(triton: Iterable[str], symbols: Collection[str], lengths: Collection[int]) -> str:
    """From the names of a call's Triton launches, and the profiler's for its other kernels."""
    native = {native_name(symbol, lengths) for symbol in symbols} - {""}
    name = " + ".join([*sorted(set(triton)), *sorted(native)])
    return _shortened(name, _LONGEST_PATH) or ("torch operations" if symbols else "")
