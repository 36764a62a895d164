"""Each loss and its gradient, against values worked by hand and against TRL."""

import math
from dataclasses import replace

import datasets
import pytest
import torch
import trl

import tiny
from seewell.train import losses

# Two episodes, of two tokens and of one. Their ratios are 1.5 and 1, and 0.9.
OLD = [torch.tensor([-1.0, -2.0]), torch.tensor([-0.5])]
NEW = [OLD[0] + torch.tensor([1.5, 1]).log(), OLD[1] + math.log(0.9)]
UNIT = 0.5 / (math.sqrt(0.5) + 1e-4)


def policy_loss(loss, new, old, rewards, limit=4, reference=None):
    new = [each.clone().requires_grad_() for each in new]
    total = divisor = 0
    for index, advantage in enumerate(losses.advantages(rewards, loss)):
        by_token = losses.clipped_surrogate(new[index], old[index], advantage, loss)
        if reference:
            by_token = by_token + 0.1 * losses.kl_divergence(new[index], reference[index])
        scale, share = losses.normalisation(loss, len(by_token), limit)
        total, divisor = total + scale * by_token.sum(), divisor + share
    return (total / divisor).item(), torch.cat(torch.autograd.grad(total / divisor, new)).tolist()


@pytest.mark.parametrize(
    ("name", "value", "gradient"),
    [
        ("grpo", UNIT * (-(1.2 + 1) / 2 + 0.9) / 2, [0, -UNIT / 4, UNIT * 0.9 / 2]),
        ("dapo", UNIT * (-1.28 - 1 + 0.9) / 3, [0, -UNIT / 3, UNIT * 0.9 / 3]),
        ("dr-grpo", 0.5 * (-1.2 - 1 + 0.9) / 8, [0, -0.5 / 8, 0.5 * 0.9 / 8]),
        ("gspo", UNIT * (-1.0004 + 0.9997) / 2, [0, 0, 0]),
    ],
)
def test_policy_losses_by_hand(name, value, gradient):
    found = policy_loss(losses.POLICY_LOSSES[name], NEW, OLD, [1, 0])
    assert [found[0], *found[1]] == pytest.approx([value, *gradient], abs=1e-6)


def test_gspo_inside_its_clip_by_hand():
    loss = replace(losses.POLICY_LOSSES["gspo"], clip_low=0.5, clip_high=0.5)
    value, gradient = policy_loss(loss, NEW, OLD, [1, 0])
    ratio = math.sqrt(1.5)
    expected = [UNIT * (0.9 - ratio) / 2, -UNIT * ratio / 4, -UNIT * ratio / 4, UNIT * 0.9 / 2]
    assert [value, *gradient] == pytest.approx(expected, abs=1e-6)


def test_the_other_losses_by_hand():
    margin = torch.tensor(3.0, requires_grad=True)
    loss = losses.preference_loss(margin, 1.0, beta=0.5)
    loss.backward()
    assert [loss.item(), margin.grad.item()] == pytest.approx(
        [math.log1p(1 / math.e), -0.5 / (1 + math.e)]
    )
    half, quarter = torch.tensor([0.5]).log(), torch.tensor([0.25]).log()
    assert losses.kl_divergence(half, quarter).item() == pytest.approx(0.5 + math.log(2) - 1)
    assert losses.importance_weights(quarter, half).item() == pytest.approx(0.5)
    assert losses.importance_weights(half, quarter - 9).item() == 2
    assert losses.advantages([0.1] * 3, losses.POLICY_LOSSES["grpo"]) == [0, 0, 0]


@pytest.mark.parametrize("name", losses.POLICY_LOSSES)
@pytest.mark.parametrize("spread", [3e-4, 0.3])
def test_policy_losses_equal_trls(name, spread, tmp_path):
    loss, lengths, rewards = losses.POLICY_LOSSES[name], torch.tensor([5, 2, 3, 1]), [1, 0, 0.5, 0]
    torch.manual_seed(0)
    old, mask = -torch.rand(4, 5), torch.arange(5) < lengths[:, None]
    new, reference = (old + spread * torch.randn(4, 5)).requires_grad_(), old - torch.rand(4, 5)
    config = trl.GRPOConfig(
        tmp_path,
        loss_type={"gspo": "grpo", "dr-grpo": "dr_grpo"}.get(name, name),
        importance_sampling_level=loss.ratio_of,
        epsilon=loss.clip_low,
        epsilon_high=loss.clip_high,
        max_completion_length=7,
        use_bias_correction_kl=False,
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    network, processor = tiny.build("smolvlm")
    rows = datasets.Dataset.from_list([{"prompt": "what"}] * 8)
    trainer = trl.GRPOTrainer(network, lambda **_: [], config, rows, processing_class=processor)
    trainer.beta, trainer.current_gradient_accumulation_steps = 0.1, 1
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (new, torch.zeros(4, 5), None)
    inputs = dict.fromkeys(
        ["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask.long()
    )
    inputs |= {"old_per_token_logps": old, "ref_per_token_logps": reference}
    inputs |= {"advantages": torch.tensor(losses.advantages(rewards, loss))}
    expected = trainer._compute_loss(network, inputs | {"num_items_in_batch": mask.sum().float()})
    expected.backward()

    def rows_of(padded):
        return [row[:length].detach() for row, length in zip(padded, lengths, strict=True)]

    value, gradient = policy_loss(loss, rows_of(new), rows_of(old), rewards, 7, rows_of(reference))
    assert [value, *gradient] == pytest.approx(
        [expected.item(), *new.grad[mask].tolist()], abs=1e-6
    )
