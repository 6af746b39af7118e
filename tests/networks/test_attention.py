import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from brain_decoding.networks import attention
from brain_decoding.networks.attention import compute_biased_attention


def compute_reference_attention(qkv, graph, alpha):
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    scores = queries @ keys.mT / qkv.shape[-1] ** 0.5 + alpha * graph[:, None]
    return (scores.softmax(dim=-1) @ values).transpose(1, 2).flatten(2)


def compute_output_and_gradients(function, inputs, d_output):
    output = function(*inputs)
    differentiable = [tensor for tensor in inputs if tensor.requires_grad]
    return output, *torch.autograd.grad(output, differentiable, d_output.to(output))


def make_random_inputs(
    batch_size, region_count, head_count, width, dtype, device="cpu", graph_gradient=True
):
    torch.manual_seed(region_count)
    qkv = torch.randn(batch_size, region_count, 3, head_count, width, device=device).to(dtype)
    graph = torch.randn(batch_size, region_count, region_count, device=device).to(
        dtype
    )  # not symmetric
    alpha = torch.tensor(0.7, device=device, dtype=torch.promote_types(dtype, torch.float32))
    d_output = torch.randn(batch_size, region_count, head_count * width, device=device).to(dtype)
    return (
        qkv.requires_grad_(),
        graph.requires_grad_(graph_gradient),
        alpha.requires_grad_(),
    ), d_output


def assert_matches_float64_reference(inputs, d_output, tolerance):
    inputs64 = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]
    actual_tensors = compute_output_and_gradients(compute_biased_attention, inputs, d_output)
    expected_tensors = compute_output_and_gradients(compute_reference_attention, inputs64, d_output)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        # Alpha's gradient is a sum with cancellation, so its error scales with the terms.
        scale = (
            expected.norm() if expected.ndim else max(expected.abs(), expected_tensors[1].norm())
        )
        assert (actual - expected).norm() <= tolerance * scale


@pytest.mark.parametrize("max_saved_bytes", [0, 10**9])
@pytest.mark.parametrize("block_bytes", [1, 20_000, 10**9])
@pytest.mark.parametrize("shape", [(5, 17, 4, 8), (1, 2, 1, 3), (3, 130, 2, 32)])
def test_output_and_gradients_match_reference(monkeypatch, shape, block_bytes, max_saved_bytes):
    monkeypatch.setattr(attention, "MAX_SAVED_SCORE_BYTES", max_saved_bytes)
    monkeypatch.setitem(attention.SCORE_BYTES_PER_BLOCK, "cpu", block_bytes)
    assert_matches_float64_reference(*make_random_inputs(*shape, torch.float64), tolerance=1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_low_precision_matches_reference_within_tolerance(dtype, tolerance):
    assert_matches_float64_reference(*make_random_inputs(3, 50, 4, 32, dtype), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("shape", [(5, 17, 4, 8), (1, 2, 1, 3), (3, 130, 2, 32)])
@torch.no_grad()
def test_output_without_gradients_matches_reference(shape, dtype, tolerance):
    inputs, _ = make_random_inputs(*shape, dtype)
    expected = compute_reference_attention(*(tensor.double() for tensor in inputs))
    assert (compute_biased_attention(*inputs) - expected).norm() <= tolerance * expected.norm()


def test_input_gradients_with_frozen_alpha_match_reference():
    (qkv, graph, alpha), d_output = make_random_inputs(5, 17, 4, 8, torch.float64)
    assert_matches_float64_reference((qkv, graph, alpha.detach()), d_output, 1e-12)


def test_graph_is_ignored_without_alpha():
    (qkv, graph, _), _ = make_random_inputs(2, 9, 2, 4, torch.float64)
    torch.testing.assert_close(
        compute_biased_attention(qkv, graph, None), compute_reference_attention(qkv, graph, 0)
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((3, 17, 4, 32), torch.bfloat16, 1e-2),
        ((8, 400, 4, 32), torch.bfloat16, 1e-2),
        ((2, 157, 2, 64), torch.float16, 2e-3),
        ((1, 1000, 4, 16), torch.float16, 2e-3),
        ((3, 100, 4, 32), torch.float32, 1e-5),
    ],
)
def test_gpu_matches_reference_and_is_deterministic(shape, dtype, tolerance):
    inputs, d_output = make_random_inputs(*shape, dtype, "cuda", graph_gradient=False)
    assert_matches_float64_reference(inputs, d_output, tolerance)
    first, second = (
        compute_output_and_gradients(compute_biased_attention, inputs, d_output) for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_interpreted_triton_kernels_match_reference_under_torch_compile():
    """Run in a subprocess, because Triton selects its CPU interpreter at import time."""
    script = """
import torch, test_attention as tests
tests.attention._can_use_fused_kernel = lambda *_: True
compiled = torch.compile(tests.compute_biased_attention, fullgraph=True, backend="aot_eager")
tests.compute_biased_attention = compiled
inputs = tests.make_random_inputs(2, 70, 2, 16, torch.float16, graph_gradient=False)
tests.assert_matches_float64_reference(*inputs, tolerance=2e-3)
"""
    search_path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": search_path}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
