"""Implements `if_plain` for numba. It reads an array's header as NumPy's own C macros do."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

from driftcal.core.kernels.plain import if_plain

_BYTE, _INT = ir.IntType(8), ir.IntType(32)
_POINTER, _SIZE = _BYTE.as_pointer(), cgutils.intp_t

# `PyArrayObject`, part of NumPy's binary interface. An object's own header ends in its type.
_BEFORE_TYPE = object.__basicsize__ - np.dtype(np.intp).itemsize
_FIELDS = {
    "type": _POINTER,
    "data": ir.DoubleType().as_pointer(),
    "ndim": _INT,
    "shape": _SIZE.as_pointer(),
    "strides": _POINTER,
    "base": _POINTER,
    "dtype": _POINTER,
    "flags": _INT,
}
_CARRAY = 0x0501  # Contiguous, aligned and writeable.


class Object(types.Type):  # type: ignore[misc]
    """Any Python object, borrowed from the caller."""


OBJECT = Object("object")


def register() -> None:
    """Called once, before anything is compiled or loaded."""
    # As symbols, these addresses stay out of the cached code.
    binding.add_symbol("driftcal_ndarray", id(np.ndarray))
    binding.add_symbol("driftcal_float64", id(np.dtype(np.float64)))
    extending.register_model(Object)(extending.models.OpaqueModel)
    extending.unbox(Object)(lambda kind, given, context: extending.NativeValue(given))
    extending.type_callable(if_plain)(
        lambda _: lambda given: types.float64[::1] if given == OBJECT else None
    )
    extending.lower_builtin(if_plain, Object)(_if_plain)


def _if_plain(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    layout = ir.LiteralStructType(_FIELDS.values())
    start = builder.gep(values[0], [_SIZE(_BEFORE_TYPE)])
    header = builder.bitcast(start, layout.as_pointer())

    def field(name: str) -> Any:
        return builder.load(builder.gep(header, [_INT(0), _INT(list(_FIELDS).index(name))]))

    def is_symbol(pointer: Any, name: str) -> Any:
        symbol = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, _BYTE, name)
        return builder.icmp_unsigned("==", pointer, symbol)

    size = cgutils.alloca_once_value(builder, _SIZE(0))
    data = cgutils.alloca_once_value(builder, _FIELDS["data"](None))
    with builder.if_then(is_symbol(field("type"), "driftcal_ndarray")):
        flags = builder.and_(field("flags"), _INT(_CARRAY))
        is_plain = builder.and_(
            builder.icmp_signed("==", flags, _INT(_CARRAY)),
            builder.icmp_signed("==", field("ndim"), _INT(1)),
        )
        with builder.if_then(builder.and_(is_plain, is_symbol(field("dtype"), "driftcal_float64"))):
            builder.store(builder.load(field("shape")), size)
            builder.store(field("data"), data)
    array = context.make_array(signature.return_type)(context, builder)
    shape = {"shape": [builder.load(size)], "strides": [_SIZE(8)], "itemsize": _SIZE(8)}
    context.populate_array(array, data=builder.load(data), meminfo=None, **shape)
    return array._getvalue()
