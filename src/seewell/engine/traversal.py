"""One pass of the decoder over a tree."""

from collections.abc import Set
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from seewell.engine.attention import attend, takes_packed
from seewell.engine.blocks import Block, blocks_of
from seewell.engine.mixers import MixerPlan, States
from seewell.engine.tree import Tree
from seewell.families.taps import MaskRule, Mixer


@dataclass
class Past:
    """What each layer has to keep of earlier nodes for later ones to reach them."""

    keys_and_values: dict[nn.Module, list[Tensor]] = field(default_factory=dict)
    states: dict[nn.Module, States] = field(default_factory=dict)


class Traversal:
    """Lets each node reach its ancestors and nothing else."""

    def __init__(
        self,
        tree: Tree,
        device: torch.device,
        past: Past | None = None,
        stops: Set[int] = frozenset(),
    ) -> None:
        """`past` holds the nodes before the tree's own. It gains those, and states at `stops`."""
        self._tree, self._device = tree, device
        self._past, self._stops = past, stops
        self._blocks: dict[tuple[MaskRule, bool], list[Block]] = {}

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: MaskRule, scale: float
    ) -> Tensor:
        if (form := (rule, takes_packed(q, v))) not in self._blocks:
            self._blocks[form] = blocks_of(self._tree, self._device, *form)
        if self._past:
            if earlier := self._past.keys_and_values.get(layer):
                k, v = (torch.cat(both, dim=2) for both in zip(earlier, (k, v), strict=True))
            self._past.keys_and_values[layer] = [k, v]
        return attend(q, k, v, self._blocks[form], scale)

    def mix(self, layer: nn.Module, mixer: Mixer, hidden: Tensor) -> Tensor:
        states = self._past.states.setdefault(layer, {}) if self._past else {}
        return self._mixer_plan.run(mixer, hidden, states)

    @cached_property
    def _mixer_plan(self) -> MixerPlan:
        return MixerPlan(self._tree, self._device, self._stops)
