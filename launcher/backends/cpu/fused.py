"""The operator set of Numba kernels. Activations pass between its Cells as NumPy arrays, in memory that is reused.

The busiest Cells are called without MindSpore's hooks and mode checks, which cost a small model dearly.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
from mindspore import nn
from numpy.typing import DTypeLike

from launcher.backends.cpu.decoder import Projection
from launcher.backends.cpu.kernels.attention import Room, attention
from launcher.backends.cpu.kernels.instructions import CPU
from launcher.backends.cpu.kernels.tile import ROWS
from launcher.backends.cpu.kernels.vector import WIDTH
from launcher.backends.cpu.matrix import NARROW, Matrix, Workspace, padded, stand_in
from launcher.backends.cpu.plan import block_shape
from launcher.engine.batch import Batch
from launcher.engine.blocks import BLOCK_SIZE
from launcher.models.spec import ModelSpec

assert BLOCK_SIZE == WIDTH, "a block of the cache is one panel wide"


class Askers(NamedTuple):
    """The tokens that attend, and their split into tiles."""

    tokens: np.ndarray
    tiles: np.ndarray


class Step(NamedTuple):
    places: np.ndarray
    tables: np.ndarray
    rotations: np.ndarray
    room: tuple[np.ndarray, ...]
    everyone: Askers
    wanted: Askers


class Embedding(nn.Cell):
    """Rows come straight from the mapped checkpoint, so the table takes no memory of its own."""

    def __init__(self, table: np.ndarray, workspace: Workspace) -> None:
        super().__init__()
        self.table, self.workspace = table, workspace

    def construct(self, tokens: np.ndarray) -> np.ndarray:
        size = self.table.shape[1]
        x = self.workspace.scratch.rows("embedding", len(tokens), (padded(size),))
        x[:, :size], x[:, size:] = self.table[tokens], 0
        return x


class Linear(nn.Cell):
    def __init__(self, matrix: Matrix, role: str) -> None:
        super().__init__()
        self.matrix, self.role = matrix, role

    def construct(self, x: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
        matrix = self.matrix
        if residual is not None:
            return matrix.apply(x, residual, add=True)
        return matrix.apply(x, matrix.workspace.scratch.rows(self.role, len(x), (matrix.outputs,)))

    __call__ = construct


class Attention(nn.Cell):
    def __init__(self, operators: "FusedOperators", layer: int, gains: np.ndarray) -> None:
        super().__init__()
        spec, self.scratch = operators.spec, operators.workspace.scratch
        window = min(spec.windows[layer] or spec.context_length, spec.context_length)
        heads = (spec.head_dim, spec.heads, spec.kv_heads)
        self.fixed = (gains, operators.cache, spec.norm_eps, *heads, layer * spec.kv_heads, window)
        self.row_shape = (padded(spec.heads * spec.head_dim),)

    def construct(self, qkv: np.ndarray, step: Step, wanted_only: bool) -> np.ndarray:
        askers = step.wanted if wanted_only else step.everyone
        out = self.scratch.rows("attention", len(askers.tokens), self.row_shape)
        attention((qkv, step.places, step.tables, step.rotations, *self.fixed), step.room, *askers, out)
        return out

    __call__ = construct


class FusedOperators:
    def __init__(self, spec: ModelSpec, blocks: int, weights: str, cache: np.dtype, threads: int) -> None:
        """`weights` is the type that matrices are kept in, and `cache` that of keys, values and the arithmetic."""
        self.spec, self._weights = spec, weights
        self._narrow = cache.name == "bfloat16"
        self.free_rows = 2 * ROWS if (self._narrow and NARROW) or weights == "int8" else ROWS
        self.workspace = Workspace(threads)
        self._limit_threads()  # packing the weights runs on them too
        self._frequencies = spec.rope.frequencies(spec.head_dim)
        self.cache = self.workspace.arena.zeros((blocks, *block_shape(spec)), stand_in(cache))
        self._groups = self.cache.shape[3]

    def embedding(self, table: np.ndarray) -> Embedding:
        return Embedding(table, self.workspace)

    def linear(self, parts: Sequence[Projection], norm: np.ndarray | None = None, gated: bool = False) -> Linear:
        biases = [part.bias for part in parts if part.bias is not None]
        matrix = Matrix(
            [part.weight for part in parts],
            self._weights,
            self.workspace,
            narrow=self._narrow,
            biases=biases,
            norm=None if norm is None else (norm, self.spec.norm_eps),
            gated=gated,
        )
        return Linear(matrix, role=parts[0].name.rpartition(".")[2])

    def attention(self, layer: int, q_norm: np.ndarray | None, k_norm: np.ndarray | None) -> Attention:
        gains = self.workspace.arena.zeros((2, 0 if q_norm is None else len(q_norm)), np.float32)
        if q_norm is not None:
            gains[0], gains[1] = q_norm, k_norm
        return Attention(self, layer, gains)

    def _limit_threads(self) -> None:
        """Numba keeps the count for each calling thread, and another model may have changed it."""
        numba.set_num_threads(min(self.workspace.threads, numba.config.NUMBA_NUM_THREADS))

    def prepare(self, batch: Batch) -> Step:
        self._limit_threads()
        spans, counts = batch.spans, [len(span.tokens) for span in batch.spans]
        tables = np.zeros((len(spans), max(len(span.block_table) for span in spans)), np.int64)
        for table, span in zip(tables, spans, strict=True):
            table[: len(span.block_table)] = span.block_table
        rotations = self.workspace.scratch.rows("rotations", len(batch.tokens), (2, self._groups // 2 * WIDTH))
        half = len(self._frequencies)
        rotations[:, 0, :half], rotations[:, 1, :half] = self.spec.rope.rotations(batch.positions, self._frequencies)
        return Step(
            np.stack([batch.positions, np.repeat(np.arange(len(spans)), counts)], 1),
            tables,
            rotations,
            tuple(self._room(tables.shape[1])),
            self._askers(np.arange(len(batch.tokens)), counts),
            self._askers(batch.logit_rows, [span.logit_rows for span in spans]),
        )

    def _askers(self, tokens: np.ndarray, counts: list[int]) -> Askers:
        tiles, end = [], 0
        for count in counts:
            start, end = end, end + count * self.spec.heads // self.spec.kv_heads
            tiles += [(first, min(ROWS, end - first)) for first in range(start, end, ROWS)]
        return Askers(tokens, np.array(tiles, np.int64).reshape(-1, 2))

    def _room(self, blocks: int) -> Room:
        threads, activations = self.workspace.threads, np.uint16 if self._narrow and CPU.bfloat16 else np.float32

        def tiles(role: str, count: int, dtype: DTypeLike = np.float32) -> np.ndarray:
            flat = self.workspace.scratch.rows(role, threads * count, (ROWS, WIDTH), dtype)
            return flat.reshape(threads, count, ROWS, WIDTH)

        return Room(
            queries=tiles("queries", self._groups, activations),
            scores=tiles("scores", blocks),
            weights=tiles("weights", blocks, activations),
            mixed=tiles("mixed", self._groups),
            totals=self.workspace.scratch.rows("totals", threads, (WIDTH,)),
        )
