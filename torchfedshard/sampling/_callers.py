"""Finds a framework among the callers, for frameworks that tell a sampler nothing."""

import inspect
import traceback
from typing import Any


def callers_in(*modules: str) -> list[Any]:
    """Return the objects of these modules whose methods have led to the present call."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [f.f_locals.get("self") for f in frames if f.f_globals.get("__name__") in modules]
