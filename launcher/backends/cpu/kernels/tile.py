"""The one tile generator: a few rows of activations times a panel of 32 columns, with the sums in registers.

Matrices, keys and values are all stored as panels: [step][column] words, so that a step is 128 consecutive bytes.
Activations are stored as [group][row] records, so that all of a tile's rows are at fixed offsets. A record holds 32
floats or 64 integers.

A CPU with short sums adds up each half of an int8 record in 16 bits. Two words for each half follow the record: what
the short sums start from, which cancels the weights' offset, and what to multiply them by as they are widened.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from launcher.backends.cpu.kernels.instructions import (
    CPU,
    F32,
    I16,
    I32,
    I64,
    Cpu,
    broadcast,
    like,
    multiply_add,
    prefetch_line,
    recast,
    short_pairs,
)
from launcher.backends.cpu.kernels.vector import WIDTH, data_of

ROWS = CPU.rows
STEP_BYTES = 4 * WIDTH
INTEGER_GROUP = 64
EXTRA_BYTES = 16
"""After a record, for short sums."""


@intrinsic
def tile(_: Any, inputs: Any, panel: Any, sums: Any, rows: Any, resume: Any, ahead: Any, pace: Any) -> Any:
    """Set sums[:rows] to inputs times panel, or with `resume`, which is for floats, go on adding to them.

    Each step also prefetches `pace` bytes from the address `ahead` on, so that memory works while we compute.
    """

    def emit(context: Any, b: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        arrays = [data_of(context, b, *pair) for pair in zip(signature.args[:3], arguments[:3], strict=True)]
        groups = b.extract_value(context.make_array(inputs)(context, b, arguments[0]).shape, 0)
        function = define_tile(b.module, CPU, panel.dtype.name, inputs.dtype.name)
        b.call(function, [*(b.bitcast(array, I32.as_pointer()) for array in arrays), groups, *arguments[3:]])

    return types.void(inputs, panel, sums, types.intp, types.boolean, types.intp, types.intp), emit


def define_tile(module: ir.Module, cpu: Cpu, weights: str, inputs: str) -> ir.Function:
    """An LLVM function with a loop for each number of rows. Its arguments are `tile`'s, with the count of groups."""
    name = f"mindlaunch.tile.{weights}.{inputs}"
    if name in module.globals:
        return module.globals[name]
    signature = ir.FunctionType(ir.VoidType(), [*[I32.as_pointer()] * 3, I64, I64, ir.IntType(1), I64, I64])
    function = ir.Function(module, signature, name)
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    entry, done = ir.IRBuilder(function.append_basic_block()), function.append_basic_block()
    ir.IRBuilder(done).ret_void()
    switch = entry.switch(function.args[4], done)
    for rows in range(1, cpu.rows + 1):
        b = ir.IRBuilder(function.append_basic_block())
        switch.add_case(I64(rows), b.block)
        _Tile(b, cpu, weights, inputs, rows).emit()
        b.branch(done)
    return function


