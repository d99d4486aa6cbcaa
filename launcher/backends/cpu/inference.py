"""The kernel-backed Cells of inference. Activations pass between them as NumPy arrays, in memory that is reused.

The busiest Cells are called without MindSpore's hooks, whose checks are a large cost to a small model.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from mindspore import Tensor
from numpy.typing import DTypeLike

from launcher.backends.cpu.fused import Projection
from launcher.backends.cpu.kernels.attention import AttentionScratch, attention
from launcher.backends.cpu.kernels.instructions import CPU
from launcher.backends.cpu.kernels.tile import ROWS
from launcher.backends.cpu.kernels.vector import WIDTH
from launcher.backends.cpu.matrix import (
    NARROW,
    Matrix,
    Workspace,
    column_rms,
    kernel_dtype,
    pad_rows,
    padded,
    using_threads,
)
from launcher.backends.cpu.plan import Dtypes, block_shape
from launcher.backends.cpu.weight_cache import WeightCache
from launcher.checkpoint.adapter import Merged
from launcher.checkpoint.weights import Lookup, Weights, dtype_named
from launcher.engine.batch import Batch, Span
from launcher.engine.blocks import BLOCK_SIZE, blocks_for
from launcher.models.layers import Activation, AttentionSpec
from launcher.models.spec import EMBEDDING, ModelSpec
from launcher.nn.cell import Cell, tensor

assert BLOCK_SIZE == WIDTH, "a block of the cache is one panel wide"
MAX_WINDOW = 2**30
"""Stands for no window. The kernel compares positions as 32-bit integers."""
CALIBRATION_SAMPLES, CALIBRATION_LENGTH = 4, 128


class Queries(NamedTuple):
    """The rows that attend, and their split into tiles."""

    rows: np.ndarray
    tiles: np.ndarray


class Step(NamedTuple):
    """What every layer needs to know about a batch."""

    arrays: tuple[np.ndarray, ...]
    """The `places`, `block_tables`, `rotations` and `cache` of AttentionInputs."""
    slots_per_layer: int
    scratch: tuple[np.ndarray, ...]
    all_queries: Queries
    logit_queries: Queries
    logit_rows: list[int]


class Embedding(Cell):
    """Rows are read from the checkpoint's file, so the table takes no memory."""

    def __init__(self, table: Lookup | np.ndarray, workspace: Workspace) -> None:
        super().__init__()
        self.table, self.workspace = table, workspace

    def construct(self, tokens: np.ndarray) -> np.ndarray:
        size = self.table.shape[1]
        x = self.workspace.scratch.rows("embedding", len(tokens), (padded(size),))
        x[:, :size], x[:, size:] = self.table[tokens], 0
        return x


