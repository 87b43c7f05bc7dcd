"""Finds which of a checkpoint's parameters is which of ours, when their names may differ."""

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence

Shape = tuple[int, ...]

# Paddle numbers the layers of each kind as a process makes them: linear_7.w_0.
_NUMBERED = re.compile(r"(\D.*?)_(\d+)(\..*|)")


def match(
    saved: Mapping[str, Shape | None],
    ours: Mapping[str, Shape],
    trainable: Sequence[str],
    has_order: bool,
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
        if has_order and len(pool) == len(saved):
            return dict(zip(pool, saved, strict=True))
    stranger = next(name for name in saved if name not in ours)
    raise ValueError(
        f"The checkpoint has state for {stranger!r}, which is not a parameter of this optimizer, "
        f"and its {len(saved)} parameters can't be told apart among the {len(ours)} here."
    )


def disputed(
    matched: Mapping[str, str], saved: Mapping[str, Shape | None], ours: Mapping[str, Shape]
) -> list[str]:
    """Our names whose match their order contradicts, if all shapes would fit that order too."""
    if _is_in_order_of_text(saved) or _is_in_order_of_text(ours):
        return []
    taken = set(matched.values())
    in_order = list(
        zip(filter(matched.__contains__, ours), filter(taken.__contains__, saved), strict=True)
    )
    if not all(saved[theirs] in (None, ours[name]) for name, theirs in in_order):
        return []
    return [name for name, theirs in in_order if matched[name] != theirs]


def _is_in_order_of_text(names: Collection[str]) -> bool:
    """A legacy program sorts its parameters, and so has linear_10 before linear_2."""
    layers = [(p[1], int(p[2])) for p in filter(None, map(_NUMBERED.fullmatch, names))]
    return list(names) == sorted(names) and layers != sorted(layers)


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
    numbers: dict[str, set[int]] = defaultdict(set)
    for parts in filter(None, map(_NUMBERED.fullmatch, ours)):
        numbers[parts[1]].add(int(parts[2]))
    for kind, layers in kinds.items():
        shifts = list(itertools.islice(_shifts(kind, layers, numbers[kind], saved, ours), 2))
        if len(shifts) != 1:
            return {}
        result |= {f"{kind}_{number + shifts[0]}{rest}": name for number, rest, name in layers}
    return result


def _shifts(
    kind: str,
    layers: list[tuple[int, str, str]],
    numbers: set[int],
    saved: Mapping[str, Shape | None],
    ours: Mapping[str, Shape],
) -> Iterator[int]:
    """Those under which every saved layer of this kind is one of ours."""

    def fits(shift: int, number: int, rest: str, name: str) -> bool:
        shape = ours.get(f"{kind}_{number + shift}{rest}")
        return shape is not None and saved[name] in (None, shape)

    # The layers that ruled out the last shifts are tried first, which keeps the search linear.
    suspects = deque([max(layers)], maxlen=8)
    first = min(layers)[0]
    for shift in sorted(number - first for number in numbers):
        trials = itertools.chain(list(suspects), layers)
        misfit = next((layer for layer in trials if not fits(shift, *layer)), None)
        if misfit is None:
            yield shift
        elif misfit not in suspects:
            suspects.appendleft(misfit)
