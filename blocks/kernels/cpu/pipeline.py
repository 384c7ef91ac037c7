"""A short way through Numba, which more than halves the time that a kernel takes to compile.

Numba would take each helper through two dozen passes, optimize it with all that it calls, and turn it into machine code
that nobody runs. Here a helper only becomes LLVM code, which its kernel links in.
The passes that are left out serve arrays, reference counts, inner functions and `with`, which no kernel can use.

Only this file uses Numba's internals. If they change, `auto` warns and falls back to tensor operations.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import types
from numba.core import (
    ccallback,
    cgutils,
    codegen,
    compiler,
    compiler_machinery,
    lowering,
    registry,
    typed_passes,
    untyped_passes,
)
from numba.core.caching import FunctionCache
from numba.extending import lower_builtin, type_callable


def inline(function: Any) -> Any:
    """Let kernels call this function, and put its code in the place of each call. Python can still call it too."""
    return _callable_by_kernels(function, is_inlined=True)


def shared(function: Any) -> Any:
    """`inline` for a long function outside the loops, whose copies would each have to be optimized."""
    return _callable_by_kernels(function, is_inlined=False)


def _callable_by_kernels(function: Callable[..., Any], is_inlined: bool) -> Callable[..., Any]:
    @functools.cache
    def lowered(arguments: tuple[Any, ...]) -> Any:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.forceinline, flags.error_model = is_inlined, "numpy"
        typing, target = registry.cpu_target.typing_context, registry.cpu_target.target_context
        library = _Helper(target.codegen(), function.__qualname__)
        return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library, _Pipeline)

    @functools.wraps(function)
    def signature_for(*arguments: Any) -> Any:
        return lowered(arguments).signature

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        helper = lowered(signature.args)
        context.add_linking_libs([helper.library])
        return context.call_internal(builder, helper.fndesc, signature, args)

    type_callable(function)(lambda _: signature_for)
    lower_builtin(function, types.VarArg(types.Any))(emit)
    return function


def processor() -> tuple[str, str, str]:
    """The triple, the name and the features that Numba compiles for."""
    return registry.cpu_target.target_context.codegen().magic_tuple()


def cache_folder(function: Callable[..., Any]) -> Path:
    """Where Numba caches this function. It raises if no folder can be written to."""
    return Path(FunctionCache(function).cache_path)


def c_function(function: Callable[..., None], argument_types: tuple[Any, ...], cache: bool) -> Any:
    """What `numba.cfunc` gives. The cache takes functions of the same qualified name to be the same."""
    result: Any = ccallback.CFunc(function, (argument_types, types.void), {}, {"error_model": "numpy"}, _Pipeline)
    if cache:
        result._cache = _CacheByName(function)
    result.compile()
    return result


class _CacheByName(FunctionCache):
    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Numba's key holds a pickle of the closure, which can differ in each process."""
        return sig


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = compiler_machinery.PassManager("addnorm")
        manager.add_pass(_AllPasses)
        manager.finalize()
        return [manager]


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _AllPasses(compiler_machinery.LoweringPass):
    """They run as one, because Numba analyses the whole function again after each pass that it sees."""

    _name = "addnorm_passes"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        if state.library is None:
            state.library = _Kernel(state.targetctx.codegen(), state.func_id.func_qualname)
            state.library.enable_object_caching()
        state.typingctx = _Typing(state.typingctx)
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.GenericRewrites,  # Finds the constants in `raise` and in the index of a tuple.
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            _LoweringPass,
            typed_passes.NoPythonBackend,
        ):
            step().run_pass(state)
        return True


@inline
def _min(first: int, second: int) -> int:
    return second if second < first else first


@inline
def _max(first: int, second: int) -> int:
    return second if second > first else first


_signatures: dict[Any, Any] = {}


class _Typing:
    """A typing context that resolves each kind of call once. Numba would try every overload of `+` for each sum."""

    def __init__(self, context: Any) -> None:
        self.context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self.context, name)

    def resolve_value_type(self, value: Any) -> Any:
        """Numba's own `min` and `max` would take the long way. Ours take two arguments."""
        return self.context.resolve_value_type(_min if value is min else _max if value is max else value)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        call = function, tuple(arguments), tuple(dict(keywords).items())
        if call not in _signatures:
            _signatures[call] = self.context.resolve_function_type(function, arguments, keywords)
        return _signatures[call]


class _Lower(lowering.Lower):
    def alloca_lltype(self, name: str, lltype: Any, datamodel: Any = None) -> Any:
        """Without asking LLVM for the variable's size, which only a debugger needs."""
        return cgutils.alloca_once(self.builder, lltype)

    def lower_binop(self, resty: Any, expr: Any, op: Any) -> Any:
        """Through `_Typing`, which Numba's own method would pass by."""
        typing = _Typing(self.context.typing_context)
        function = typing.resolve_value_type(op)
        signature = typing.resolve_function_type(function, self.fndesc.calltypes[expr].args, {})
        operands = [self._cast_var(*pair) for pair in zip((expr.lhs, expr.rhs), signature.args, strict=True)]
        result = self.context.get_function(function, signature)(self.builder, operands)
        return self.context.cast(self.builder, result, signature.return_type, resty)


class _LoweringPass(typed_passes.NativeLowering):
    lowering_class = _Lower


class _Helper(codegen.JITCodeLibrary):
    """The LLVM code of one function, with a list of the code that it calls."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.callees: dict[Any, None] = {}  # In a fixed order, so that every process compiles the same code.

    def add_linking_library(self, library: Any) -> None:
        self.callees |= {library: None} | getattr(library, "callees", {})

    def finalize(self) -> None:
        self._finalized = True


class _Kernel(_Helper):
    """LLVM code that is linked with all that it calls, and then optimized and turned into machine code."""

    def finalize(self) -> None:
        for library in self.callees:
            codegen.JITCodeLibrary.add_linking_library(self, library)
        codegen.JITCodeLibrary.finalize(self)
