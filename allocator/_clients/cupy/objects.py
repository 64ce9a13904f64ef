"""Finding objects of which CuPy keeps no list."""

import gc
from typing import Any


def all_objects() -> list[Any]:
    """It undoes `gc.freeze()`, which hides objects. Freezing again could leak the newer ones."""
    gc.unfreeze()
    return gc.get_objects()
