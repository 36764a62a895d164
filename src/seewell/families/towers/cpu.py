"""A tower's attention and MLP on a CPU with bfloat16, where torch's own are far from its peak.

Both keep in float32 what torch's kernels do: scores, and the sums before an activation.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import GELUTanh

from seewell.families.arithmetic import has_instructions
from seewell.families.kernels import Forward, is_stock

_MLPS = [("fc1", "activation_fn", "fc2"), ("linear_fc1", "act_fn", "linear_fc2")]
# A thread's scores stay in its cache. With few of them, calls cost more than they save.
_SCORES_A_THREAD = 2**18
_FEWEST_SCORES_A_THREAD = 2**16


def attending_by_products(weight: Tensor) -> AbstractContextManager[object]:
    """For a model with this `weight`. torch's kernel is fast only with AMX."""
    is_faster = _has_onednn_bfloat16(weight) and not has_instructions("amx_bf16")
    return _Products() if is_faster else nullcontext()


def fused_mlps(root: nn.Module) -> dict[nn.Module, Forward]:
    """Forwards in which the first product applies the GELU, which alone would take as long."""
    return {
        module: partial(_mlp_forward, module, children[names[0]], children[names[2]])
        for module, names in product(root.modules(), _MLPS)
        if (children := dict(module.named_children())).keys() == set(names)
        and type(children[names[0]]) is nn.Linear
        and type(children[names[1]]) is GELUTanh
        and is_stock(module)
    }


def _mlp_forward(mlp: Any, first: Any, second: Any, inputs: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not _has_onednn_bfloat16(inputs):
        return type(mlp).forward(mlp, inputs)
    fused = torch.ops.mkldnn._linear_pointwise(inputs, first.weight, first.bias, "gelu", [], "tanh")
    return second(fused)


def _has_onednn_bfloat16(tensor: Tensor) -> bool:
    is_apt = tensor.is_cpu and tensor.dtype == torch.bfloat16
    return is_apt and has_instructions("avx512_bf16") and torch.backends.mkldnn.is_available()


class _Products(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = function is F.scaled_dot_product_attention
        return (_attention if is_attention else function)(*args, **kwargs or {})


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *more: Any, scale: float | None = None, **given: Any
) -> Tensor:
    options = [*more, *given.values()]
    is_plain = query.dtype == torch.bfloat16 and not any(
        isinstance(x, Tensor) or x for x in options
    )
    is_large = query.shape[-2] ** 2 >= _FEWEST_SCORES_A_THREAD * torch.get_num_threads()
    if is_plain and is_large and query.ndim == 4 and query.shape == key.shape == value.shape:
        return _Attention.apply(query, key, value, scale or query.shape[-1] ** -0.5)
    given["scale"] = scale
    return F.scaled_dot_product_attention(query, key, value, *more, **given)


class _Attention(torch.autograd.Function):
    """Each operand is (segments, heads, patches, width)."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.scale, outputs, values = scale, torch.empty_like(q), v.contiguous()
        for head, rows, weights in _weights(q, k, scale):
            outputs[head][rows] = weights @ values[head]
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, grad = (each.contiguous() for each in (*ctx.saved_tensors, grad))
        grad_q, (grad_k, grad_v) = torch.empty_like(q), torch.zeros(2, *k.shape)
        for head, rows, weights in _weights(q, k, ctx.scale):
            incoming = grad[head][rows]
            slopes = torch._softmax_backward_data(incoming @ v[head].T, weights, -1, weights.dtype)
            grad_q[head][rows] = slopes @ k[head]
            grad_k[head].add_((q[head][rows].T @ slopes).T)
            grad_v[head].add_((incoming.T @ weights).T)
        return grad_q.mul_(ctx.scale), grad_k.mul_(ctx.scale), grad_v, None


def _weights(q: Tensor, k: Tensor, scale: float) -> Iterator[tuple[tuple[int, ...], slice, Tensor]]:
    """Some queries of one head at a time."""
    patches = q.shape[2]
    size = max(1, _SCORES_A_THREAD * torch.get_num_threads() // patches)
    for head in product(*map(range, q.shape[:2])):
        queries, keys = q[head].float() * scale, k[head].float()
        for rows in (slice(start, start + size) for start in range(0, patches, size)):
            # torch's own float32 product leaves out AVX-512 on AMD.
            scores = torch.ops.mkldnn._linear_pointwise(queries[rows], keys, None, "none", [], "")
            yield head, rows, scores.softmax(dim=-1).to(q.dtype)
