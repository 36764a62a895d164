"""Cuts a tree into blocks of neighbouring nodes, each with only the keys that it can see."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
from torch import Tensor

from seewell.engine.tree import Tree
from seewell.families.taps import MaskRule
from seewell.families.towers.segments import runs_within

# Smaller blocks waste less work on masked pairs; larger ones take fewer kernel launches.
_CPU_QUERIES = 192
_ACCELERATOR_QUERIES = 2048
# Each branch of a packed block has its own copy of the prefix, for as long as the call lasts.
_PACKED_KEYS = 2**16


@dataclass(frozen=True)
class MaskedBlock:
    queries: slice
    keys: Tensor
    mask: Tensor | None
    """(queries, keys), or None where each query sees every key up to its own."""


@dataclass(frozen=True)
class PackedBlock:
    """Sequences end to end. Each query sees its own key, and the `window` - 1 before it."""

    queries: slice
    keys: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int
    window: int | None


Block = MaskedBlock | PackedBlock


@dataclass(frozen=True)
class Stretch:
    """Consecutive nodes of one branch."""

    queries: slice
    keys: Tensor
    mask: Tensor


def blocks_of(tree: Tree, device: torch.device, rule: MaskRule, is_packed: bool) -> list[Block]:
    """Evaluate the model's own mask on each node's depth and its sample's path."""
    limit = _CPU_QUERIES if device.type == "cpu" else _ACCELERATOR_QUERIES
    stretches = _stretches(tree, rule, device, limit)
    return list(packed(stretches) if is_packed else _masked(stretches, limit))


def packed(stretches: Iterator[Stretch]) -> Iterator[Block]:
    """A stretch that looks ahead, as an image of Gemma's does, keeps its mask."""
    for (is_band, window), members in groupby(stretches, _band_of):
        if not is_band:
            yield from (MaskedBlock(each.queries, each.keys, each.mask) for each in members)
            continue
        sequences = [(each.queries, each.keys) for each in members]
        for run in runs_within([len(keys) for _, keys in sequences], _PACKED_KEYS):
            spans, keys = zip(*sequences[run], strict=True)
            sizes = [span.stop - span.start for span in spans], list(map(len, keys))
            bounds = keys[0].new_tensor([[0, *accumulate(each)] for each in sizes]).int()
            queries = slice(spans[0].start, spans[-1].stop)
            yield PackedBlock(
                queries, torch.cat(keys), bounds[0], bounds[1], max(sizes[0]), max(sizes[1]), window
            )


def band(queries: int, keys: int, window: int, device: torch.device) -> Tensor:
    """The last query sees the last `window` keys, and each before it those one earlier."""
    whole = torch.ones(queries, keys, dtype=torch.bool, device=device)
    return whole.tril_(keys - queries).triu_(keys - queries - window + 1)


def _band_of(stretch: Stretch) -> tuple[bool, int | None]:
    mask, widest = stretch.mask, int(stretch.mask[-1].sum())
    is_band = torch.equal(mask, band(len(mask), len(stretch.keys), widest, mask.device))
    return is_band, widest if widest < len(stretch.keys) else None


def _stretches(tree: Tree, rule: MaskRule, device: torch.device, limit: int) -> Iterator[Stretch]:
    first = 0
    for index, branch in enumerate(tree.growing):
        path = torch.from_numpy(branch.path).to(device)
        depths = torch.arange(len(path), device=device)
        for own in depths[branch.shared :].split(limit):
            allowed = rule.allows(own[:, None], depths, index)
            seen = allowed.any(dim=0).nonzero()[:, 0]
            yield Stretch(slice(first, first + len(own)), path[seen], allowed[:, seen])
            first += len(own)


def _masked(stretches: Iterator[Stretch], limit: int) -> Iterator[Block]:
    """Short stretches share a block, and with it one copy of their prefix."""
    members: list[Stretch] = []
    for stretch in stretches:
        if members and stretch.queries.stop - members[0].queries.start > limit:
            yield _joined(members)
            members = []
        members.append(stretch)
    yield _joined(members)


def _joined(members: list[Stretch]) -> MaskedBlock:
    keys = torch.cat([each.keys for each in members]).unique()
    sizes = [len(each.mask) for each in members]
    mask = keys.new_zeros(sum(sizes), len(keys), dtype=torch.bool)
    for rows, each in zip(mask.split(sizes), members, strict=True):
        rows[:, torch.searchsorted(keys, each.keys)] = each.mask
    is_causal = torch.equal(mask, band(len(mask), len(keys), len(keys), mask.device))
    queries = slice(members[0].queries.start, members[-1].queries.stop)
    return MaskedBlock(queries, keys, None if is_causal else mask)
