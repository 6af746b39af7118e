"""Adapter for karateclub's node embeddings. It is optional and GPL-3, and imported only here."""

from __future__ import annotations

import inspect
import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from brain_decoding.errors import InputError, require

if TYPE_CHECKING:
    from brain_decoding.features.embeddings.config import Embedding


def check_estimator(embedding: Embedding) -> None:
    """Raise an `InputError` unless karateclub has `embedding.method` and accepts its `options`."""
    estimators = _load_estimators()
    require(
        embedding.method in estimators,
        f"`data.features.embedding.method` is {embedding.method}; "
        f"use one of {', '.join(estimators)}.",
    )
    accepted = inspect.signature(estimators[str(embedding.method)]).parameters
    require(
        set(embedding.options) <= set(accepted),
        f"`data.features.embedding.options` is {embedding.options}; "
        f"use only arguments of {embedding.method}: {', '.join(accepted)}.",
    )


def run_estimator(graph: Tensor, embedding: Embedding) -> Tensor:
    """Embed one graph with karateclub.

    Args:
        graph: Non-negative edge weights, (regions, regions).
        embedding: The method and its settings.

    Returns:
        (regions, method-dependent width). NaN and infinite values are replaced with 0.
    """
    import networkx
    from scipy.sparse import coo_matrix

    estimator = _load_estimators()[str(embedding.method)]
    is_connected = graph.sum(dim=1) > 0
    if not is_connected.any():  # several methods fail on a graph without edges
        return graph[:, :0]
    # Diff2Vec loops forever if a connected component is smaller than `diffusion_cover`.
    is_diff2vec = embedding.method == "diff2vec"
    is_included = is_connected if is_diff2vec else torch.ones_like(is_connected)
    weights = graph[is_included][:, is_included].double().numpy()
    # Build a new graph, because karateclub adds self loops in place.
    inputs = [networkx.from_numpy_array(weights)]
    arguments = _build_arguments(estimator, embedding, len(weights))
    if is_diff2vec:
        min_size = min(map(len, networkx.connected_components(inputs[0])))
        arguments["diffusion_cover"] = min(min_size, arguments.get("diffusion_cover", 80))
    if ".attributed." in estimator.__module__:
        inputs.append(coo_matrix(weights))  # adjacency rows serve as node attributes
    try:
        with _isolate_global_state(), _seed_eigensolvers(embedding.seed):
            model = estimator(**arguments)
            model.fit(*inputs)
            embedded = torch.from_numpy(np.array(model.get_embedding(), dtype=np.float32))
    except Exception as error:  # karateclub does not validate graphs and can raise any type
        raise InputError(
            f"karateclub's {estimator.__name__} fails on a graph of {len(graph)} regions "
            f"({type(error).__name__}: {error}); change `data.features.embedding`."
        ) from error
    vectors = graph.new_zeros(len(graph), embedded.shape[1])
    vectors[is_included] = embedded.nan_to_num(0, 0, 0)
    return vectors


@cache
def _load_estimators() -> dict[str, Any]:
    try:
        with _isolate_global_state():
            import karateclub
    except ImportError as error:
        raise InputError(
            f"`data.features.embedding.backend` is karateclub, but its import failed ({error}); "
            "install the karateclub extra (see docs/installation.md), or set it to native."
        ) from error
    return {
        name.lower(): member
        for name, member in inspect.getmembers(karateclub, inspect.isclass)
        # Exclude the meta method (NEU), which only refines another model.
        if ".node_embedding." in member.__module__ and ".meta." not in member.__module__
    }


def _build_arguments(estimator: Any, embedding: Embedding, region_count: int) -> dict[str, Any]:
    accepted = inspect.signature(estimator).parameters
    dimensions = embedding.dimensions
    if embedding.method == "walklets":
        dimensions = embedding.dimensions_per_scale
    elif "workers" not in accepted:  # only word2vec methods allow dimensions >= regions
        dimensions = max(1, min(dimensions, region_count - 2))
    if embedding.method == "glee":
        # GLEE returns one extra axis. All have equal norm, so truncation would be unstable.
        dimensions = min(embedding.dimensions - 1, dimensions)
    candidates: dict[str, Any] = {
        "dimensions": dimensions,
        "reduction_dimensions": min(64, region_count - 1),
        "p": embedding.p,
        "q": embedding.q,
        "walk_number": embedding.walk_number,
        "walk_length": embedding.walk_length,
        "seed": embedding.seed,
        "verbose": False,
        "workers": 1,  # results are nondeterministic with more workers
    }
    if window := embedding.window:
        candidates |= {"window_size": window, "order": window, "alphas": [1 / window] * window}
    return {key: value for key, value in candidates.items() if key in accepted} | embedding.options


def _seed_eigensolvers(fallback: int) -> AbstractContextManager[Any]:
    """Seed SciPy's eigensolvers, which karateclub leaves unseeded."""
    from unittest import mock

    create_rng = np.random.default_rng
    return mock.patch.object(
        np.random, "default_rng", lambda seed=None: create_rng(fallback if seed is None else seed)
    )


@contextmanager
def _isolate_global_state() -> Iterator[None]:
    """Restore the Python and NumPy random states that karateclub reseeds, and suppress warnings."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    logging.getLogger("gensim").setLevel(logging.ERROR)  # it warns about karateclub's defaults
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
