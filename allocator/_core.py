"""Explains a missing C extension. Where the extension is built, Python imports that instead."""

import os

_CLONE = os.path.dirname(os.path.dirname(__file__))

raise ImportError(
    f"the allocator was imported from the source in {_CLONE}, whose C extension has not been "
    "built for this Python. If you installed a wheel, that folder hides it: run from another "
    "folder, and keep this one off PYTHONPATH. To use the source, run `pip install .` in it."
)
