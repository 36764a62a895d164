"""Each fast forward against the module's own, in float64."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers.activations import GELUTanh
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from seewell.families import arithmetic, kernels, taps


def lora_linear(**options):
    config = peft.LoraConfig(
        r=3, lora_alpha=7, target_modules=["0"], init_lora_weights=False, **options
    )
    return peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(6, 11)))[0]


MODULES = {
    "linear": lambda: nn.Linear(6, 11),
    "no bias": lambda: nn.Linear(6, 11, bias=False),
    "lora": lora_linear,
    "rslora": lambda: lora_linear(use_rslora=True),
    "convolution": lambda: nn.Conv2d(3, 5, 2, stride=2),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
@pytest.mark.parametrize("thin_rows", [0, 64])
def test_outputs_and_gradients_are_within_one_rounding(
    monkeypatch, name, dtype, tolerance, thin_rows
):
    monkeypatch.setattr(arithmetic, "_THIN_ROWS", thin_rows)
    monkeypatch.setattr(arithmetic, "multiplies_bfloat16", lambda device: False)
    monkeypatch.setattr(arithmetic, "_WIDENED_VALUES", 24)
    torch.manual_seed(0)
    module, inputs = MODULES[name]().to(dtype).requires_grad_(), torch.randn(2, 3, 4, 6).to(dtype)

    def results(module, inputs, forwards):
        with taps.replaced(forwards):
            outputs = module(inputs.requires_grad_())
        weights = (torch.arange(outputs.numel()) % 5).view_as(outputs)
        return outputs, *torch.autograd.grad(
            (outputs * weights).sum(), [inputs, *module.parameters()]
        )

    expected = results(copy.deepcopy(module).double(), inputs.double(), {})
    forwards = kernels.fast_forwards(module)
    assert module in forwards
    for found, wanted in zip(results(module, inputs, forwards), expected, strict=True):
        assert found.dtype == dtype
        assert (found - wanted).norm() < tolerance * wanted.norm()


def test_gelu_is_the_tanh_form():
    module, inputs = GELUTanh(), torch.cat([torch.linspace(-9, 9, 999), torch.tensor([-3e4, 3e4])])
    found = kernels.fast_forwards(module)[module](inputs)
    torch.testing.assert_close(found, module(inputs.double()).float(), atol=1e-6, rtol=1e-6)


def test_an_adapter_of_another_kind_or_switched_off_takes_pefts_own_path():
    inputs, switched_off = torch.randn(4, 6), lora_linear()
    switched_off.enable_adapters(False)
    for module in (lora_linear(use_dora=True), switched_off):
        assert torch.equal(kernels.fast_forwards(module)[module](inputs), module(inputs))


@pytest.mark.parametrize("is_normed", [True, False])
def test_a_step_of_the_delta_rule_equals_transformers_and_copies_no_state(is_normed):
    torch.manual_seed(0)
    (q, k), v = torch.randn(2, 3, 1, 2, 8), torch.randn(3, 1, 4, 5)
    gates, state = {"g": -torch.rand(3, 1, 4), "beta": torch.rand(3, 1, 4)}, torch.randn(3, 4, 8, 5)
    options = {"initial_state": state, "use_qk_l2norm_in_kernel": is_normed, **gates}
    expected = torch_recurrent_gated_delta_rule(q, k, v, output_final_state=True, **options)
    found = kernels.delta_rule_step(q, k, v, **options)
    torch.testing.assert_close(found, expected)
    assert found[1] is state
