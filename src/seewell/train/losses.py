"""Losses as pure functions of log-probs, each a tensor with one entry for each trained token."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

# Where the sampler and the trainer disagree, one token cannot weigh more than this.
_LARGEST_IMPORTANCE = 2.0


@dataclass(frozen=True)
class PolicyLoss:
    clip_low: float
    clip_high: float
    ratio_of: Literal["token", "sequence"]
    mean_over: Literal["episodes", "tokens", "token limits"]
    scales_advantages: bool = True


POLICY_LOSSES = {
    "grpo": PolicyLoss(0.2, 0.2, "token", "episodes"),
    "gspo": PolicyLoss(3e-4, 4e-4, "sequence", "episodes"),
    "dapo": PolicyLoss(0.2, 0.28, "token", "tokens"),
    "dr-grpo": PolicyLoss(0.2, 0.2, "token", "token limits", scales_advantages=False),
}


def negative_log_likelihood(logprobs: Tensor) -> Tensor:
    return -logprobs.sum()


def preference_loss(margin: Tensor, reference_margin: Tensor | float, beta: float) -> Tensor:
    """A margin is the chosen answer's log-prob less the rejected one's."""
    return -F.logsigmoid(beta * (margin - reference_margin))


def advantages(rewards: Sequence[float], loss: PolicyLoss) -> list[float]:
    """Each reward against the others of its group. Exactly zero where they all tie."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    scale = stdev(rewards) + 1e-4 if loss.scales_advantages else 1
    return [(reward - fmean(rewards)) / scale for reward in rewards]


def normalisation(loss: PolicyLoss, tokens: int, token_limit: int) -> tuple[float, float]:
    """For an episode of `tokens`: what each token's loss is scaled by, and its share of the
    divisor of the whole step."""
    if loss.mean_over == "episodes":
        return 1 / tokens, 1
    return 1, tokens if loss.mean_over == "tokens" else token_limit


def clipped_surrogate(logprobs: Tensor, old: Tensor, advantage: float, loss: PolicyLoss) -> Tensor:
    log_ratio = logprobs - old
    if loss.ratio_of == "sequence":
        log_ratio = log_ratio.mean().expand_as(logprobs)
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - loss.clip_low, 1 + loss.clip_high)
    return -torch.minimum(ratio * advantage, clipped * advantage)


def importance_weights(old: Tensor, sampled: Tensor) -> Tensor:
    """Corrects for the sampler's log-probs differing from the trainer's, as in bfloat16."""
    return (old - sampled).exp().clamp(max=_LARGEST_IMPORTANCE)


def kl_divergence(logprobs: Tensor, reference: Tensor) -> Tensor:
    """GRPO's estimate, which is unbiased and never negative."""
    return (reference - logprobs).expm1() - (reference - logprobs)
