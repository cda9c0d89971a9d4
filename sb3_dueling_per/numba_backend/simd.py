"""The inner loops that LLVM does not vectorize well by itself, written in vector instructions. None checks bounds."""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

_FEATURES = vars(config)["CPU_FEATURES"]  # set if Numba was told to compile for another processor
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
# Floats per vector, and rows per tile: two vectors for each row must stay in registers.
LANES, ROWS = (16, 8) if "+avx512f" in _FEATURES else (8, 6)
PANEL_WIDTH = 2 * LANES
BLOCK_SIZE = 8  # rows and columns of `transpose_block`

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


def _define_intrinsic(emit: Callable[..., None]) -> Any:
    """Make `emit(builder, *values)` a Numba function. `emit` receives each array as a pointer to its data."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else context.cast(builder, value, kind, types.int64)
            for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True)
        ]
        emit(builder, *values)

    def infer_signature(_context: Any, *arguments: Any) -> Any:
        return types.void(types.StarArgTuple.from_types(arguments)), generate_code

    return intrinsic(infer_signature)


def _offset_pointer(builder: Any, pointer: Any, *offsets: Any) -> Any:
    for offset in offsets:
        pointer = builder.gep(pointer, [_INT64(offset) if isinstance(offset, int) else offset])
    return pointer


def _load_value(builder: Any, pointer: Any, *offsets: Any) -> Any:
    return builder.load(_offset_pointer(builder, pointer, *offsets))


def _load_vector(builder: Any, pointer: Any, *offsets: Any, length: int = LANES) -> Any:
    vector_type = ir.VectorType(ir.FloatType(), length)
    return builder.load(builder.bitcast(_offset_pointer(builder, pointer, *offsets), vector_type.as_pointer()), align=4)


def _store_vector(builder: Any, vector: Any, pointer: Any, *offsets: Any) -> None:
    target = builder.bitcast(_offset_pointer(builder, pointer, *offsets), vector.type.as_pointer())
    builder.store(vector, target, align=4)


def _shuffle_vectors(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(indices))(indices))


@_define_intrinsic
def multiply_tile(builder: Any, *values: Any) -> None:
    """Multiply `ROWS` rows by the one or two vectors that cover `span` columns of a panel. The sums stay in registers.

    For `r < row_count`, the vector at `out[out_rows[r] + out_columns[n]]` becomes the sum over `k < depth` of
    `a[rows[r] + columns[k]] * panel[k, n:]`, plus its own value if `accumulates`, or else plus `bias[n:]`.
    """
    *arguments, span, accumulates = values
    with builder.if_else(builder.icmp_signed(">", span, _INT64(LANES))) as branches:
        for branch, vector_count in zip(branches, (2, 1), strict=True):
            with branch:
                _emit_tile_product(builder, vector_count, accumulates, arguments)


def _emit_tile_product(builder: Any, vector_count: int, accumulates: Any, arguments: list[Any]) -> None:
    a, rows, columns, panel, bias, out, out_rows, out_columns = arguments[:8]
    first_row, row_count, first_term, depth, panel_start, first_out_row, first_column = arguments[8:]
    multiply_add = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_VECTOR, [_VECTOR] * 3), f"llvm.fmuladd.v{LANES}f32"
    )
    lanes = range(0, vector_count * LANES, LANES)
    is_in_range = [builder.icmp_signed("<", _INT64(r), row_count) for r in range(ROWS)]
    row_indices = [builder.select(is_in_range[r], _INT64(r), _INT64(0)) for r in range(ROWS)]
    sources = [_offset_pointer(builder, a, _load_value(builder, rows, first_row, index)) for index in row_indices]
    sums = [[cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in lanes] for _ in sources]
    with cgutils.for_range(builder, depth) as loop:
        column = _load_value(builder, columns, first_term, loop.index)
        panel_row = builder.mul(loop.index, _INT64(PANEL_WIDTH))
        factors = [_load_vector(builder, panel, panel_start, panel_row, lane) for lane in lanes]
        for source, row_sums in zip(sources, sums, strict=True):
            scalar = builder.insert_element(_VECTOR(None), _load_value(builder, source, column), _INT32(0))
            broadcast = _shuffle_vectors(builder, scalar, scalar, [0] * LANES)
            for total, factor in zip(row_sums, factors, strict=True):
                builder.store(builder.call(multiply_add, [broadcast, factor, builder.load(total)]), total)
    column_offsets = [_load_value(builder, out_columns, first_column, lane) for lane in lanes]
    for r, row_sums in enumerate(sums):
        with builder.if_then(is_in_range[r], likely=True):
            row = _offset_pointer(builder, out, _load_value(builder, out_rows, first_out_row, r))
            for total, lane, column_offset in zip(row_sums, lanes, column_offsets, strict=True):
                target = _offset_pointer(builder, row, column_offset)
                addend = builder.select(
                    cgutils.is_true(builder, accumulates), target, _offset_pointer(builder, bias, first_column, lane)
                )
                _store_vector(builder, builder.fadd(builder.load(total), _load_vector(builder, addend)), target)


@_define_intrinsic
def copy_panel_row(builder: Any, source: Any, source_start: Any, target: Any, target_start: Any) -> None:
    """Copy `PANEL_WIDTH` floats."""
    _store_vector(builder, _load_vector(builder, source, source_start, length=PANEL_WIDTH), target, target_start)


@_define_intrinsic
def transpose_block(builder: Any, source: Any, source_start: Any, stride: Any, panel: Any, panel_start: Any) -> None:
    """Transpose a block of `source`, whose rows are `stride` apart, into rows that are `PANEL_WIDTH` apart."""
    vectors = [
        _load_vector(builder, source, source_start, builder.mul(stride, _INT64(r)), length=BLOCK_SIZE)
        for r in range(BLOCK_SIZE)
    ]
    for bit in (1, 2, 4):  # exchange this bit of the row index with that of the column index
        for low in (r for r in range(BLOCK_SIZE) if not r & bit):
            pair = vectors[low], vectors[low + bit]
            indices = [c - bit + BLOCK_SIZE if c & bit else c for c in range(BLOCK_SIZE)]
            vectors[low] = _shuffle_vectors(builder, *pair, indices)
            vectors[low + bit] = _shuffle_vectors(builder, *pair, [index + bit for index in indices])
    for r, vector in enumerate(vectors):
        _store_vector(builder, vector, panel, panel_start, r * PANEL_WIDTH)
