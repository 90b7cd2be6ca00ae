"""Module paths that a released manual shows, and whose classes are now defined elsewhere.

Each class is also exported from ``xsoilcnn``, which is how the manual names it.
"""

import sys
from importlib import import_module

CURRENT_MODULES = {
    "xsoilcnn.explain.context_result": "xsoilcnn.explain.context",
    "xsoilcnn.explain.inquiry": "xsoilcnn.explain.runner",
    "xsoilcnn.learners.neural.settings": "xsoilcnn.learners.neural",
    "xsoilcnn.learners.tabular.features": "xsoilcnn.learners.tabular",
    "xsoilcnn.training.verification": "xsoilcnn.ensemble.verification",
}


def register_documented_paths() -> None:
    """Make each documented path importable."""
    for documented, current in CURRENT_MODULES.items():
        module = import_module(current)
        sys.modules[documented] = module
        parent, _, name = documented.rpartition(".")
        setattr(import_module(parent), name, module)
