"""Attention biased by a graph: softmax(QK^T / sqrt(d) + alpha G)V.

torch's attention falls back from its fused kernel when the mask requires a gradient, as alpha G
does in training, and then writes the full score matrix to main memory several times.
"""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

ScoreBlock = tuple[slice, Tensor, Tensor]

SCORE_BYTES_PER_BLOCK = {"cpu": 2**24, "other": 2**28}
"""On a CPU, about the size of the last-level cache. Smaller blocks add per-call overhead."""
MAX_SAVED_SCORE_BYTES = 2**24
"""Up to this size per layer, saving attention weights is cheaper than recomputing them."""
ALIGNMENT_BYTES = 64
HAS_TRITON = find_spec("triton") is not None


def compute_biased_attention(qkv: Tensor, graph: Tensor | None, alpha: Tensor | None) -> Tensor:
    """Compute multi-head self-attention over regions with an additive graph bias.

    Args:
        qkv: Queries, keys and values, (batch, regions, 3, heads, head width).
        graph: G, (batch, regions, regions), or None for unbiased attention.
        alpha: Scalar weight of G, or None for unbiased attention.

    Returns:
        (batch, regions, heads * head width).
    """
    if alpha is None or graph is None:
        return _compute_torch_attention(qkv, None)
    if qkv.is_cpu and not torch.is_grad_enabled():
        return _compute_torch_attention(qkv, (alpha * graph).to(qkv.dtype)[:, None])
    if _can_use_fused_kernel(qkv, graph):
        from brain_decoding.networks.fused_attention import compute_attention

        return compute_attention(qkv, graph.to(qkv.dtype), alpha)[0].flatten(2)
    with torch.autocast(qkv.device.type, enabled=False):
        return BlockedAttention.apply(qkv, graph, alpha).flatten(2)


def _compute_torch_attention(qkv: Tensor, bias: Tensor | None) -> Tensor:
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    return scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2).flatten(2)


def _can_use_fused_kernel(qkv: Tensor, graph: Tensor) -> bool:
    return (
        qkv.is_cuda
        and qkv.dtype in (torch.bfloat16, torch.float16)
        and qkv.shape[-1] in (16, 32, 64)
        and not graph.requires_grad
        and is_triton_supported(qkv.device)
    )


def is_triton_supported(device: torch.device) -> bool:
    """Return whether Triton is installed and supports this CUDA `device`."""
    return HAS_TRITON and torch.cuda.get_device_properties(device).major >= 8


class BlockedAttention(torch.autograd.Function):
    """Biased attention over blocks of graphs, which keeps scores in cache and bounds memory."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, graph: Tensor, alpha: Tensor) -> Tensor:
        output = torch.empty_like(qkv[:, :, 0], memory_format=torch.contiguous_format)
        qkv_heads = qkv.permute(2, 0, 3, 1, 4).contiguous()
        blocks: Iterable[ScoreBlock] = _iterate_blocks(qkv_heads, graph, alpha)
        ctx.blocks = None
        score_bytes = len(qkv) * _count_score_bytes(qkv_heads)
        if any(ctx.needs_input_grad) and score_bytes <= MAX_SAVED_SCORE_BYTES:
            blocks = ctx.blocks = list(blocks)
        for block, (_, _, values), weights in blocks:
            _copy_heads(output[block], torch.bmm(weights, values))
        ctx.save_for_backward(qkv_heads, graph, alpha)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        qkv_heads, graph, alpha = ctx.saved_tensors
        batch_size, region_count, head_count, head_width = d_output.shape
        d_qkv = d_output.new_empty(batch_size, region_count, 3, head_count, head_width)
        scale = head_width**-0.5
        d_graph = torch.empty_like(graph) if ctx.needs_input_grad[1] else None
        d_alpha = torch.zeros_like(alpha)
        blocks, ctx.blocks = ctx.blocks or _iterate_blocks(qkv_heads, graph, alpha), None
        for block, (queries, keys, values), weights in blocks:
            d_heads = d_output[block].transpose(1, 2).flatten(0, 1).contiguous()
            d_scores = torch.bmm(d_heads, values.mT, out=_allocate_like(weights))
            torch._softmax_backward_data(d_scores, weights, -1, weights.dtype, grad_input=d_scores)
            _copy_heads(d_qkv[block, :, 0], torch.bmm(d_scores, keys).mul_(scale))
            # Transposing costs a copy, so transpose the smaller operand.
            _copy_heads(d_qkv[block, :, 1], torch.bmm(queries.mT, d_scores).mul_(scale).mT)
            _copy_heads(d_qkv[block, :, 2], torch.bmm(d_heads.mT, weights).mT)
            d_bias = d_scores.unflatten(0, (-1, head_count))
            if d_graph is not None:
                d_graph[block] = alpha * d_bias.sum(dim=1)
            if ctx.needs_input_grad[2]:
                d_alpha += d_bias.mul_(graph[block, None]).sum()  # bf16 torch.dot is 6x slower
        return d_qkv, d_graph, d_alpha


def _iterate_blocks(qkv_heads: Tensor, graph: Tensor, alpha: Tensor) -> Iterator[ScoreBlock]:
    """Yield the batch slice, the queries, keys and values, and the attention weights per block.

    The shapes are (3, graphs * heads, regions, head width) and (graphs * heads, regions, regions).
    """
    _, batch_size, head_count, _, head_width = qkv_heads.shape
    block_bytes = SCORE_BYTES_PER_BLOCK["cpu" if graph.is_cpu else "other"]
    block_size = max(1, block_bytes // _count_score_bytes(qkv_heads))
    for start in range(0, batch_size, block_size):
        block = slice(start, start + block_size)
        block_qkv = qkv_heads[:, block].flatten(1, 2)
        bias = (alpha * graph[block]).to(block_qkv.dtype)[:, None].expand(-1, head_count, -1, -1)
        scores = _allocate_like(bias).copy_(bias).flatten(0, 1)
        scores.baddbmm_(block_qkv[0], block_qkv[1].mT, alpha=head_width**-0.5)
        yield block, block_qkv, torch.softmax(scores, dim=-1, out=scores)


def _allocate_like(scores: Tensor) -> Tensor:
    """Allocate an empty contiguous tensor whose memory the allocator can reuse after it is freed.

    glibc often fails to reuse a freed aligned allocation for another of equal size (glibc bug
    14581). NumPy uses plain malloc, and aligning manually keeps matrix products bitwise identical.
    """
    if not scores.is_cpu:
        return scores.new_empty(scores.shape)
    buffer = np.empty(scores.nbytes + ALIGNMENT_BYTES, np.uint8)
    aligned = buffer[-buffer.ctypes.data % ALIGNMENT_BYTES :][: scores.nbytes]
    return torch.from_numpy(aligned).view(scores.dtype).view(scores.shape)


def _count_score_bytes(qkv_heads: Tensor) -> int:
    """Return the size in bytes of the attention scores of one graph."""
    head_count, region_count = qkv_heads.shape[2:4]
    return head_count * region_count**2 * qkv_heads.element_size()


def _copy_heads(target: Tensor, source: Tensor) -> None:
    """Copy (graphs * heads, regions, head width) into (graphs, regions, heads, head width)."""
    target.copy_(source.unflatten(0, (len(target), -1)).transpose(1, 2))