def _load_here(b: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """A volatile load. LLVM would hoist and merge plain ones until the sums no longer fit in registers."""
    load = b.load(pointer, align=4)
    load.descr = lambda text: text.append(f"load volatile {load.type}, ptr {pointer.get_reference()}, align 4\n")
    return load


class _Tile:
    def __init__(self, b: ir.IRBuilder, cpu: Cpu, weights: str, inputs: str, rows: int) -> None:
        self.b, self.cpu, self.weights = b, cpu, weights
        self.inputs, self.panel, self.out, self.groups, _, self.resume, self.ahead, self.pace = b.function.args
        self.integers = weights in ("int8", "int32")
        instructions = {"float32": multiply_add, "uint16": cpu.bfloat16, "int32": cpu.int16, "int8": cpu.int8}
        self.multiply: Any = instructions[inputs]
        self.widened = inputs == "float32" and weights != "float32"
        self.steps = 32 if weights in ("float32", "int32") else 16
        self.short = inputs == "int8" and cpu.short_sums
        self.record = 32 if inputs in ("float32", "int32") else 16 + EXTRA_BYTES // 4 * self.short  # in words
        # The shorter side of the tile stays in registers beside the sums, while the longer one streams through two
        # more. Where those do not all fit, the panel's halves take turns.
        vectors = WIDTH // cpu.lanes
        self.width = WIDTH if rows * vectors + min(rows, vectors) + 2 <= cpu.registers else WIDTH // 2
        columns = range(0, self.width, cpu.lanes)
        places = sorted(product(range(rows), columns), key=lambda place: place[rows < len(columns)])
        self.floats = ir.VectorType(F32, cpu.lanes)
        register = ir.VectorType(I32, cpu.lanes) if self.integers else self.floats
        self.sums = {place: cgutils.alloca_once(b, register) for place in places}

    def emit(self) -> None:
        b = self.b
        with cgutils.for_range_slice(b, I64(0), I64(WIDTH), I64(self.width)) as (first_column, _):
            self._columns(b.gep(self.panel, [first_column]), b.gep(self.out, [first_column]))

    def _columns(self, panel: ir.Value, out: ir.Value) -> None:
        b = self.b
        results = {(row, column): self._vector_at(out, row * WIDTH + column, F32) for row, column in self.sums}
        for place, register in self.sums.items():
            zeros = ir.Constant(register.allocated_type, None)
            b.store(zeros if self.integers else b.select(self.resume, b.load(results[place], align=4), zeros), register)
        if self.short:
            with cgutils.for_range(b, b.mul(self.groups, I64(2))) as half:
                self._half_group(panel, half.index)
        else:
            with cgutils.for_range(b, self.groups) as group:
                self._steps(self._records(group.index), panel, group.index, self.steps)
        for place, register in self.sums.items():
            sums = b.load(register)
            b.store(b.sitofp(sums, self.floats) if self.integers else sums, results[place], align=4)

    def _half_group(self, panel: ir.Value, number: ir.Value) -> None:
        """Short sums take the registers, while the long ones wait."""
        b, count = self.b, self.steps // 2
        records, half = self._records(b.lshr(number, I64(1))), b.and_(number, I64(1))
        extras = b.gep(records, [b.add(I64(self.steps), b.mul(half, I64(2)))])
        waiting = {place: b.load(register) for place, register in self.sums.items()}
        for (row, _), register in self.sums.items():
            b.store(self._word(extras, row, 0), register)
        self._steps(b.gep(records, [b.mul(half, I64(count))]), panel, number, count)
        for (row, column), register in self.sums.items():
            b.store(short_pairs(b, waiting[row, column], b.load(register), self._word(extras, row, 1)), register)

    def _steps(self, records: ir.Value, panel: ir.Value, run: ir.Value, count: int) -> None:
        """One of the runs of `count` steps that a panel is made of."""
        b = self.b
        with cgutils.for_range(b, I64(count)) as step:
            inputs = b.gep(records, [b.mul(step.index, I64(1 + self.widened))])
            self._step(inputs, panel, b.add(b.mul(run, I64(count)), step.index))

    def _step(self, inputs: ir.Value, panel: ir.Value, number: ir.Value) -> None:
        b = self.b
        for offset in (I64(0), b.lshr(self.pace, I64(1))):
            prefetch_line(b, b.add(b.add(self.ahead, offset), b.mul(number, self.pace)))
        weights = b.gep(panel, [b.mul(number, I64(WIDTH))])
        for half in range(1 + self.widened):
            operands: dict[int, ir.Value] = {}
            words: dict[int, ir.Value] = {}
            for (row, column), register in self.sums.items():
                if column not in operands:
                    loaded = _load_here(b, self._vector_at(weights, column, I32))
                    operands[column] = self._widen(loaded, half) if self.widened else loaded
                if row not in words:
                    words[row] = self._word(inputs, row, half)
                b.store(self.multiply(b, b.load(register), operands[column], words[row]), register)

    def _widen(self, words: ir.Value, half: int) -> ir.Value:
        """The first or the second 16-bit float of each word."""
        b = self.b
        if self.weights == "uint16":
            return b.and_(words, like(words, -65536)) if half else b.shl(words, like(words, 16))
        bits = b.trunc(b.lshr(words, like(words, 16 * half)), ir.VectorType(I16, self.cpu.lanes))
        return b.fpext(recast(b, bits, ir.HalfType()), self.floats)

    def _records(self, group: ir.Value) -> ir.Value:
        return self.b.gep(self.inputs, [self.b.mul(group, I64(self.cpu.rows * self.record))])

    def _word(self, records: ir.Value, row: int, offset: int) -> ir.Value:
        word = _load_here(self.b, self.b.gep(records, [I64(row * self.record + offset)]))
        return broadcast(self.b, word, self.cpu.lanes)

    def _vector_at(self, words: ir.Value, offset: int, element: ir.Type) -> ir.Value:
        return self.b.bitcast(self.b.gep(words, [I64(offset)]), ir.VectorType(element, self.cpu.lanes).as_pointer())
