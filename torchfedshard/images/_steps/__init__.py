"""Translates torchvision's steps, v1 and v2, into native ones. There is a file for each family."""

import sys

from torchfedshard._native import NotNativeError, Step
from torchfedshard.images._builder import Builder, Translator
from torchfedshard.images._steps import choices, colour, conversions, geometry, moves, resizing
from torchfedshard.images._torchvision import V1, V2, has_hook, is_sequence, name_of

_BY_NAME: dict[str, Translator] = {
    **choices.STEPS,
    **colour.STEPS,
    **conversions.STEPS,
    **geometry.STEPS,
    **moves.STEPS,
    **resizing.STEPS,
}


def translator_of(step: object) -> Translator | None:
    """Return the function for a step of exactly one of torchvision's classes."""
    if is_sequence(step):
        return choices.sequence
    kind = type(step)
    for module in (sys.modules.get(V1), sys.modules.get(V2)):
        if getattr(module, kind.__name__, None) is kind:
            return _BY_NAME.get(kind.__name__)
    return None


def translate(builder: Builder, step: object) -> Step:
    if (translator := translator_of(step)) is None:
        raise NotNativeError(
            "it is unknown" if not builder.in_branch else f"{name_of(step)} is unknown"
        )
    if has_hook(step):
        raise NotNativeError("it has a hook")
    return translator(builder, step)