class Linear(Cell):
    """In place of its matrix, it may be given a function that makes one from its first inputs."""

    def __init__(self, matrix: Matrix | Callable[[np.ndarray], Matrix], role: str) -> None:
        super().__init__()
        self.matrix, self.role = matrix, role

    def construct(self, x: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
        matrix = self.matrix
        if not isinstance(matrix, Matrix):
            matrix = self.matrix = matrix(x)
        if residual is not None:
            return matrix.apply(x, residual, add=True)
        return matrix.apply(x, matrix.workspace.scratch.rows((self.role, matrix.outputs), len(x), (matrix.outputs,)))

    __call__ = construct


class TensorLinear(Cell):
    """Takes the place of one reference Linear: Tensors in and out, with nothing fused."""

    def __init__(self, matrix: Matrix, outputs: int) -> None:
        super().__init__()
        self.matrix, self.outputs = matrix, outputs

    def construct(self, x: Tensor) -> Tensor:
        rows = pad_rows(x.asnumpy().reshape(-1, x.shape[-1]))
        with using_threads(self.matrix.workspace.threads):
            out = self.matrix.apply(rows, np.empty((len(rows), self.matrix.outputs), np.float32))
        return tensor(out[:, : self.outputs].reshape(*x.shape[:-1], self.outputs))


class Attention(Cell):
    def __init__(self, index: int, settings: tuple, width: int, workspace: Workspace) -> None:
        super().__init__()
        self.index, self.settings, self.row_shape, self.scratch = index, settings, (width,), workspace.scratch

    def construct(self, qkv: np.ndarray, step: Step, logit_rows_only: bool) -> np.ndarray:
        queries = step.logit_queries if logit_rows_only else step.all_queries
        out = self.scratch.rows("attention", len(queries.rows), self.row_shape)
        attention((qkv, *step.arrays, self.index * step.slots_per_layer, *self.settings), step.scratch, *queries, out)
        return out

    __call__ = construct


def calibration_batch(vocab_size: int) -> Batch:
    """Seeded random tokens. Low ids come more often, as they do in text, since BPE numbers tokens by frequency."""
    draws = np.random.default_rng(0).random((CALIBRATION_SAMPLES, CALIBRATION_LENGTH))
    samples, blocks = (vocab_size * draws**3).astype(int).tolist(), blocks_for(CALIBRATION_LENGTH)
    return Batch([Span(ids, 0, range(n * blocks, (n + 1) * blocks), len(ids)) for n, ids in enumerate(samples)])


class InferenceKernels:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights | Merged,
        dtypes: Dtypes,
        threads: int,
        weight_cache: WeightCache | None = None,
    ) -> None:
        self.spec, self.weights, self.dtypes = spec, weights, dtypes
        self._narrow = dtypes.compute == "bfloat16"
        is_fast = dtypes.storage == "int8" or (self._narrow and NARROW and dtypes.storage != "int4")
        self.free_rows = 2 * ROWS if is_fast else ROWS
        self._weight_cache, self.saved = weight_cache, weight_cache.load() if weight_cache else {}
        self.made: dict[str, tuple] = {}
        self.needs_calibration = False
        self.workspace = Workspace(threads)
        self._frequencies = spec.rope.frequencies(spec.head_dim)
        self._groups = block_shape(spec)[2]

    def embedding(self, reference: Cell) -> Embedding:
        return Embedding(self.weights.lookup(EMBEDDING), self.workspace)

    def linear(
        self,
        parts: Sequence[Projection],
        norm: np.ndarray | None = None,
        gated: bool = False,
        activation: Activation = "silu",
    ) -> Linear:
        name = parts[0].name

        def calibrate(x: np.ndarray) -> Matrix:
            x = x[:, : parts[0].weight.shape[1]]
            if norm is not None:
                with np.errstate(all="ignore"):
                    x = x / np.sqrt((x * x).mean(1, keepdims=True) + self.spec.norm_eps) * norm.astype(np.float32)
            return self._matrix(parts, norm, gated, column_rms(x))

        waits = self._storage(name) == "int4" and not self.saved
        self.needs_calibration |= waits
        return Linear(calibrate if waits else self._matrix(parts, norm, gated), role=name.rpartition(".")[2])

    def tensor_linear(self, part: Projection) -> TensorLinear:
        """It is not calibrated, since the calibration tokens may never reach it."""
        return TensorLinear(self._matrix([part]), self.weights.shapes[part.weight_name or f"{part.name}.weight"][0])

    def finish(self, run_layers: Callable[[np.ndarray, Step], object]) -> None:
        """Call once the network is built. One pass quantizes each int4 matrix in turn, as its inputs reach it."""
        if self.needs_calibration:
            batch = calibration_batch(self.spec.vocab_size)
            run_layers(batch.tokens, self.prepare(batch, None))
        if self._weight_cache and self.made:
            self._weight_cache.save(self.saved | self.made)

    def attention(self, index: int, spec: AttentionSpec, qk_norms: np.ndarray) -> Attention:
        gains = self.workspace.arena.zeros(qk_norms.shape, np.float32)
        gains[:] = qk_norms
        window = min(spec.window or MAX_WINDOW, MAX_WINDOW)
        settings = (gains, self.spec.norm_eps, spec.head_dim, spec.heads, spec.kv_heads, window)
        return Attention(index, settings, padded(spec.heads * spec.head_dim), self.workspace)

    def add_unfused_block(self, x: np.ndarray, block: Callable[[Tensor], Tensor]) -> np.ndarray:
        size = self.spec.hidden_size
        x[:, :size] += block(tensor(x[:, :size].copy())).asnumpy()
        return x

    def new_cache(self, blocks: int) -> np.ndarray:
        """The KV cache of every layer."""
        return self.workspace.arena.zeros((blocks, *block_shape(self.spec)), self._cache_dtype)

    def prepare(self, batch: Batch, cache: np.ndarray | None, positions: np.ndarray | None = None) -> Step:
        """Without a cache, the layers take turns in a temporary one. `positions` replaces the batch's for rope."""
        spans, counts = batch.spans, [len(span.tokens) for span in batch.spans]
        tables = np.zeros((len(spans), max(len(span.block_table) for span in spans)), np.int64)
        for table, span in zip(tables, spans, strict=True):
            table[: len(span.block_table)] = span.block_table
        slots_per_layer = 0 if cache is None else self.spec.kv_heads
        if cache is None:
            shape = (self.spec.kv_heads, *block_shape(self.spec)[1:])
            cache = self.workspace.scratch.rows("cache", int(tables.max()) + 1, shape, self._cache_dtype)

        rotations = self.workspace.scratch.rows("rotations", len(batch.tokens), (2, self._groups // 2 * WIDTH))
        half, positions = len(self._frequencies), batch.positions if positions is None else positions
        rotations[:, 0, :half], rotations[:, 1, :half] = self.spec.rope.rotations(positions, self._frequencies)
        places = np.stack([batch.positions, np.repeat(np.arange(len(spans)), counts)], 1)
        return Step(
            (places, tables, rotations, cache),
            slots_per_layer,
            tuple(self._attention_scratch(tables.shape[1])),
            self._queries(np.arange(len(batch.tokens)), counts),
            self._queries(batch.logit_rows, [span.logit_rows for span in spans]),
            batch.logit_rows.tolist(),
        )

    def _storage(self, name: str) -> str:
        """Errors in the output matrix go straight into the logits, so it keeps eight bits."""
        return "int8" if self.dtypes.storage == "int4" and name == "lm_head" else self.dtypes.storage

    def _matrix(
        self,
        parts: Sequence[Projection],
        norm: np.ndarray | None = None,
        gated: bool = False,
        input_rms: np.ndarray | None = None,
    ) -> Matrix:
        name = parts[0].name
        key = name if norm is None else f"{name} after its norm"
        if key in self.saved:
            return Matrix.restore(self.saved[key], self.workspace)
        matrix = Matrix(
            [part.weight for part in parts],
            self._storage(name),
            self.workspace,
            name=name,
            narrow=self._narrow,
            biases=[part.bias for part in parts if part.bias is not None],
            norm=None if norm is None else (norm, self.spec.norm_eps),
            gated=gated,
            input_rms=input_rms,
        )
        self.made[key] = matrix.state
        return matrix

    @property
    def _cache_dtype(self) -> np.dtype:
        return kernel_dtype(dtype_named(self.dtypes.compute))

    def _queries(self, rows: np.ndarray, counts: list[int]) -> Queries:
        tiles, end = [], 0
        for count in counts:
            start, end = end, end + count * self.spec.heads // self.spec.kv_heads
            tiles += [(first, min(ROWS, end - first)) for first in range(start, end, ROWS)]
        return Queries(rows, np.array(tiles, np.int64).reshape(-1, 2))

    def _attention_scratch(self, blocks: int) -> AttentionScratch:
        threads, activations = self.workspace.threads, np.uint16 if self._narrow and CPU.bfloat16 else np.float32

        def tiles(role: str, count: int, dtype: DTypeLike = np.float32) -> np.ndarray:
            flat = self.workspace.scratch.rows(role, threads * count, (ROWS, WIDTH), dtype)
            return flat.reshape(threads, count, ROWS, WIDTH)

        return AttentionScratch(
            queries=tiles("queries", self._groups, activations),
            scores=tiles("scores", blocks),
            weights=tiles("weights", blocks, activations),
            outputs=tiles("outputs", self._groups),
            totals=self.workspace.scratch.rows("totals", threads, (WIDTH,)),
        )
