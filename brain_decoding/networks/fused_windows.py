"""BolT's fused-window attention, for all windows at once.

Tokens are the frames of a series followed by one class token per window. They are projected once,
and precomputed indices arrange the projections into windows.
"""

import torch
from torch import Tensor, nn

from brain_decoding.networks.dropout import Dropout
from brain_decoding.networks.dropout_attention import compute_attention

BIAS_STD = 0.02


class FusedWindowAttention(nn.Module):
    """Attention within overlapping windows, whose outputs are averaged per frame.

    A window's queries are its class token and its frames. Its keys are those and `fringe` more
    frames on either side, as far as the series has them.

    Args:
        window_frames: The frame indices of each window, (windows, length). They cover the series.
        fringe: Number of additional key frames on each side of a window.
        width: Size of a token.
        heads: Number of attention heads.
        head_width: Size of each head.
        dropout: Dropout rate on the attention weights.
        updates_frames: If false, only class tokens are queries.

    Attributes:
        offset_bias: The bias between frames, by key index minus query index, in ascending order.
        class_query_bias: The class token's bias for itself, and then for each key frame.
        class_key_bias: Each query frame's bias for the class token.
    """

    def __init__(
        self,
        window_frames: Tensor,
        fringe: int,
        width: int,
        heads: int,
        head_width: int,
        dropout: float,
        updates_frames: bool,
    ) -> None:
        super().__init__()
        (window_count, length), frame_count = window_frames.shape, int(window_frames.max()) + 1
        self.heads, self.dropout = heads, Dropout(dropout)
        self.query = nn.Linear(width, heads * head_width)
        self.key = nn.Linear(width, heads * head_width)
        self.value = nn.Linear(width, heads * head_width)
        self.merge = nn.Linear(heads * head_width, width)
        self.offset_bias, self.class_query_bias, self.class_key_bias = (
            nn.Parameter(BIAS_STD * torch.randn(row_count, heads))
            for row_count in (2 * (length + fringe) - 1, 1 + length + 2 * fringe, length)
        )

        self.first_query = 0 if updates_frames else frame_count
        query_count, token_count = 1 + length * updates_frames, frame_count + window_count
        class_tokens = torch.arange(frame_count, token_count)[:, None]
        queries = torch.cat([class_tokens, window_frames], dim=1)[:, :query_count].flatten()
        key_frames = window_frames[:, :1] + torch.arange(-fringe, length + fringe)
        is_outside = (key_frames < 0) | (key_frames >= frame_count)
        # The index `token_count` marks a key that does not exist.
        keys = torch.cat([class_tokens, key_frames.masked_fill(is_outside, token_count)], dim=1)
        window_rows, excluded_row = _index_bias_rows(length, fringe)
        bias_rows = window_rows[:query_count].where(keys[:, None] < token_count, excluded_row)
        # Copying a window's keys costs about as much as `head_width` more queries would. If the
        # windows span most of the series, it is cheaper to score every token and mask the others.
        self.shares_keys = query_count * token_count <= (query_count + head_width) * keys.shape[1]
        if self.shares_keys:
            dense_rows = torch.full((window_count, query_count, token_count + 1), excluded_row)
            dense_rows.scatter_(2, keys[:, None].expand_as(bias_rows), bias_rows)
            bias_rows = dense_rows[..., :token_count].flatten(0, 1)[None]
        self.query_indices = nn.Buffer(queries - self.first_query, persistent=False)
        self.key_indices = nn.Buffer(keys.flatten() % token_count, persistent=False)
        self.bias_rows = nn.Buffer(bias_rows, persistent=False)  # (groups, queries, keys)
        self.window_counts = nn.Buffer(self.query_indices.bincount()[:, None], persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map `tokens` (batch, tokens, width) to the updates of those from `first_query` on."""
        queries = self._split_heads(self.query(tokens[:, self.first_query :]))
        keys, values = self._split_heads(self.key(tokens)), self._split_heads(self.value(tokens))
        if not self.shares_keys:
            keys, values = (part.index_select(2, self.key_indices) for part in (keys, values))
        window_queries = queries.index_select(2, self.query_indices)
        shape = len(tokens), self.heads * len(self.bias_rows), -1, queries.shape[-1]
        attended = compute_attention(
            window_queries.view(shape),
            keys.view(shape),
            values.view(shape),
            self.dropout,
            self._compute_bias(),
        ).reshape_as(window_queries)
        sums = attended.new_zeros(queries.shape).index_add_(2, self.query_indices, attended)
        return self.merge((sums / self.window_counts).transpose(1, 2).flatten(2))

    def _split_heads(self, projected: Tensor) -> Tensor:
        """Return (batch, heads, tokens, head width)."""
        return projected.unflatten(-1, (self.heads, -1)).transpose(1, 2).contiguous()

    def _compute_bias(self) -> Tensor:
        """Return (1, heads * groups, queries, keys). A group is the queries that share keys."""
        excluded = self.offset_bias.new_full((1, self.heads), -torch.inf)
        table = torch.cat([self.offset_bias, self.class_query_bias, self.class_key_bias, excluded])
        bias = table.index_select(0, self.bias_rows.flatten()).T.contiguous()
        return bias.view(1, -1, *self.bias_rows.shape[1:])


def _index_bias_rows(length: int, fringe: int) -> tuple[Tensor, int]:
    """Return the bias table's row for a window's (queries, keys), and that of an excluded key."""
    key_count, offset_count = length + 2 * fringe, 2 * (length + fringe) - 1
    rows = torch.empty(1 + length, 1 + key_count, dtype=torch.int64)
    rows[1:, 1:] = torch.arange(key_count) - torch.arange(length)[:, None] + length - 1
    rows[0] = offset_count + torch.arange(1 + key_count)
    rows[1:, 0] = offset_count + 1 + key_count + torch.arange(length)
    return rows, int(rows.max()) + 1
