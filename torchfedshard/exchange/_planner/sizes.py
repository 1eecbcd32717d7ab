"""Which sizes the limits let clients have, and the shortest round among them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchfedshard._core.arrays import FloatArray, IntArray, first_true
from torchfedshard.exchange._planner.latency import largest
from torchfedshard.exchange._planner.options import PlanOptions
from torchfedshard.exchange._planner.problem import Problem
from torchfedshard.exchange._planner.size_program import SizeProgram
from torchfedshard.exchange._planner.solver import Solver


class _Obstacle(NamedTuple):
    limit: str
    """The keyword to loosen, if one would help."""
    reason: str


def with_sizes(problem: Problem, options: PlanOptions, solver: Solver) -> tuple[Problem, str]:
    """Set the range of each size. Also return the limit that keeps the round from being shorter."""
    if options.keeps_sizes:
        return problem, ""
    if isinstance(options.sizes, np.ndarray):
        problem = replace(problem, least=options.sizes, most=options.sizes)
        if obstacle := _obstacle(problem, options.min_size, solver):
            remedy = f", or loosen {obstacle.limit}" if obstacle.limit else ""
            raise ValueError(f"sizes cannot be met: {obstacle.reason}; pass other sizes{remedy}")
        return problem, ""

    least = np.minimum(problem.sizes, options.min_size)
    problem = replace(problem, least=least, most=np.full_like(least, problem.totals.sum()))
    if options.compute is None:
        return problem, ""
    rounds = _Rounds(problem, options.compute, options.min_size, solver)
    if options.max_round_time is None:
        seconds, limit = rounds.shortest()
        return rounds.within(seconds), limit
    if obstacle := rounds.obstacle(options.max_round_time):
        raise ValueError(
            f"max_round_time={options.max_round_time} cannot be met: {obstacle.reason}. The "
            f"shortest round within the limits takes {rounds.shortest()[0]} s"
        )
    return rounds.within(options.max_round_time), ""


def nearest_sizes(problem: Problem, solver: Solver) -> tuple[IntArray, int]:
    """Return the reachable sizes that are nearest to their range, and the fewest moves to them."""
    if problem.may_stay:
        return problem.sizes, 0
    least, most = np.minimum(problem.least, problem.sizes), np.maximum(problem.most, problem.sizes)
    wider = replace(problem.in_one_cluster(), least=least, most=most)
    plan = SizeProgram(wider, solver, aim=(problem.least, problem.most)).branch()
    return (problem.sizes, 0) if plan is None else (plan.sizes, plan.moves)


def fewest_moves(problem: Problem, solver: Solver) -> int:
    """Return how many moves bring every size into its range, which must be possible."""
    if problem.links.table is None:
        return int(np.maximum(problem.sizes - problem.most, 0).sum())
    return nearest_sizes(problem, solver)[1]


class _Rounds(NamedTuple):
    problem: Problem
    compute: FloatArray
    min_size: int
    solver: Solver

    def within(self, seconds: float) -> Problem:
        most = largest(lambda sizes: sizes * self.compute <= seconds, self.problem.most)
        return replace(self.problem, most=most)

    def obstacle(self, seconds: float) -> _Obstacle | None:
        return _obstacle(self.within(seconds), self.min_size, self.solver)

    def shortest(self) -> tuple[float, str]:
        """Bisect over the times that some client takes for a whole number of samples."""
        too_short, enough, limit = 0.0, float((self.problem.sizes * self.compute).max()), ""
        while (next_time := self._next_after(too_short)) < enough:
            middle = max((too_short + enough) / 2, next_time)
            if obstacle := self.obstacle(middle):
                too_short, limit = middle, obstacle.limit
            else:
                enough = float((self.within(middle).most * self.compute).max())
        return enough, limit

    def _next_after(self, seconds: float) -> float:
        times = (self.within(seconds).most + 1) * self.compute
        return float(times.min(where=times > seconds, initial=np.inf))


def _obstacle(problem: Problem, min_size: int, solver: Solver) -> _Obstacle | None:
    """Return why no plan gives every client a size in its range, or ``None`` if one does."""
    sizes, least, most, links = problem.sizes, problem.least, problem.most, problem.links
    sendable = problem.movable.sum(axis=1)
    floors = {
        "min_size": np.minimum(sizes, min_size),
        "private": sizes - sendable,
        "max_latency": sizes - problem.latency.most_sent(sendable, None),
    }
    floor = np.max([*floors.values()], axis=0)
    if (client := first_true(most < floor)) is not None:
        name = max(floors, key=lambda name: floors[name][client])
        return _Obstacle(name, f"{name} leaves client {client} at least {floor[client]:,} samples")
    anywhere = np.maximum(least, sizes.sum())
    ceiling = sizes + largest(lambda received: problem.latency.allows(0, received), anywhere)
    if (client := first_true(least > ceiling)) is not None:
        reason = f"max_latency lets client {client} grow to at most {ceiling[client]:,} samples"
        return _Obstacle("max_latency", reason)

    held = links.sums(sizes)
    possible = np.clip(held, links.sums(least), links.sums(np.minimum(most, ceiling)))
    misses = np.abs(sizes - np.clip(sizes, least, most))
    if (group := first_true(possible != held)) is not None:
        client = int(np.where(links.groups == group, misses, -1).argmax())
        is_short = possible[group] < held[group]
        is_late = is_short and held[group] <= links.sums(most)[group]
        return _Obstacle(
            "max_latency" if is_late else "links" if len(held) > 1 else "",
            f"client {client} and all that it is linked to hold {held[group]:,} samples, but "
            f"could hold no {'more' if is_short else 'fewer'} than {possible[group]:,}",
        )

    moves = int(np.maximum(sizes - most, 0).sum())
    if links.table is not None and _is_within(moves, problem.max_moves):
        # Along routes, not everyone reaches everyone, and a relay takes more moves.
        moves = 0
        for clients, batch in problem.batches():
            nearest, fewest = nearest_sizes(batch, solver)
            moves += fewest
            if (at := first_true((nearest < batch.least) | (nearest > batch.most))) is not None:
                reason = f"at best, links leave client {clients[at]} with {nearest[at]:,} samples"
                return _Obstacle("links", reason)
    if _is_within(moves, problem.max_moves):
        return None
    client = int((sizes - most).argmax())
    return _Obstacle(
        "max_moves",
        f"it takes {moves:,} moves, {misses[client]:,} of them from client {client}, and max_moves "
        f"allows {problem.max_moves:,}",
    )


def _is_within(moves: int, budget: int | None) -> bool:
    return budget is None or moves <= budget
