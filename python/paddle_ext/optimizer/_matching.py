"""Finds which of a checkpoint's parameters is which of ours, when their names may differ."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

Shape = tuple[int, ...]

# Paddle numbers the layers of each kind as a process makes them: linear_7.w_0.
_NUMBERED = re.compile(r"(\D.*?)_(\d+)(\..*|)")


def match(
    saved: Mapping[str, Shape | None], ours: Mapping[str, Shape], trainable: Sequence[str]
) -> dict[str, str]:
    """Maps our names to saved ones. A saved shape of None is unknown."""
    if saved.keys() <= ours.keys() or ours.keys() <= saved.keys():
        return {name: name for name in ours if name in saved}
    pools = [dict(ours), {name: ours[name] for name in trainable}]
    # Stock lists parameters as they first got a gradient, so numbers go before positions.
    for pool in sorted(pools, key=lambda pool: len(pool) != len(saved)):
        if renumbered := _by_number(saved, pool):
            return renumbered
    for pool in pools:
        if len(pool) == len(saved):
            return dict(zip(pool, saved, strict=True))
    stranger = next(name for name in saved if name not in ours)
    raise ValueError(
        f"The checkpoint has state for {stranger!r}, which is not a parameter of this optimizer, "
        f"and its {len(saved)} parameters can't be told apart among the {len(ours)} here."
    )


def _by_number(saved: Mapping[str, Shape | None], ours: Mapping[str, Shape]) -> dict[str, str]:
    """A model that is built again has the numbers of each kind of layer shifted alike."""
    kinds: dict[str, list[tuple[int, str, str]]] = defaultdict(list)
    result: dict[str, str] = {}
    for name in saved:
        if parts := _NUMBERED.fullmatch(name):
            kinds[parts[1]].append((int(parts[2]), parts[3], name))
        elif name in ours:
            result[name] = name
        else:
            return {}
    numbered = [parts for name in ours if (parts := _NUMBERED.fullmatch(name))]
    for kind, layers in kinds.items():
        shifts = [
            shift
            for shift in {int(parts[2]) - layers[0][0] for parts in numbered if parts[1] == kind}
            if all(
                (new := f"{kind}_{number + shift}{rest}") in ours
                and saved[name] in (None, ours[new])
                for number, rest, name in layers
            )
        ]
        if len(shifts) != 1:
            return {}
        result |= {f"{kind}_{number + shifts[0]}{rest}": name for number, rest, name in layers}
    return result
