"""Time a training step (forward, backward, AdamW) against stock PyTorch or PyG, on random graphs.

python benchmarks/step.py transformer --precision fp32 bf16
python benchmarks/step.py gcn --regions 17 100 360 1000
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from peers import SparseGCN, StockTransformer
from torch import Tensor, nn

from brain_decoding.features.connectivity import pearson
from brain_decoding.features.edges import Edges, select_edges
from brain_decoding.inference.hardware import has_cpu_bf16
from brain_decoding.modules.classifier import Classifier
from brain_decoding.networks.gcn import GCN
from brain_decoding.networks.transformer import GraphTransformer
from brain_decoding.pyg import import_pyg


def create_step_timer(
    model: nn.Module, inputs: tuple[Tensor, ...], precision: str
) -> Callable[[], float]:
    """Return a function that runs one training step, in bf16 if `precision` is `bf16`."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    labels = torch.arange(len(inputs[0])) % 7

    def time_step() -> float:
        """Run one step, and return its wall time in seconds."""
        start_time = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            if isinstance(model, Classifier):
                loss = model.compute_loss(*inputs, labels)
            else:
                loss = nn.functional.cross_entropy(model(*inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return time.perf_counter() - start_time

    return time_step


def create_cases(
    architecture: str, region_count: int, batch_size: int, include_compiled: bool
) -> dict[str, tuple[nn.Module, tuple[Tensor, ...]]]:
    """Return each implementation's model and inputs by name, with ours first."""
    graphs = pearson(torch.randn(batch_size, 100, region_count))
    if architecture == "gcn":
        dense_to_sparse = import_pyg().utils.dense_to_sparse
        nodes = torch.randn(batch_size, region_count, 41)
        adjacency = select_edges(graphs, Edges(share=0.1))
        return {
            "ours": (GCN(regions=region_count, features=41, classes=7), (nodes, adjacency)),
            "sparse PyG": (SparseGCN(41), (nodes, *dense_to_sparse(adjacency))),
        }
    network = GraphTransformer(regions=region_count, features=region_count, classes=7)
    models = {"ours": Classifier(network), "stock SDPA": StockTransformer(region_count)}
    if include_compiled:
        models["compiled SDPA"] = torch.compile(StockTransformer(region_count), dynamic=False)
    return {name: (model, (graphs, graphs)) for name, model in models.items()}


def main() -> None:
    """Print each implementation's graphs per second, and our speed-up over each baseline."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["transformer", "gcn"])
    parser.add_argument("--regions", type=int, nargs="+")
    parser.add_argument("--precision", nargs="+", choices=["fp32", "bf16"], default=["fp32"])
    parser.add_argument("--compiled", action="store_true", help="add a torch.compile baseline")
    parser.add_argument("--batch", type=int, help="batch size; default: 32, or 64 for the GCN")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    default_batch_size, default_region_count = (64, 360) if args.model == "gcn" else (32, 400)
    batch_size = args.batch or default_batch_size
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, batch {batch_size}")
    for region_count in args.regions or [default_region_count]:
        for precision in args.precision:
            cases = create_cases(args.model, region_count, batch_size, args.compiled)
            timers = {name: create_step_timer(*case, precision) for name, case in cases.items()}
            if precision == "bf16" and not has_cpu_bf16():
                print("No bf16 instructions: ours uses float32, like fit; baselines emulate bf16.")
                timers["ours"] = create_step_timer(*cases["ours"], "fp32")
            # Interleaved, so that changes in load affect all equally. Two rounds are warm-up.
            rounds = [[timer() for timer in timers.values()] for _ in range(args.rounds + 2)][2:]
            speeds = [batch_size / statistics.median(times) for times in zip(*rounds, strict=True)]
            cells = ", ".join(f"{n} {s:.1f}" for n, s in zip(timers, speeds, strict=True))
            ratios = ", ".join(f"{speeds[0] / speed:.2f}x" for speed in speeds[1:])
            print(f"{region_count} regions, {precision}: {cells} graphs/s; {ratios}", flush=True)


if __name__ == "__main__":
    main()
