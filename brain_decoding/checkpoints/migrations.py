"""Upgrade what earlier releases stored. No other module knows about an earlier format.

Files are converted in memory as they are loaded, and never rewritten. To add a format, raise
`FORMAT_VERSION`, add a step to each of the two tables below, and add fixtures that it wrote.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from brain_decoding.checkpoints.description import FORMAT_VERSION, compute_source_digest
from brain_decoding.data.identities import IdentitySet
from brain_decoding.errors import require
from brain_decoding.modules.optimizers import group_parameters
from brain_decoding.storage.settings import compute_config_digests

type Contents = dict[str, Any]

FORMAT_1_BUFFER_NAMES = {
    "whitening": "tangent_whitening",
    "shuffle": "region_permutation",
    "centre": "descriptor_mean",
    "gain": "descriptor_scale",
    **{
        f"{part}_{old}": f"{part}_nuisance_{new}"
        for part in ("connectivity", "spectrum", "descriptors")
        for old, new in (("spots", "directions"), ("level", "mean"))
    },
}


def migrate_description(path: Path, description: Contents) -> Contents:
    """Return the contents of the run.json at `path` in the current format."""
    for version in range(_get_format_version(path, description), FORMAT_VERSION):
        description = DESCRIPTION_STEPS[version](description)
    return description


def migrate_checkpoint(path: Path, checkpoint: Contents) -> Contents:
    """Return the contents of the checkpoint at `path` in the current format."""
    for version in range(_get_format_version(path, checkpoint["brain_decoding"]), FORMAT_VERSION):
        checkpoint = CHECKPOINT_STEPS[version](checkpoint)
    return checkpoint


def migrate_optimizer_states(checkpoint: Contents, module: nn.Module) -> None:
    """Split, in place, format 1's one parameter group of attention alphas and other scalars.

    Only the live `module` shows which is which, so this is called when training resumes.
    """
    groups = group_parameters(module)
    for state in checkpoint.get("optimizer_states", ()):
        if (
            groups[2]
            and groups[3]
            and state
            and len(state["param_groups"]) < sum(map(bool, groups))
        ):
            merged = state["param_groups"].pop()
            scalars = [
                each for each in module.parameters() if each.requires_grad and each.ndim == 0
            ]
            indices = dict(zip(scalars, merged["params"], strict=True))
            state["param_groups"] += [
                merged | {"params": [*map(indices.get, g)]} for g in groups[2:]
            ]


def _get_format_version(path: Path, description: Contents) -> int:
    version = description["format"]
    require(
        1 <= version <= FORMAT_VERSION,
        f"{path}: found format {version}, and this release reads 1 to {FORMAT_VERSION}. "
        "Upgrade brain_decoding.",
    )
    return version


def _migrate_description_from_1(description: Contents) -> Contents:
    settings = description["settings"]
    data = settings["data"]
    # Runs of 0.1.0 lack these options, and did none of it. No run grouped by family.
    data = data | {
        "read": {"censor": False, "resample": False} | data["read"],
        "features": {"length_blind": False} | data["features"],
        "split": data["split"] | {"group": "subject"},
        "target_type": "classification",
    }
    if data["control"]["kind"] == "permutation":
        data["control"] = data["control"] | {"exchange": "subjects"}
    model = settings["model"]
    model_args = model["init_args"] | {
        "network": _migrate_network_from_1(model["init_args"]["network"])
    }
    return {
        "format": 2,
        "run_id": "",
        "source_name": data["source"],
        "config_digests": compute_config_digests(description["config_files"]),
        "source_digest": compute_source_digest(data["source"]),
        "redacted_keys": [],
        "settings": settings | {"data": data, "model": model | {"init_args": model_args}},
    }


def _migrate_network_from_1(network: Contents) -> Contents:
    """Drop the `kipf` options that 0.1.0 accepted and ignored: all of `GCNConv`'s but `bias`."""
    arguments = network.get("init_args", {})
    options = arguments.get("convolution_options")
    if arguments.get("convolution") != "kipf" or not options:
        return network
    applied = {key: value for key, value in options.items() if key == "bias"}
    return network | {"init_args": arguments | {"convolution_options": applied}}


def _migrate_checkpoint_from_1(checkpoint: Contents) -> Contents:
    record, callbacks = checkpoint["BrainDataModule"], dict(checkpoint["callbacks"])
    scores = dict(callbacks.pop("KeepBestAndLast"))
    scores["stale_epoch_count"] = scores.pop("epochs_without_gain")
    # The control and the simulator were recorded only in the wording of the origin.
    origin, control = record["origin"], checkpoint["brain_decoding"]["settings"]["data"]["control"]
    if control["kind"]:
        origin = origin.removeprefix("simulated noise in place of ")
        origin = origin.removesuffix(" with permuted labels")
    source = {"name": "", "is_from_simulator": origin == "simulated", "control": control["kind"]}
    description = _migrate_description_from_1(checkpoint["brain_decoding"])
    return checkpoint | {
        "brain_decoding": description | {"source_name": origin},
        "BrainDataModule": _migrate_data_state_from_1(record) | {"source": source},
        "network": _migrate_network_from_1(checkpoint["network"]),
        "callbacks": callbacks | {"CheckpointCallback": scores},
    }


def _migrate_data_state_from_1(record: Contents) -> Contents:
    splits, subjects, digests, borrowed = (
        np.array(json.loads(record[key]), str)
        for key in ("sides", "subjects", "digests", "borrowed")
    )

    def hash_identities(split_names: list[str], others: Any = ()) -> Contents:
        is_member = np.isin(splits, split_names)
        identifiers = [*subjects[is_member], *digests[is_member], *others]
        return vars(IdentitySet.from_identifiers(identifiers, record["fingerprint"]))

    featurizer = record["featurizer"]
    buffers = {FORMAT_1_BUFFER_NAMES.get(k, k): v for k, v in featurizer["fitted"].items()}
    return {
        **{key: record[key] for key in ("fingerprint", "window", "window_step", "split_by")},
        **{key: record.get(key) for key in ("repetition_time", "measure")},
        "target_spec": {"classes": record["classes"]},
        "space": {
            "size": record["regions"],
            "names": record["region_names"],
            "atlas": record.get("atlas"),
        },
        "pipeline": {
            "config": featurizer["recipe"],
            "kind": featurizer["kind"],
            "flattens_spectrum": featurizer.get("flattened", False),
            "buffers": buffers,
        },
        "group_column": {"name": "subject"},
        "splits": " ".join(splits),
        "digests": " ".join(digests),
        "seen": [hash_identities(["train", "pretrain", "val"], borrowed)],
        "tested": hash_identities(["test"]),
        "is_detrended": record.get("detrended"),
        "has_inferred_groups": str(subjects[0]).startswith("look-alike scans"),
        "matcher": {},
        "excluded_counts": {},
        "novelty": None,
    }


DESCRIPTION_STEPS = {1: _migrate_description_from_1}
CHECKPOINT_STEPS = {1: _migrate_checkpoint_from_1}
