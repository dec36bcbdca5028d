"""Checking an adapter on the CPU."""

import fp8check
from fp8check import _adapters


def check(impl, kernel, shapes, **keys):
    """In this process, since a worker would take seconds to import the library again."""
    adapter = _adapters.find(impl, kernel)
    options = {"arch": "cpu", "shapes": shapes, "level": "quick", **adapter.default_keys(), **keys}
    return fp8check.check(adapter.fn, kernel=kernel, supports={"strided": False}, **options)
