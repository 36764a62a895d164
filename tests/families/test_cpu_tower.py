"""A tower's own attention and MLP on a CPU, against float64 and against torch's bfloat16."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers import SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipMLP

from oracle import errors_over_plains
from seewell.families.arithmetic import has_instructions
from seewell.families.towers import cpu

pytestmark = pytest.mark.skipif(not has_instructions("avx512_bf16"), reason="needs bfloat16")


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(cpu, "_FEWEST_SCORES_A_THREAD", 0)
    monkeypatch.setattr(cpu, "_SCORES_A_THREAD", 2**11)
    monkeypatch.setattr(cpu, "has_instructions", lambda name: name == "avx512_bf16")


@pytest.mark.parametrize(("width", "spread"), [(64, 1), (72, 4)])
def test_attention_errs_at_most_twice_as_much_as_torchs(width, spread):
    torch.manual_seed(0)
    *operands, incoming = (spread * torch.randn(4, 2, 150, 3, width)).bfloat16().transpose(2, 3)

    def results(dtype):
        inputs = [each.to(dtype).detach().requires_grad_() for each in operands]
        outputs = F.scaled_dot_product_attention(*inputs, attn_mask=None, dropout_p=0.0)
        return outputs, *torch.autograd.grad(outputs, inputs, incoming.to(dtype))

    with cpu.attending_by_products(incoming):
        found = results(torch.bfloat16)
    assert type(found[0].grad_fn).__name__ == "_AttentionBackward"
    for own, plain, true in zip(found, results(torch.bfloat16), results(float), strict=True):
        assert (own - true).norm() < 2 * (plain - true).norm()


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.eye(9).bool()}])
def test_attention_with_a_mask_is_left_to_torch(options):
    operands = torch.randn(3, 1, 2, 9, 8).bfloat16()
    with cpu.attending_by_products(operands):
        found = F.scaled_dot_product_attention(*operands, **options)
    assert torch.equal(found, F.scaled_dot_product_attention(*operands, **options))


def test_a_float32_tower_beside_a_bfloat16_decoder_is_left_to_torch():
    operands = torch.randn(3, 1, 2, 9, 8)
    with cpu.attending_by_products(operands.bfloat16()):
        found = F.scaled_dot_product_attention(*operands)
    assert torch.equal(found, F.scaled_dot_product_attention(*operands))


@torch.no_grad()
def test_the_fused_mlp_errs_less_than_the_models_own():
    torch.manual_seed(0)
    mlp = SiglipMLP(SiglipVisionConfig(hidden_size=48, intermediate_size=96)).bfloat16()
    inputs = 4 * torch.randn(2, 50, 48).bfloat16()
    true = copy.deepcopy(mlp).double()(inputs.double())
    assert (cpu.fused_mlps(mlp)[mlp](inputs) - true).norm() < (mlp(inputs) - true).norm()
    mlp.fc1.register_forward_hook(lambda *_: None)
    assert not cpu.fused_mlps(mlp)


@pytest.mark.parametrize("checkpointing", ["on", "off"])
def test_a_model_errs_at_most_twice_as_much_as_plain(family, load, adapt, one_step, checkpointing):
    options = {"train": "text,vision", "gradient_checkpointing": checkpointing}
    errors = errors_over_plains(partial(load, device="cpu"), adapt, one_step, family, **options)
    assert all(each <= 2 for each in errors)
