"""Time an epoch of `fit` against stock Lightning, on random matrices in NeuroGraph's format.

python benchmarks/epoch.py                        # NeuroGraph's size; intended for a GPU
python benchmarks/epoch.py --graphs 180 --epochs 4 --peers eager compiled

Each implementation runs in its own process. It pretrains and then trains the same network with
batch size 32, in the same precision and without mixup. Ours is deterministic and loads its data,
as it does by default. The baselines may be nondeterministic, and their data are on the device.

`eager` and `compiled` run in Lightning. `sdpa-graph` and `flex-graph` need a GPU: they are
compiled, and replay the whole step with fused AdamW as one CUDA graph, in a bare loop.
"""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from measure import (
    DEVICE,
    EpochTimer,
    compute_epoch_seconds,
    profile_call,
    run_fit,
    write_neurograph,
)
from peers import (
    StockClassifier,
    StockPretrainer,
    StockTransformer,
    attend_with_flex,
    attend_with_sdpa,
)
from torch import Tensor

from brain_decoding.inference.hardware import HALF_DTYPES, has_cpu_bf16
from brain_decoding.modules import task
from brain_decoding.pyg import import_pyg

DATA_PATH = Path("HCPTask.pt")
STAGES = ("pretraining", "training")
CAPTURED_PEERS = {"sdpa-graph": attend_with_sdpa, "flex-graph": attend_with_flex}


def fit_ours(options: dict[str, Any], compiles: bool, *extra_args: str) -> None:
    """Run `fit`, with the kernels of a long run if `compiles`, or else those of a short one."""
    task.MIN_COMPILED_NODES = 0 if compiles else 2**62
    run_fit(options, *extra_args)


def capture_step(
    module: StockClassifier, matrices: Tensor, labels: Tensor, dtype: torch.dtype | None
) -> tuple[torch.cuda.CUDAGraph, torch.optim.Optimizer]:
    """Return the graph of a step on a random batch, and the optimizer whose memory it uses."""
    optimizer = torch.optim.AdamW(module.parameters(), fused=True, capturable=True)

    def run_step() -> None:
        optimizer.zero_grad()
        indices = torch.randint(len(matrices), (32,), device=DEVICE)
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None, cache_enabled=False):
            loss = module(matrices[indices], labels[indices])
        loss.backward()
        optimizer.step()

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_step()
    with torch.cuda.graph(graph, stream=stream):
        run_step()
    return graph, optimizer


def fit_baseline(args: argparse.Namespace, mode: str, step_count: int) -> None:
    """Pretrain and train the stock transformer.

    Args:
        args: The parsed command line.
        mode: `eager`, `compiled`, one of `CAPTURED_PEERS`, or a mode of `torch.compile`.
        step_count: Batches per epoch.
    """
    import_pyg()
    data = torch.load(DATA_PATH, mmap=True, weights_only=False)[0]  # written by this script
    train_count = int(0.7 * args.graphs)
    matrices = data.x.view(-1, args.regions, args.regions)[:train_count].to(DEVICE)
    labels = data.y.to(DEVICE)

    class DeviceLoader:
        """Random batches of tensors that are already on the device."""

        def __len__(self) -> int:
            """Return the number of batches per epoch."""
            return step_count

        def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
            """Yield (matrices, labels) batches, drawn with replacement."""
            for indices in torch.randint(train_count, (step_count, 32), device=DEVICE):
                yield matrices[indices], labels[indices]

    network = StockTransformer(args.regions, CAPTURED_PEERS.get(mode, attend_with_sdpa))
    for module in (StockPretrainer(network), StockClassifier(network)):
        if mode in CAPTURED_PEERS:
            module.cuda().compile(dynamic=False)
            captured = capture_step(module, matrices, labels, HALF_DTYPES.get(args.precision))
            for _ in range(args.epochs):
                EpochTimer().record_event(module, "start")
                for _ in range(step_count):
                    captured[0].replay()
                EpochTimer().record_event(module, "end")
            continue
        if mode != "eager":
            module.compile(mode=None if mode == "compiled" else mode, dynamic=False)
        trainer = Trainer(
            devices=1,
            max_epochs=args.epochs,
            precision=args.precision,
            enable_model_summary=False,
            callbacks=EpochTimer(),
            **dict.fromkeys(("enable_progress_bar", "enable_checkpointing", "logger"), False),
        )
        trainer.fit(module, DeviceLoader())


def main() -> None:
    """Print each implementation's epoch times, their ratios to ours, and its peak memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    has_bf16 = DEVICE == "cuda" or has_cpu_bf16()
    parser.add_argument("--graphs", type=int, default=7443)
    parser.add_argument("--regions", type=int, default=400)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--precision", default="bf16-mixed" if has_bf16 else "32-true")
    parser.add_argument("--peers", nargs="*", default=list(CAPTURED_PEERS))
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    args, overrides = parser.parse_known_args()
    options = {
        "config": "gcjepa",
        "data.source": DATA_PATH,
        "data.split.by": "benchmark",
        "data.epoch_size": 0,
        "model.mixup": 0,
        "pretrain.max_epochs": args.epochs,
        "trainer.max_epochs": args.epochs,
        "trainer.precision": args.precision,
    }
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_neurograph(DATA_PATH, args.graphs, args.regions)
        ours = profile_call(fit_ours, options, args.compile, *overrides)
        checkpoint = torch.load("checkpoints/gcjepa/version_0/last.ckpt", map_location="cpu")
        step_count = checkpoint["global_step"] // (checkpoint["epoch"] + 1)
        first = [ours.timestamps["pretraining", event][0] for event in ("start", "first_step")]
        print(
            f"An epoch has {step_count} batches of 32. Our first takes {first[1] - first[0]:.1f} s."
        )
        for name in ("ours", *args.peers):
            profile = ours if name == "ours" else profile_call(fit_baseline, args, name, step_count)
            times = {s: [compute_epoch_seconds(p, s) for p in (profile, ours)] for s in STAGES}
            cells = [f"{stage} {a:.3f} s ({a / b:.2f}x)" for stage, (a, b) in times.items()]
            print(f"{name}: {', '.join(cells)}, peak {profile.peak_mb:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
