import threading

import pytest
import torch

from brain_decoding.features.threads import get_worker_count, limit_threads
from brain_decoding.modules import micro_batches
from brain_decoding.modules.classifier import Classifier
from brain_decoding.modules.pretext_tasks import PRETEXT_TASKS
from brain_decoding.modules.pretrain_config import PretrainConfig
from brain_decoding.networks.transformer import GraphTransformer

GRAPHS = torch.randn(11, 9, 9, generator=torch.Generator().manual_seed(0))
TARGETS = torch.arange(11) % 3
STAGES = ["supervised", "connectivity", "masked"]


@pytest.fixture(autouse=True)
def _small_micro_batches(monkeypatch):
    monkeypatch.setattr(micro_batches, "NODES_PER_THREAD", 18)


@pytest.fixture
def _two_workers():
    with limit_threads(2):
        if get_worker_count(2) == 1:
            pytest.skip("this build of torch has no thread-local thread limits")
        yield


def create_module(stage, dropout=0, network_class=GraphTransformer):
    torch.manual_seed(0)
    network = network_class(regions=9, features=9, classes=3, width=16, depth=2, dropout=dropout)
    if stage == "supervised":
        module = Classifier(network, mixup=0.4)
    else:
        module = PRETEXT_TASKS[stage](network, PretrainConfig())
        getattr(module, "target_encoder", torch.nn.Identity()).eval()
    module.setup("fit")
    return module


def compute_loss_and_gradients(module, precision=torch.float32, seed=0):
    torch.manual_seed(seed)
    with torch.autocast("cpu", precision, enabled=precision != torch.float32):
        loss = module.compute_loss(GRAPHS, GRAPHS, TARGETS)
    gradients = torch.autograd.grad(8 * loss, [p for p in module.parameters() if p.requires_grad])
    return torch.cat([tensor.flatten() for tensor in (loss, *gradients)])


def record_encoder_calls(module):
    """Return a list that collects (thread id, graph count, dtype) for each encoder call."""
    calls = []
    module.network.encoder.project.register_forward_hook(
        lambda _, __, tokens: calls.append((threading.get_ident(), len(tokens), tokens.dtype))
    )
    return calls


@pytest.mark.parametrize("thread_count", [1, 2, 6])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stage", STAGES)
def test_micro_batches_match_full_batch_loss_and_gradients(
    monkeypatch, stage, precision, thread_count
):
    module = create_module(stage)
    calls = record_encoder_calls(module)
    with limit_threads(thread_count):
        actual = compute_loss_and_gradients(module, precision)
    _, sizes, dtypes = zip(*calls, strict=True)
    assert (sum(sizes), set(dtypes)) == (11, {precision})
    assert max(sizes) < 11
    monkeypatch.setattr(GraphTransformer, "separable", False)
    expected = compute_loss_and_gradients(module, precision)
    tolerance = 1e-5 if precision == torch.float32 else 0.05
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.usefixtures("_two_workers")
@pytest.mark.parametrize("stage", STAGES)
def test_worker_threads_are_bitwise_deterministic_with_dropout(stage):
    module = create_module(stage, dropout=0.3)
    calls = record_encoder_calls(module)
    first, *others = (compute_loss_and_gradients(module, torch.bfloat16) for _ in range(10))
    thread_ids = {thread for thread, *_ in calls}
    assert sorted(
        sum(size for caller, size, _ in calls if caller == thread_id) for thread_id in thread_ids
    ) == [50, 60]
    assert all(torch.equal(first, other) for other in others)
    assert not torch.equal(first, compute_loss_and_gradients(module, torch.bfloat16, seed=1))


@pytest.mark.usefixtures("_two_workers")
def test_micro_batches_use_distinct_dropout_masks():
    module, masks = create_module("supervised", dropout=0.5), []
    module.network.encoder.blocks[0].dropout.register_forward_hook(
        lambda _, __, output: masks.append((output[0] == 0).numpy().tobytes())
    )
    compute_loss_and_gradients(module)
    assert len(set(masks)) == len(masks) == 12


@pytest.mark.usefixtures("_two_workers")
def test_user_network_runs_on_calling_thread():
    class NoisyTransformer(GraphTransformer):
        def forward(self, nodes, adjacency):
            return super().forward(nodes + torch.randn_like(nodes), adjacency)

    module = create_module("supervised", network_class=NoisyTransformer)
    calls = record_encoder_calls(module)
    assert torch.equal(compute_loss_and_gradients(module), compute_loss_and_gradients(module))
    assert {thread for thread, *_ in calls} == {threading.get_ident()}


@pytest.mark.usefixtures("_two_workers")
@pytest.mark.parametrize("graph_count", [1, 2, 3, 11])
def test_outputs_preserve_order_and_rng_state(graph_count):
    module, batch = create_module("supervised", dropout=0.3).eval(), GRAPHS[:graph_count]
    state = torch.get_rng_state()
    with torch.inference_mode():
        actual = module.split_batch(batch, batch).compute_outputs(module)
    torch.testing.assert_close(actual, module(batch, batch))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.usefixtures("_two_workers")
def test_loss_without_gradients_matches_training_loss():
    module = create_module("connectivity")
    with torch.no_grad():
        torch.manual_seed(0)
        actual = module.compute_loss(GRAPHS, GRAPHS, TARGETS)
    torch.testing.assert_close(actual, compute_loss_and_gradients(module)[0])
