"""Finds the branches that only choose a value, as those inside `pow` or a 64-bit division do.

On uninitialised data such a branch is as harmless as a `selp`: only where its value goes matters.
"""

from collections import deque
from collections.abc import Sequence

from .decoder import Step


def only_chooses_a_value(steps: Sequence[Step], start: int) -> bool:
    """Whether all paths from a branch meet again before any does what another thread could see."""
    path = _path_to_an_effect(steps, start)
    places = {index: place for place, index in enumerate(path)}
    # The paths meet at the first step of this one that no other leads past.
    furthest, seen = 0, set(path)
    for place, index in enumerate(path):
        if 0 < place == furthest:
            return True
        pending = [index]
        while pending:
            if not steps[index := pending.pop()].is_private:
                return False
            following = _successors(steps, index)
            furthest = max(furthest, *(places.get(each, 0) for each in following))
            pending += following - seen
            seen |= following
    return False


def _path_to_an_effect(steps: Sequence[Step], start: int) -> list[int]:
    """The shortest one. It is empty if the branch leads only into a loop with no end."""
    before, pending = {start: start}, deque([start])
    while pending and steps[pending[0]].is_private:
        index = pending.popleft()
        for following in _successors(steps, index) - before.keys():
            before[following] = index
            pending.append(following)
    path = list(pending)[:1]
    while path and path[-1] != start:
        path.append(before[path[-1]])
    return path[::-1]


def _successors(steps: Sequence[Step], index: int) -> set[int]:
    step = steps[index]
    falls_through = step.guard or not step.targets
    return {*step.targets, index + 1} if falls_through else set(step.targets)
