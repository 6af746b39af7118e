"""A training step as one CUDA graph, as kernel launches dominate in networks of this size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

WARMUP_STEP_COUNT = 2


class CapturedStep:
    """The forward and backward pass of a loss, recorded once for batches of one shape.

    Args:
        module: Owns the parameters and buffers that `compute_loss` uses.
        compute_loss: Maps the tensors of a batch to a scalar, without synchronising.
        batch: An example batch. A tensor that occurs twice must have equal values in every batch.
        scaler: float16's gradient scaler, whose scale is read at each replay.
    """

    def __init__(
        self,
        module: nn.Module,
        compute_loss: Callable[..., Tensor],
        batch: Sequence[Tensor],
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        copies = {id(tensor): tensor.clone() for tensor in batch}
        self._inputs = [copies[id(tensor)] for tensor in batch]
        self._graph = torch.cuda.CUDAGraph()

        def run_step() -> Tensor:
            module.zero_grad()
            loss = compute_loss(*self._inputs)
            torch.clear_autocast_cache()  # the graph must cast the current weights itself
            with torch.autocast("cuda", enabled=False):
                (scaler.scale(loss) if scaler else loss).backward()
            return loss.detach()

        # Buffers and RNG state are restored after the warm-up, or a resumed run would differ.
        buffers = [buffer.clone() for buffer in module.buffers()]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.random.fork_rng([batch[0].device]):
            with torch.cuda.stream(stream):
                for _ in range(WARMUP_STEP_COUNT):
                    run_step()
            with torch.cuda.graph(self._graph, stream=stream):
                self._loss = run_step()
        for buffer, initial_value in zip(module.buffers(), buffers, strict=True):
            buffer.copy_(initial_value)
        self._gradients = _list_gradients(module.parameters())

    def matches_shapes(self, batch: Sequence[Tensor]) -> bool:
        """Return whether `batch` has the recorded shapes."""
        return all(a.shape == b.shape for a, b in zip(batch, self._inputs, strict=True))

    def replay_step(self, batch: Sequence[Tensor]) -> Tensor:
        """Compute the loss of `batch` and its gradients. The next replay overwrites both."""
        for recorded, tensor in dict(zip(self._inputs, batch, strict=True)).items():
            recorded.copy_(tensor)
        self._graph.replay()
        return self._loss

    def assign_gradients(self) -> None:
        """Set each parameter's `grad` to the last replay's, in place of a backward pass."""
        if not _are_assigned(self._gradients):
            for parameter, gradient in self._gradients:
                parameter.grad = gradient


class CapturedAdamW(torch.optim.AdamW):
    """Fused AdamW that replays its update as a CUDA graph, if the gradients keep their memory.

    Launching the update from Python takes a third as long as a transformer's whole step.
    """

    _graph: torch.cuda.CUDAGraph | None = None

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._graph is None:
            self._gradients = _list_gradients(x for g in self.param_groups for x in g["params"])
            # The first update creates the state, which a replay would then reset each time.
            if all(parameter in self.state for parameter, _ in self._gradients):
                self._capture_update()
        if self._graph is None or not _are_assigned(self._gradients):
            super().step()
            return loss
        for rate, group in zip(self._rates, self.param_groups, strict=True):
            rate.fill_(group["lr"])
        self._graph.replay()
        return loss

    def _capture_update(self) -> None:
        groups, self._graph = self.param_groups, torch.cuda.CUDAGraph()
        self._rates = [torch.zeros((), device=self._gradients[0][0].device) for _ in groups]
        # Copies, so that checkpoints keep plain rates and resume on any device.
        self.param_groups = [
            group | {"lr": rate, "capturable": True}
            for group, rate in zip(groups, self._rates, strict=True)
        ]
        try:
            with torch.cuda.graph(self._graph):
                super().step()
        finally:
            self.param_groups = groups


@contextmanager
def compile_layers(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Run `layers` through `torch.compile` within this context. Equal layers compile once.

    A graph that is captured here keeps the fused kernels, while evaluation, whose shapes vary,
    stays eager.
    """
    # Otherwise, kernels that round differently would be chosen by timing them.
    options: dict[str, Any] = {"deterministic": torch.are_deterministic_algorithms_enabled()}
    # Past the default limit of 8 shapes a process runs eagerly, and so rounds differently.
    with torch._dynamo.config.patch(recompile_limit=256):
        try:
            for layer in layers:
                layer.forward = torch.compile(layer.forward, dynamic=False, options=options)  # type: ignore[method-assign]
            yield
        finally:
            for layer in layers:
                vars(layer).pop("forward", None)


def _list_gradients(parameters: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]


def _are_assigned(gradients: list[tuple[Tensor, Tensor]]) -> bool:
    return all(parameter.grad is gradient for parameter, gradient in gradients)
