"""Shortens the first use, when kernels are compiled.

Numba optimises every function and emits machine code for it, then does both again inside each of
its callers, and once more for each constant passed to it. A routine needs none of that.
"""

import gc
import time
from typing import Any, ClassVar

from numba.core import codegen, compiler, registry, types
from numba.core.compiler_lock import global_compiler_lock

_UNUSED_PASSES = {"InlineClosureLikes", "NopythonRewrites", "InlineOverloads", "WithLifting"}
"""Kernels have no closures, array expressions or `with` blocks for these to find."""


class _Library(codegen.JITCodeLibrary):
    """A kernel's code."""

    def _optimize_functions(self, module: Any) -> None:
        """Unlike Numba's, set up no passes for the many functions that are only declared."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                manager, builder = self._codegen._function_pass_manager()
                manager.run(function, builder)


class _LinkOnlyLibrary(_Library):
    """Code that is optimised and emitted only as part of the kernels that link it."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            is_own = not function.is_declaration and function.linkage.name == "external"
            # Hot loops get all the registers when they are not merged into one huge function.
            if is_own and b"alwaysinline" not in b" ".join(function.attributes):
                function.add_function_attribute("noinline")

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Flags(compiler.Flags):
    """Numba compares these for every overload that it tries, and would list all the defaults."""

    def values(self) -> Any:
        return self._values


class _Compiler(compiler.Compiler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.flags = _Flags(self.state.flags)

    def define_pipelines(self) -> Any:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes[:] = [own for own in manager.passes if own[0].__name__ not in _UNUSED_PASSES]
        manager.finalize()
        return [manager]


class KernelCompiler(_Compiler):
    """Numba's compiler, without the work that no kernel needs."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__name__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class RoutineCompiler(_Compiler):
    """The same, stopping short of machine code."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__name__)
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        # The entry point is only a key here, under which callers look the function up.
        key = result.fndesc
        result.target_context.insert_user_function(key, result.fndesc, [result.library])
        return result._replace(entry_point=key)


class Routine(registry.CPUDispatcher):
    """A function for compiled callers, with one version for all constant arguments."""

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, arguments)), keywords)

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result


class Kernel(registry.CPUDispatcher):
    """A function for Python callers."""

    seconds_compiling: ClassVar[float] = 0.0

    def compile(self, signature: Any) -> Any:
        # The compiler makes millions of objects, and each collection would visit them all.
        with global_compiler_lock:
            collecting, start = gc.isenabled(), time.monotonic()
            before = Kernel.seconds_compiling  # A kernel that this one calls must not count twice.
            gc.disable()
            try:
                return super().compile(signature)
            finally:
                Kernel.seconds_compiling = before + time.monotonic() - start
                if collecting:
                    gc.enable()
