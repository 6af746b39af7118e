"""Configuration of node embeddings."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from brain_decoding.errors import require
from brain_decoding.features.embeddings.karateclub_backend import check_estimator

Backend = Literal["native", "karateclub"]
NATIVE_METHODS = ("netmf", "randne", "node2vec", "walklets")


@dataclass(frozen=True)
class Embedding:
    """Options for embedding the regions of a graph as vectors.

    Args:
        method: netmf, randne, node2vec or walklets; with the karateclub back end, also any of its
            other node embeddings. Null disables the embedding.
        backend: Implementation to use. The native one is much faster.
        dimensions: Output width, independent of the method and the number of regions.
        align: Rotate each embedding towards a fixed anchor, so that axes are comparable between
            samples. RandNE is already aligned and is not rotated.
        window: Context window size, in steps. Null selects the method's default: 2 for NetMF and
            RandNE, 5 for Node2Vec, 4 for Walklets.
        p: Node2Vec's return parameter. Values below 1 favour returning to the previous region.
        q: Node2Vec's in-out parameter. Values below 1 favour moving outwards.
        walk_number: Number of walks per region, for methods that sample walks.
        walk_length: Number of regions per walk.
        steps: Number of optimization steps of the native Node2Vec and Walklets.
        seed: Seed for projections, walks, initialization and the anchor; shared by all samples.
        options: Additional arguments for the karateclub class, such as {epochs: 5}.
    """

    method: str | None = None
    backend: Backend = "native"
    dimensions: int = 32
    align: bool = True
    window: int | None = None
    p: float = 1.0
    q: float = 1.0
    walk_number: int = 10
    walk_length: int = 80
    steps: int = 25
    seed: int = 42
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.method is not None:
            object.__setattr__(self, "method", self.method.lower())  # accept e.g. "NetMF"
        self._check_option("backend", self.backend in get_args(Backend), "native or karateclub")
        for option in ("dimensions", "walk_number", "steps"):
            self._check_option(option, getattr(self, option) >= 1, "1 or more")
        for option in ("p", "q"):
            self._check_option(option, 0 < getattr(self, option) < math.inf, "a number above 0")
        self._check_option("window", self.window is None or self.window >= 1, "1 or more, or null")
        expected = f"more than the window size of {self.window_size}"
        self._check_option("walk_length", self.walk_length > self.window_size, expected)
        self._check_option("seed", 0 <= self.seed < 2**32, "an integer from 0 to 2**32 - 1")
        if self.backend == "native":
            self._check_option(
                "method",
                self.method in (None, *NATIVE_METHODS),
                f"one of {', '.join(NATIVE_METHODS)}, "
                "or set `data.features.embedding.backend` to karateclub for other methods",
            )
            self._check_option("options", not self.options, "them only with backend karateclub")
        elif self.method is not None:
            check_estimator(self)

    @property
    def window_size(self) -> int:
        """The value of `window`, or the method's default if it is None."""
        return self.window or {"node2vec": 5, "walklets": 4}.get(self.method or "", 2)

    @property
    def dimensions_per_scale(self) -> int:
        """The width of each Walklets scale. There is one scale per step of the window."""
        return math.ceil(self.dimensions / self.window_size)

    def _check_option(self, option: str, is_valid: bool, expected: str) -> None:
        value = getattr(self, option)
        require(is_valid, f"`data.features.embedding.{option}` is {value}; use {expected}.")
