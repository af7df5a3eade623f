"""Implements `lanes` as one LLVM vector, through numba's public extension API."""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core.cgutils import get_or_insert_function, unpack_tuple
from numba.extending import lower_builtin, models, type_callable

from driftcal.core.kernels.lanes import (
    WIDTH,
    add_to,
    fetch,
    load,
    look_up,
    look_up_pairs,
    root,
    store,
    total,
)

_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INDEX = ir.IntType(32)
_INSTRUCTIONS = {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}


def register() -> None:
    """Called once, before anything is compiled."""
    kind = type("Lanes", (types.Type,), {})
    lanes = kind("lanes")
    extending.register_model(kind)(
        lambda manager, _: models.PrimitiveModel(manager, lanes, _VECTOR)
    )

    def is_row(row: Any) -> bool:
        return isinstance(row, types.Array) and (row.dtype, row.layout) == (types.float64, "C")

    def address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _start_of(context, builder, signature.args[0], values[0], _VECTOR)

    type_callable(load)(lambda _: lambda row: lanes if is_row(row) else None)
    lower_builtin(load, types.Array)(lambda *call: call[1].load(address(*call), align=8))
    type_callable(store)(
        lambda _: lambda row, v: types.none if is_row(row) and v == lanes else None
    )

    @lower_builtin(store, types.Array, kind)  # type: ignore[untyped-decorator]
    def _(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[1], address(context, builder, signature, values), align=8)
        return context.get_dummy_value()

    type_callable(root)(lambda _: lambda value: lanes if value == lanes else None)
    lower_builtin(root, kind)(_root)
    type_callable(total)(lambda _: lambda value: types.float64 if value == lanes else None)
    lower_builtin(total, kind)(_total)

    def is_index(row: Any) -> bool:
        return isinstance(row, types.Array) and (row.dtype, row.layout) == (types.uint32, "C")

    type_callable(fetch)(lambda _: lambda array, place: types.none if array.layout == "C" else None)
    lower_builtin(fetch, types.Array, types.Integer)(_fetch)

    def looking_up(result: Any) -> Any:
        return lambda _: lambda table, at: result if is_row(table) and is_index(at) else None

    type_callable(look_up)(looking_up(lanes))
    lower_builtin(look_up, types.Array, types.Array)(_look_up)
    type_callable(look_up_pairs)(looking_up(types.UniTuple(lanes, 2)))
    lower_builtin(look_up_pairs, types.Array, types.Array)(_look_up_pairs)
    type_callable(add_to)(
        lambda _: (
            lambda table, row, terms: (
                types.none if is_row(table) and terms.dtype == types.float64 else None
            )
        )
    )
    lower_builtin(add_to, types.Array, types.Integer, types.UniTuple)(_add_to)

    for operation in _INSTRUCTIONS:
        type_callable(operation)(
            lambda _: (
                lambda a, b: lanes if lanes in (a, b) and {a, b} <= {lanes, types.float64} else None
            )
        )
        for pair in ((kind, kind), (kind, types.float64), (types.float64, kind)):
            lower_builtin(operation, *pair)(_arithmetic(_INSTRUCTIONS[operation]))


def _start_of(context: Any, builder: Any, kind: Any, array: Any, element: Any) -> Any:
    """An array's memory, seen as elements of another type."""
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(data, element.as_pointer())


def _fetch(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """A record may straddle two cache lines, so its last byte is fetched too."""
    array, byte = signature.args[0], ir.IntType(8)
    size = context.get_abi_sizeof(context.get_data_type(array.dtype))
    place = context.cast(builder, values[1], signature.args[1], types.int64)
    start = _start_of(context, builder, array, values[0], byte)
    entry = builder.gep(start, [builder.mul(place, place.type(size))])
    shape = ir.FunctionType(ir.VoidType(), [byte.as_pointer(), _INDEX, _INDEX, _INDEX])
    prefetch = get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
    to_read, to_keep, as_data = _INDEX(0), _INDEX(3), _INDEX(1)
    for offset in (0, size - 1) if isinstance(array.dtype, types.Record) else (0,):
        builder.call(prefetch, [builder.gep(entry, [_INDEX(offset)]), to_read, to_keep, as_data])
    return context.get_dummy_value()


def _addresses(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Where each lane's place is in a table. A gather instruction is slower than a load of each."""
    table = _start_of(context, builder, signature.args[0], values[0], ir.DoubleType())
    places = _start_of(context, builder, signature.args[1], values[1], _INDEX)
    found = (builder.load(builder.gep(places, [_INDEX(lane)])) for lane in range(WIDTH))
    return [builder.gep(table, [builder.zext(place, ir.IntType(64))]) for place in found]


def _look_up(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    addresses = _addresses(context, builder, signature, values)
    return _joined(builder, [builder.load(address) for address in addresses])


def _joined(builder: Any, numbers: list[Any]) -> Any:
    vector = ir.VectorType(ir.DoubleType(), len(numbers))(None)
    for lane, number in enumerate(numbers):
        vector = builder.insert_element(vector, number, _INDEX(lane))
    return vector


def _look_up_pairs(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    def shuffled(one: Any, other: Any, order: range) -> Any:
        return builder.shuffle_vector(one, other, ir.VectorType(_INDEX, len(order))(list(order)))

    pair = ir.VectorType(ir.DoubleType(), 2).as_pointer()
    addresses = _addresses(context, builder, signature, values)
    parts = [builder.load(builder.bitcast(address, pair), align=8) for address in addresses]
    while len(parts) > 2:
        joined = range(2 * parts[0].type.count)
        parts = [shuffled(parts[at], parts[at + 1], joined) for at in range(0, len(parts), 2)]
    columns = [shuffled(parts[0], parts[1], range(first, 2 * WIDTH, 2)) for first in (0, 1)]
    return context.make_tuple(builder, signature.return_type, columns)


def _add_to(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    terms = _joined(builder, unpack_tuple(builder, values[2]))
    place = context.cast(builder, values[1], signature.args[1], types.intp)
    row = builder.gep(
        _start_of(context, builder, signature.args[0], values[0], terms.type), [place]
    )
    builder.store(builder.fadd(builder.load(row, align=8), terms), row, align=8)
    return context.get_dummy_value()


def _root(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    zero, shape = _VECTOR(None), ir.FunctionType(_VECTOR, [_VECTOR])
    square = builder.select(builder.fcmp_ordered(">", values[0], zero), values[0], zero)
    sqrt = get_or_insert_function(builder.module, shape, f"llvm.sqrt.v{WIDTH}f64")
    return builder.call(sqrt, [square])


def _total(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    number = ir.DoubleType()
    shape = ir.FunctionType(number, [number, _VECTOR])
    add = get_or_insert_function(builder.module, shape, f"llvm.vector.reduce.fadd.v{WIDTH}f64")
    return builder.call(add, [number(-0.0), values[0]], fastmath=["reassoc"])


def _arithmetic(instruction: str) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [_spread(builder, value) for value in values]
        flags = ["contract"] if context.fastmath else []
        return getattr(builder, instruction)(*operands, flags=flags)

    return lower


def _spread(builder: Any, value: Any) -> Any:
    """A vector as it is, or a number in every lane."""
    if value.type == _VECTOR:
        return value
    first = builder.insert_element(_VECTOR(ir.Undefined), value, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, WIDTH)(None))
