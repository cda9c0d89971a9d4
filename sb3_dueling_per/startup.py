"""Imports a command's libraries without garbage collection overhead."""

import gc
import sys
from importlib import import_module
from types import ModuleType


def import_and_freeze_gc(name: str) -> ModuleType:
    """Import the module `name`, and exempt all objects that exist afterwards from garbage collection.

    Each full collection would traverse torch's objects: during the import, after each tuning trial, and at exit.
    """
    if name not in sys.modules:
        gc.disable()
        try:
            import_module(name)
            gc.freeze()
        finally:
            gc.enable()
    return sys.modules[name]
