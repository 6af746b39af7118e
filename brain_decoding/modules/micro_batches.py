"""Evaluation of a CPU batch as micro-batches on parallel worker threads.

The activations of a micro-batch fit in one core's cache, cores do not synchronize after each
operation, and peak memory is independent of the batch size.
"""

from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brain_decoding.features.threads import get_worker_count, map_in_threads
from brain_decoding.networks.base import Network, is_built_in
from brain_decoding.networks.dropout import create_mask_generator, use_mask_generator

NODES_PER_THREAD = 1600
"""Nodes per thread in a micro-batch. Fewer increase per-operation overhead and GIL contention."""
MAX_WORKER_COUNT = 4
"""Workers contend for the GIL, so additional cores are used as intra-op threads."""

Tensors = Sequence[Tensor]
WorkerQueue = list[Tensors]


class MicroBatches:
    """A batch that is split into consecutive micro-batches if the network is separable.

    Batches on other devices than the CPU are never split.

    Args:
        batch: Tensors of shape (graphs, ...); the first is (graphs, regions, features).
        network: The network that processes the graphs.
        owner: The module whose code runs and whose parameters receive gradients: the network, or
            a module that contains it.
    """

    def __init__(self, batch: Tensors, network: Network, owner: nn.Module) -> None:
        self.batch, self.owner = batch, owner
        graph_count, region_count = batch[0].shape[:2]
        worker_count = step_count = 1
        if batch[0].is_cpu and network.separable:
            node_count = graph_count * region_count
            # User code may be stateful or use torch's global generator, so it gets one worker.
            if is_built_in(network) and is_built_in(owner):
                max_count = min(MAX_WORKER_COUNT, graph_count, node_count // NODES_PER_THREAD)
                worker_count = get_worker_count(max_count)
            nodes_per_step = NODES_PER_THREAD * torch.get_num_threads()
            step_count = min(-(-node_count // nodes_per_step), graph_count // worker_count)
        self.worker_count, self.step_count = worker_count, step_count

    @torch.no_grad()
    def compute_outputs(self, function: Callable[..., Tensor]) -> Tensor:
        """Compute `function(*batch)` without gradients.

        Args:
            function: Maps tensors of shape (graphs, ...) to one tensor of shape (graphs, ...).

        Returns:
            The outputs of all micro-batches, concatenated in order.
        """
        if self.worker_count == self.step_count == 1:
            return function(*self.batch)
        compute = torch.no_grad()(_bind_autocast(function))
        outputs = map_in_threads(lambda queue: list(starmap(compute, queue)), self._build_queues())
        return torch.cat([output for worker_outputs in outputs for output in worker_outputs])

    def compute_loss(self, loss_function: Callable[..., Tensor]) -> Tensor:
        """Compute `loss_function(*batch)`, accumulating gradients over the micro-batches.

        Args:
            loss_function: Maps tensors of shape (graphs, ...) to a mean loss over the graphs.

        Returns:
            The scalar loss, differentiable with respect to the parameters of `owner`.
        """
        if self.worker_count == self.step_count == 1:
            return loss_function(*self.batch)

        def compute_weighted_loss(*inputs: Tensor) -> Tensor:
            return loss_function(*inputs) * len(inputs[0]) / len(self.batch[0])

        if not torch.is_grad_enabled():
            return self.compute_outputs(lambda *inputs: compute_weighted_loss(*inputs)[None]).sum()
        parameters = [tensor for tensor in self.owner.parameters() if tensor.requires_grad]
        queues = self._build_queues()
        return _SummedGradients.apply(_bind_autocast(compute_weighted_loss), queues, *parameters)

    def _build_queues(self) -> list[WorkerQueue]:
        shards = _split_batch(self.batch, self.worker_count)
        return [_split_batch(shard, self.step_count) for shard in shards]


def _split_batch(batch: Tensors, chunk_count: int) -> list[Tensors]:
    return list(zip(*(tensor.tensor_split(chunk_count) for tensor in batch), strict=True))


def _bind_autocast(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `function` to use the current thread's autocast settings on any thread."""
    precision = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def call_with_autocast(*inputs: Tensor) -> Tensor:
        # The weight cast cache is shared by threads and would make rounding depend on timing.
        with torch.autocast("cpu", *precision, cache_enabled=False):
            return function(*inputs)

    return call_with_autocast


class _SummedGradients(torch.autograd.Function):
    """Presents accumulated gradients as one backward pass to the Trainer, GradScaler and DDP."""

    @staticmethod
    def forward(
        ctx: Any, loss_fn: Callable[..., Tensor], queues: list[WorkerQueue], *parameters: Tensor
    ) -> Tensor:
        def accumulate_gradients(inputs: Tensors, sums: list[Tensor]) -> float:
            """Add the gradients to `sums`. No tensor outlives the call, to avoid fragmentation."""
            with torch.enable_grad():
                loss = loss_fn(*inputs)
            with torch.autocast("cpu", enabled=False):
                gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            torch._foreach_add_(sums, gradients)
            return loss.item()

        def run_worker(job: tuple[WorkerQueue, np.random.SFC64]) -> tuple[float, list[Tensor]]:
            queue, generator = job
            sums = [torch.zeros_like(parameter) for parameter in parameters]
            with use_mask_generator(generator):
                return sum(accumulate_gradients(inputs, sums) for inputs in queue), sums

        jobs = [(queue, create_mask_generator()) for queue in queues]
        (total, ctx.gradients), *others = map_in_threads(run_worker, jobs)
        for loss, sums in others:
            total += loss
            torch._foreach_add_(ctx.gradients, sums)
        return parameters[0].new_tensor(total)

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * d_loss for gradient in ctx.gradients)
