"""Scaled dot-product attention with dropout on its weights."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from brain_decoding.networks.dropout import Dropout

MAX_SAVED_SCORES = 2**21
"""On a CPU, saving more scores costs more in page faults than computing them again."""
SCORES_PER_BLOCK = 2**18
"""About the size of one core's cache."""


def compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, dropout: Dropout, bias: Tensor | None = None
) -> Tensor:
    """Compute dropout(softmax(QK^T / sqrt(d) + bias)) V.

    Args:
        queries: (batch, heads, queries, head width).
        keys: (batch, heads, keys, head width).
        values: (batch, heads, keys, head width).
        dropout: Applied to the attention weights while it is in training mode.
        bias: (1, heads, queries, keys); -inf excludes a key.

    Returns:
        (batch, heads, queries, head width).
    """
    rate = dropout.p if dropout.training else 0.0
    bias = None if bias is None else bias.to(queries.dtype)
    if not (rate and queries.is_cpu):
        return scaled_dot_product_attention(queries, keys, values, bias, rate)
    # torch has no fused CPU kernel with dropout. Its fallback draws masks slowly, and from the
    # global generator, which worker threads would use in a nondeterministic order.
    queries = queries * queries.shape[-1] ** -0.5
    if queries.shape[:3].numel() * keys.shape[2] <= MAX_SAVED_SCORES:
        return dropout(_compute_weights(queries, keys, bias)) @ values
    with torch.autocast("cpu", enabled=False):
        return _BlockedDropoutAttention.apply(queries, keys, values, bias, dropout)


class _BlockedDropoutAttention(torch.autograd.Function):
    """Attention over blocks of heads, which saves the dropout masks and recomputes the weights."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: Dropout
    ) -> Tensor:
        output, ctx.keep_masks, ctx.keep_rate = q.new_empty(q.shape), [], 1 - dropout.p
        for block, weights in _iter_blocks(q, k, bias):
            kept = dropout(weights)
            ctx.keep_masks.append(kept.bool().view(torch.uint8))
            torch.bmm(kept, v[block], out=output[block])
        ctx.save_for_backward(q, k, v, bias, output)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, output = ctx.saved_tensors
        d_q, d_k, d_v = (part.new_empty(part.shape) for part in (q, k, v))
        d_bias = None if bias is None else torch.zeros_like(bias)
        row_sums = (d_output * output).sum(dim=-1, keepdim=True)  # of weights times their gradient
        d_output = d_output / ctx.keep_rate
        for (block, weights), mask in zip(_iter_blocks(q, k, bias), ctx.keep_masks, strict=True):
            kept = mask.to(weights.dtype).mul_(weights)
            torch.bmm(kept.mT, d_output[block], out=d_v[block])
            d_scores = kept.mul_(d_output[block] @ v[block].mT)
            d_scores.addcmul_(weights, row_sums[block], value=-1)
            torch.bmm(d_scores, k[block], out=d_q[block])
            torch.bmm(d_scores.mT, q[block], out=d_k[block])
            if d_bias is not None:
                d_bias[0, block[1]].add_(d_scores)
        return d_q, d_k, d_v, d_bias, None


def _iter_blocks(
    queries: Tensor, keys: Tensor, bias: Tensor | None
) -> Iterator[tuple[tuple[int, slice], Tensor]]:
    """Yield each block's index along (batch, heads), and its attention weights."""
    batch_size, head_count, query_count, _ = queries.shape
    step = max(1, SCORES_PER_BLOCK // (query_count * keys.shape[2]))
    head_slices = [slice(start, start + step) for start in range(0, head_count, step)]
    for block in product(range(batch_size), head_slices):
        block_bias = None if bias is None else bias[0, block[1]]
        yield block, _compute_weights(queries[block], keys[block], block_bias)


def _compute_weights(queries: Tensor, keys: Tensor, bias: Tensor | None) -> Tensor:
    scores = queries @ keys.mT
    return (scores if bias is None else scores.add_(bias)).softmax(dim=-1)
