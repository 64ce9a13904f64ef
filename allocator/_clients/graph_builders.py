"""Watching cuda.core's graph builders for open captures, which a synchronise would break.

They capture on untracked streams. Only a builder that owns its stream can safely be asked.
"""

import functools
import weakref
from typing import Any

from cuda import core

from .._cuda.streams import capture_on
from .._device import unmet
from .._device.device import get_device


@functools.cache
def watch() -> None:
    create = core.Device.create_graph_builder

    @functools.wraps(create)
    def create_graph_builder(device: Any, *arguments: Any, **keywords: Any) -> Any:
        builder = create(device, *arguments, **keywords)
        probes = get_device(device.device_id).capture_probes
        probes.add(probe := functools.partial(_is_building, weakref.ref(builder)))
        weakref.finalize(builder, probes.discard, probe).atexit = False
        return builder

    core.Device.create_graph_builder = create_graph_builder


def _is_building(reference: Any) -> bool:
    try:
        if is_building := bool((builder := reference()) and builder.is_building):
            # The capture counts as met, since this probe will see it end.
            unmet.note_met(capture_on(int(builder.stream.handle)))
        return is_building
    except (RuntimeError, core.CUDAError):  # The builder is closed, or its capture is broken.
        return False
