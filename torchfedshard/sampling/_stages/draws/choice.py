"""Picks the draw that a sampler's keywords ask for."""

from torchfedshard._core.labels import Labels
from torchfedshard.sampling._stages.data import Data
from torchfedshard.sampling._stages.draws.balanced import BalancedDraw
from torchfedshard.sampling._stages.draws.base import Draw, Proportions, Weights
from torchfedshard.sampling._stages.draws.mixture import MixtureDraw
from torchfedshard.sampling._stages.draws.weighted import WeightedDraw
from torchfedshard.sampling._stages.options import Default, Options, refuse_beside


def draw_for(
    data: Data,
    options: Options,
    balance: Labels | None,
    max_repeats: int | None,
    weights: Weights | None,
    proportions: Proportions | None,
) -> Draw:
    if weights is not None:
        others = {"balance": balance is not None, "proportions": proportions is not None}
        refuse_beside("weights", "each says how often a sample is drawn", others)
    if balance is not None and proportions is None:
        return BalancedDraw(data, options, balance, max_repeats)
    if max_repeats is not None and not isinstance(max_repeats, Default):
        raise ValueError(
            f"max_repeats={max_repeats!r} would be ignored: it applies only to balance without "
            "proportions; leave it out"
        )
    if weights is not None:
        return WeightedDraw(data, options, weights)
    if proportions is not None:
        return MixtureDraw(data, options, proportions, balance)
    return Draw(data, options)
