"""Checking an adapter on the CPU."""

import fp8check
from fp8check import _adapters


def check(impl, kernel, shapes, waived=(), **keys):
    """In this process, since a worker would take seconds to import the library again."""
    adapter = _adapters.find(impl, kernel)
    options = {"arch": "cpu", "shapes": shapes, "level": "quick", **adapter.default_keys(), **keys}
    own = [name for name, limit in adapter.supports.items() if limit == "false" and name != "nan"]
    supports = dict.fromkeys(["strided", *own, *waived], False)
    return fp8check.check(adapter.fn, kernel=kernel, supports=supports, **options)
