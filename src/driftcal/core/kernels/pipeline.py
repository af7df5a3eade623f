"""numba's compiler, without the work that these kernels do not need.

Everything here is numba's public extension API, but for `_optimize_final_module`. With a release
that lacks it, kernels compile as usual, only more slowly.
"""

import gc
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

from numba import extending, types
from numba.core.compiler import CompilerBase, DefaultPassBuilder

_UNUSED_PASSES = (
    *("with_lifting", "inline_closure_likes", "rewrite_semantic_constants", "dead_branch_prune"),
    *("Rewrite dynamic raises", "make_function_op_code_to_jit_function", "inline_inlinables"),
    *("find_literally", "literal_unroll", "LiteralPropagation", "inline_overloads"),
    "nopython_rewrites",
)


class EntryPoint(CompilerBase):  # type: ignore[misc]
    """Compiles a kernel that Python calls. Kernels use no closures, `with` or array expressions."""

    def define_pipelines(self) -> list[Any]:
        manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [each for each in manager.passes if each[0].name() not in _UNUSED_PASSES]
        manager.finalize()
        return [manager]

    def compile_extra(self, function: Any) -> Any:
        """Compiling makes millions of objects and frees few, so collecting them is wasted time."""
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


class Inlined(EntryPoint):
    """Leaves a callee to be optimised and emitted as part of its caller, and not before."""

    def define_pipelines(self) -> list[Any]:
        library = self.state.library = self.state.targetctx.codegen().create_library("callee")

        def emit_nothing() -> None:
            for function in library.get_defined_functions():
                if any(b"alwaysinline" in attribute for attribute in function.attributes):
                    function.linkage = "available_externally"

        library._optimize_final_module = emit_nothing
        return super().define_pipelines()


def with_inline_builtins(function: Any) -> Callable[..., Any]:
    """A copy whose `min`, `max` and `int` are instructions, not functions to be compiled.

    `min` and `max` take two numbers.
    """
    names = function.__globals__ | _BUILTINS
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


def _extreme(is_beyond: Any) -> Any:
    def typed(typing: Any, first: Any, second: Any) -> Any:
        kind = typing.unify_types(types.unliteral(first), types.unliteral(second))

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            compare = context.get_function(is_beyond, types.boolean(kind, kind))
            return builder.select(compare(builder, values[::-1]), values[1], values[0])

        return kind(kind, kind), lower

    return extending.intrinsic(typed)


@extending.intrinsic  # type: ignore[untyped-decorator]
def _int(typing: Any, value: Any) -> Any:
    kind = types.unliteral(value) if isinstance(value, types.Integer) else types.intp
    return kind(value), lambda context, builder, _, values: context.cast(
        builder, values[0], value, kind
    )


_BUILTINS = {"min": _extreme(operator.lt), "max": _extreme(operator.gt), "int": _int}
