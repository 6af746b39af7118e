"""Progress bars for long computations."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def create_progress_bar(description: str, total: int | None, **options: Any) -> "tqdm":
    """Create a transient bar on stderr, disabled unless that is a terminal.

    Args:
        description: The bar's label.
        total: Number of steps, if known.
        **options: Further arguments of `tqdm`.
    """
    from tqdm import tqdm

    defaults = {"leave": False, "delay": 1, "dynamic_ncols": True}
    return tqdm(desc=description, total=total, disable=None, **defaults | options)
