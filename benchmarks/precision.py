"""Compare a network's cross-validated accuracy after training in float32 and in bf16.

    python benchmarks/precision.py DATA/nimh/scans.csv --epochs 6

Both precisions use the same seed, and hence the same initial weights, batches and dropout masks. On
a CPU without bf16 instructions, they are emulated: bf16 inputs, float32 accumulation, bf16 outputs.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from estimator import load_manifest
from torch.utils._python_dispatch import TorchDispatchMode

from brain_decoding import BrainClassifier
from brain_decoding.inference import hardware

MATMUL_OPS = {getattr(torch.ops.aten, name) for name in ("mm", "addmm", "bmm", "baddbmm")}


class Bf16Emulation(TorchDispatchMode):
    """Computes bf16 matrix products in float32. torch's emulation is equal but ten times slower."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        """Upcast the operands of a bf16 product, and round its result to bf16."""
        kwargs = dict(kwargs or {})
        if operator.overloadpacket not in MATMUL_OPS or args[0].dtype != torch.bfloat16:
            return operator(*args, **kwargs)
        out = kwargs.pop("out", None)  # a bf16 buffer cannot receive the float32 product
        product = operator.overloadpacket(*(operand.float() for operand in args), **kwargs)
        return product.bfloat16() if out is None else out.resize_(product.shape).copy_(product)


def main() -> None:
    """Print the accuracy and log loss of each precision over the manifest's folds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--config", default="transformer")
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--precisions", nargs="+", default=["32-true", "bf16-mixed"])
    args = parser.parse_args()
    samples, manifest = load_manifest(args.manifest)
    labels, subjects = manifest["label"].to_numpy(str), manifest["subject"].to_numpy(str)
    for precision in args.precisions:
        settings = {"trainer.precision": precision, "trainer.max_epochs": args.epochs}
        model, is_correct, losses = BrainClassifier(args.config, settings), [], []
        for fold in sorted(set(manifest["fold"])):
            train, test = map(np.flatnonzero, (manifest["fold"] != fold, manifest["fold"] == fold))
            with ExitStack() as stack:
                if precision != "32-true" and not hardware.has_cpu_bf16():
                    stack.enter_context(patch.object(hardware, "has_cpu_bf16", lambda: True))
                    stack.enter_context(Bf16Emulation())
                model.fit([samples[i] for i in train], labels[train], subjects[train])
            probabilities = model.predict_proba([samples[i] for i in test])
            is_correct += list(model.classes_[probabilities.argmax(axis=1)] == labels[test])
            losses += list(-np.log(probabilities[labels[test][:, None] == model.classes_]))
        print(f"{precision}: accuracy {np.mean(is_correct):.3f}, log loss {np.mean(losses):.4f}")


if __name__ == "__main__":
    main()
