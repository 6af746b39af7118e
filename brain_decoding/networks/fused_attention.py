"""Biased attention as Triton kernels, in the manner of FlashAttention-2 (Dao 2023).

Scores never leave the chip, and the backward pass also sums alpha's gradient. Every output has
one writer and the tiles are fixed, not autotuned, so results repeat bit for bit.

With narrow heads the tensor cores are mostly idle, so they also apply the bias, as the product of
a diagonal matrix and a tile of G. In the kernels R is the region count, H the head count and D the
head width.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)

LAUNCH_OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}  # Triton 3.9 warns if that is unset
# Each is the fastest of 24 settings on an H200, for 400 regions and heads of width 32.
FORWARD_TILES = {"QUERIES": 64, "KEYS": 64, "num_stages": 2} | LAUNCH_OPTIONS
QUERY_GRADIENT_TILES = {"QUERIES": 64, "KEYS": 32, "num_stages": 3} | LAUNCH_OPTIONS
KEY_GRADIENT_TILES = {"QUERIES": 32, "KEYS": 64, "num_stages": 3} | LAUNCH_OPTIONS


@torch.library.custom_op("brain_decoding::compute_attention", mutates_args=())
def compute_attention(qkv: Tensor, graph: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """`BlockedAttention` for half precision on a GPU, without a gradient for `graph`.

    Args:
        qkv: (batch, regions, 3, heads, head width).
        graph: (batch, regions, regions), of the same dtype.
        alpha: A float32 scalar.

    Returns:
        The attended values (batch, regions, heads, head width), and the base-2 logarithm of each
        softmax denominator (batch, heads, regions).
    """
    batch_size, region_count, _, head_count, head_width = qkv.shape
    outputs = _allocate_outputs(qkv, graph, alpha)
    grid = batch_size * head_count, triton.cdiv(region_count, FORWARD_TILES["QUERIES"])
    tensors = qkv.contiguous(), graph.contiguous(), alpha, *outputs
    _compute_outputs[grid](*tensors, region_count, head_count, head_width, **FORWARD_TILES)
    return outputs


@torch.library.custom_op("brain_decoding::compute_attention_gradients", mutates_args=())
def _compute_gradients(
    upstream: Tensor, qkv: Tensor, graph: Tensor, alpha: Tensor, attended: Tensor, log_sums: Tensor
) -> tuple[Tensor, Tensor]:
    batch_size, region_count, _, head_count, head_width = qkv.shape
    d_qkv, baselines = qkv.new_empty(qkv.shape), torch.empty_like(log_sums)
    tensors = qkv.contiguous(), graph.contiguous(), alpha, upstream.contiguous()
    tensors += log_sums, baselines, d_qkv  # type: ignore[assignment]
    sizes = region_count, head_count, head_width

    grid = batch_size * head_count, triton.cdiv(region_count, QUERY_GRADIENT_TILES["QUERIES"])
    d_alpha = log_sums.new_empty(grid)
    _compute_query_gradients[grid](*tensors, attended, d_alpha, *sizes, **QUERY_GRADIENT_TILES)
    grid = batch_size * head_count, triton.cdiv(region_count, KEY_GRADIENT_TILES["KEYS"])
    _compute_key_gradients[grid](*tensors, *sizes, **KEY_GRADIENT_TILES)
    return d_qkv, d_alpha.sum()


def _allocate_outputs(qkv: Tensor, graph: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    batch_size, region_count, _, head_count, head_width = qkv.shape
    return (
        qkv.new_empty(batch_size, region_count, head_count, head_width),
        qkv.new_empty(batch_size, head_count, region_count, dtype=torch.float32),
    )


def _save_tensors(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _compute_input_gradients(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor, None, Tensor]:
    d_qkv, d_alpha = _compute_gradients(upstream, *ctx.saved_tensors)
    return d_qkv, None, d_alpha


# As registered operators, the kernels are opaque to torch.compile, which needs only their shapes.
compute_attention.register_fake(_allocate_outputs)
compute_attention.register_autograd(_compute_input_gradients, setup_context=_save_tensors)
_compute_gradients.register_fake(
    lambda _, qkv, graph, alpha, *outputs: (qkv.new_empty(qkv.shape), torch.empty_like(alpha))
)


@triton.jit
def _compute_tile_offsets(
    rows: tl.tensor,
    part: int,
    PARTS: tl.constexpr,
    R: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask of this program's head at `rows` of a (batch, R, PARTS, H, D) tensor."""
    graph, head = (tl.program_id(0) // H).to(tl.int64), tl.program_id(0) % H
    offsets_in_graph = ((rows[:, None] * PARTS + part) * H + head) * D + tl.arange(0, D)[None, :]
    return graph * (R * PARTS * H * D) + offsets_in_graph, rows[:, None] < R


@triton.jit
def _load_tile(
    base: tl.tensor,
    rows: tl.tensor,
    part: int,
    PARTS: tl.constexpr,
    R: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    offsets, mask = _compute_tile_offsets(rows, part, PARTS, R, H, D)
    return tl.load(base + offsets, mask, 0.0)


@triton.jit
def _load_graph_tile(
    graph: tl.tensor, rows: tl.tensor, columns: tl.tensor, R: tl.constexpr, H: tl.constexpr
) -> tl.tensor:
    graph += (tl.program_id(0) // H).to(tl.int64) * (R * R)
    mask = (rows[:, None] < R) & (columns[None, :] < R)
    return tl.load(graph + rows[:, None] * R + columns[None, :], mask, 0.0)


@triton.jit
def _build_diagonal(value: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.where(tl.arange(0, SIZE)[:, None] == tl.arange(0, SIZE)[None, :], value, 0.0)


@triton.jit
def _build_bias_factor(
    alpha: tl.tensor, graph: tl.tensor, SIZE: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """The diagonal matrix alpha sqrt(D) I, rounded as autocast rounds any other weight."""
    return _build_diagonal(tl.load(alpha) * D**0.5, SIZE).to(graph.dtype.element_ty)


@triton.jit
def _compute_outputs(
    qkv: tl.tensor,
    graph: tl.tensor,
    alpha: tl.tensor,
    attended: tl.tensor,
    log_sums: tl.tensor,
    R: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    rows = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    queries = _load_tile(qkv, rows, 0, 3, R, H, D)
    factor, scale = _build_bias_factor(alpha, graph, QUERIES, D), LOG2_E * D**-0.5
    maximum = tl.full([QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    weighted_values = tl.zeros([QUERIES, D], tl.float32)
    for start in range(0, R, KEYS):
        columns = start + tl.arange(0, KEYS)
        keys = _load_tile(qkv, columns, 1, 3, R, H, D)
        values = _load_tile(qkv, columns, 2, 3, R, H, D)
        bias = _load_graph_tile(graph, rows, columns, R, H)
        scores = tl.dot(factor, bias, tl.dot(queries, tl.trans(keys)))
        scores = tl.where(columns[None, :] < R, scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_maximum[:, None])
        correction = tl.exp2(maximum - new_maximum)
        total = total * correction + tl.sum(weights, 1)
        weighted_values *= correction[:, None]
        weighted_values = tl.dot(weights.to(values.dtype), values, weighted_values)
        maximum = new_maximum
    offsets, mask = _compute_tile_offsets(rows, 0, 1, R, H, D)
    tl.store(attended + offsets, weighted_values / total[:, None], mask)
    tl.store(log_sums + tl.program_id(0) * R + rows, maximum + tl.log2(total), rows < R)


@triton.jit
def _compute_query_gradients(
    qkv: tl.tensor,
    graph: tl.tensor,
    alpha: tl.tensor,
    upstream: tl.tensor,
    log_sums: tl.tensor,
    baselines: tl.tensor,
    d_qkv: tl.tensor,
    attended: tl.tensor,
    d_alpha: tl.tensor,
    R: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    rows = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    queries = _load_tile(qkv, rows, 0, 3, R, H, D)
    d_attended = _load_tile(upstream, rows, 0, 1, R, H, D)
    factor, scale = _build_bias_factor(alpha, graph, QUERIES, D), LOG2_E * D**-0.5
    # The weighted mean of a row's weight gradients, which softmax's derivative subtracts.
    baseline = tl.sum(d_attended.to(tl.float32) * _load_tile(attended, rows, 0, 1, R, H, D), 1)
    tl.store(baselines + tl.program_id(0) * R + rows, baseline, rows < R)
    log_sum = tl.load(log_sums + tl.program_id(0) * R + rows, rows < R, 0.0)
    d_queries = tl.zeros([QUERIES, D], tl.float32)
    d_factor = tl.zeros([QUERIES, QUERIES], tl.float32)
    for start in range(0, R, KEYS):
        columns = start + tl.arange(0, KEYS)
        keys = _load_tile(qkv, columns, 1, 3, R, H, D)
        values = _load_tile(qkv, columns, 2, 3, R, H, D)
        bias = _load_graph_tile(graph, rows, columns, R, H)
        scores = tl.dot(factor, bias, tl.dot(queries, tl.trans(keys)))
        weights = tl.where(columns[None, :] < R, tl.exp2(scores * scale - log_sum[:, None]), 0.0)
        d_weights = tl.dot(d_attended, tl.trans(values))
        d_scores = (weights * (d_weights - baseline[:, None])).to(keys.dtype)
        d_queries = tl.dot(d_scores, keys, d_queries)
        d_factor = tl.dot(d_scores, tl.trans(bias), d_factor)
    offsets, mask = _compute_tile_offsets(rows, 0, 3, R, H, D)
    tl.store(d_qkv + offsets, d_queries * D**-0.5, mask)
    trace = tl.sum(_build_diagonal(d_factor, QUERIES))
    tl.store(d_alpha + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), trace)


@triton.jit
def _compute_key_gradients(
    qkv: tl.tensor,
    graph: tl.tensor,
    alpha: tl.tensor,
    upstream: tl.tensor,
    log_sums: tl.tensor,
    baselines: tl.tensor,
    d_qkv: tl.tensor,
    R: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Tiles are transposed here, (keys, queries). Queries past the end have no upstream."""
    columns = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    keys = _load_tile(qkv, columns, 1, 3, R, H, D)
    values = _load_tile(qkv, columns, 2, 3, R, H, D)
    factor, scale = _build_bias_factor(alpha, graph, KEYS, D), LOG2_E * D**-0.5
    d_keys, d_values = tl.zeros([KEYS, D], tl.float32), tl.zeros([KEYS, D], tl.float32)
    for start in range(0, R, QUERIES):
        rows = start + tl.arange(0, QUERIES)
        queries = _load_tile(qkv, rows, 0, 3, R, H, D)
        d_attended = _load_tile(upstream, rows, 0, 1, R, H, D)
        log_sum = tl.load(log_sums + tl.program_id(0) * R + rows, rows < R, 0.0)
        baseline = tl.load(baselines + tl.program_id(0) * R + rows, rows < R, 0.0)
        bias = _load_graph_tile(graph, rows, columns, R, H)
        scores = tl.dot(factor, tl.trans(bias), tl.dot(keys, tl.trans(queries)))
        weights = tl.exp2(scores * scale - log_sum[None, :])
        d_values = tl.dot(weights.to(values.dtype), d_attended, d_values)
        d_scores = weights * (tl.dot(values, tl.trans(d_attended)) - baseline[None, :])
        d_keys = tl.dot(d_scores.to(keys.dtype), queries, d_keys)
    offsets, mask = _compute_tile_offsets(columns, 1, 3, R, H, D)
    tl.store(d_qkv + offsets, d_keys * D**-0.5, mask)
    tl.store(d_qkv + offsets + H * D, d_values, mask)
