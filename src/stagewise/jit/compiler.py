"""Compiles and loads kernels. Every use of Numba's private classes and methods is in this file.

Numba optimises every function and emits machine code for it, then does both again inside each of
its callers, and once more for each constant passed to it. A routine needs none of that.

Numba's own disk cache misses edits to a callee in another file, trusts damaged files, and raises
where no folder is writable, so `jit/cache.py` takes its place.
"""

import contextlib
import functools
import gc
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar, cast

from llvmlite import binding, ir
from llvmlite.binding import ffi
from numba._dispatcher import compute_fingerprint
from numba.core import caching, cgutils, codegen, compiler, config, registry, serialize, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.datamodel import default_manager, models
from numba.core.typing import templates
from numba.extending import intrinsic

from stagewise import forks
from stagewise.interrupts import cancellation_point, deferring_ctrl_c, run_cancellable
from stagewise.jit import progress
from stagewise.jit.cache import cache_folder, read_entry, write_entry
from stagewise.jit.fingerprint import describe_type, fingerprint

Function = TypeVar("Function", bound=Callable[..., Any])

# Unlike Numba's wrappers around them, these cannot be interrupted between acquiring and `with`.
_COMPILER_LOCK, _LLVM_LOCK = global_compiler_lock._lock, ffi.lib._lock._lock
forks.LOCKS.extend([_COMPILER_LOCK, _LLVM_LOCK])

_CODE_SETTINGS = (
    "BOUNDSCHECK",
    "DEBUGINFO_DEFAULT",
    "DEBUG_JIT",
    "DISABLE_INTEL_SVML",
    "ENABLE_AVX",
    "EXTEND_VARIABLE_LIFETIMES",
    "LOOP_VECTORIZE",
    "OPT",
    "SLP_VECTORIZE",
)
"""Those of Numba's settings that change the machine code."""
_UNUSED_PASSES = {"InlineClosureLikes", "NopythonRewrites", "InlineOverloads", "WithLifting"}
"""Kernels have no closures, array expressions or `with` blocks for these to find."""


class _Library(codegen.JITCodeLibrary):
    """A kernel's code."""

    def _optimize_functions(self, module: Any) -> None:
        """Only shrink each function. It is optimised in full once, as part of a kernel."""
        cancellation_point()
        module.data_layout = self._codegen._data_layout
        manager = binding.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_instruction_combine_pass()
        manager.add_simplify_cfg_pass()
        manager.run(module, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        """Skip Numba's first run of the passes, which prunes reference counts."""
        self._forbid_inlining()
        manager, builder = self._codegen._module_pass_manager()
        manager.run(self._final_module, builder)

    def _forbid_inlining(self) -> None:
        """Keep each function apart from its callers, unless it is marked `inline`.

        Hot loops then get all the registers. And a kernel must not merge with its wrapper, which
        writes the tuples that `references.py` declares constant.
        """
        for function in self._final_module.functions:
            is_defined_here = not function.is_declaration and function.linkage.name == "external"
            if is_defined_here and b"alwaysinline" not in b" ".join(function.attributes):
                function.add_function_attribute("noinline")


class _LinkOnlyLibrary(_Library):
    """Code that is optimised and emitted only as part of the kernels that link it."""

    def _optimize_final_module(self) -> None:
        self._forbid_inlining()

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _WholeTupleModel(models.TupleModel):
    """Passes a named tuple as one value. Numba would write out each field at every call."""

    def get_argument_type(self) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    def from_argument(self, builder: Any, value: Any) -> Any:
        return value


def _choose_tuple_model(manager: Any, kind: Any) -> Any:
    is_ours = kind.instance_class.__module__.startswith("stagewise.")
    return (_WholeTupleModel if is_ours else models.TupleModel)(manager, kind)


default_manager._handlers[types.NamedTuple] = _choose_tuple_model


class _Flags(compiler.Flags):
    """Numba compares these for every overload that it tries, and would list all the defaults."""

    def values(self) -> Any:
        return self._values


class _Compiler(compiler.Compiler):
    def __init__(self, *arguments: Any) -> None:
        cancellation_point()
        progress.count_function()
        super().__init__(*arguments)
        self.state.flags = _Flags(self.state.flags)

    def define_pipelines(self) -> Any:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes[:] = [
            step for step in manager.passes if step[0].__name__ not in _UNUSED_PASSES
        ]
        manager.finalize()
        return [manager]


class _KernelCompiler(_Compiler):
    """Numba's compiler, without the work that no kernel needs."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__name__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _RoutineCompiler(_Compiler):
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

    def __init__(self, function: Any, locals: Any = None, targetoptions: Any = None) -> None:  # noqa: A002
        with _COMPILER_LOCK, deferring_ctrl_c():  # The first dispatcher starts LLVM.
            super().__init__(function, locals, targetoptions, _RoutineCompiler)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, arguments)), keywords)

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result


class _DiskCache(caching.NullCache):
    """One kernel's entries in the compile cache."""

    _settings_seen: ClassVar[set[str]] = set()

    def __init__(self, function: Any) -> None:
        self._function = function
        cache_folder()  # This reads the compiler's source as soon as it is imported.

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (content := read_entry(self._key(signature, context))) is not None:
            stored_signature, reduced = pickle.loads(content)
            if stored_signature == signature:  # Named tuples of two modules can print alike.
                return compiler.CompileResult._rebuild(context, *reduced)
        progress.announce()
        return None

    def has(self, signature: Any, context: Any) -> bool:
        return read_entry(self._key(signature, context)) is not None

    def save_overload(self, signature: Any, result: Any) -> None:
        key = self._key(signature, result.target_context)
        # Once the settings have changed, a kernel may link routines compiled under the old ones.
        if len(self._settings_seen) == 1 and not result.library.has_dynamic_globals:
            write_entry(key, serialize.dumps((signature, result._reduce())))

    def _key(self, signature: Any, context: Any) -> str:
        settings = repr([getattr(config, name) for name in _CODE_SETTINGS])
        self._settings_seen.add(settings)
        function, machine = self._function, context.codegen().magic_tuple()
        code = function.__module__, function.__qualname__, fingerprint(function)
        return repr((code, list(map(describe_type, signature)), machine, settings))


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Set the process up for compiling, and add the time taken to `Kernel.seconds_compiling`."""
    config.reload_config()
    collecting, start, jit_disabled = gc.isenabled(), time.monotonic(), config.DISABLE_JIT
    before = Kernel.seconds_compiling  # A kernel that this one calls must not count twice.
    gc.disable()  # The compiler makes millions of objects, and each collection would visit all.
    config.DISABLE_JIT = 0  # Kernels use machine operations, which Python cannot run.
    try:
        yield
    finally:
        config.DISABLE_JIT = jit_disabled
        if collecting:
            gc.enable()
            gc.collect(0)  # llvmlite's finalisers would drop a Ctrl-C if they ran later.
        Kernel.seconds_compiling = before + time.monotonic() - start


class Kernel(registry.CPUDispatcher):
    """A function for Python callers."""

    seconds_compiling: ClassVar[float] = 0.0

    def __init__(self, function: Any, locals: Any = None, targetoptions: Any = None) -> None:  # noqa: A002
        with _COMPILER_LOCK, deferring_ctrl_c():
            super().__init__(function, locals, targetoptions, _KernelCompiler)
        self._cache, self._by_fingerprint = _DiskCache(function), dict[bytes, Any]()

    def compile(self, signature: Any) -> Any:
        with _COMPILER_LOCK, progress.showing():
            return run_cancellable(functools.partial(compiling()(super().compile), signature))

    def is_cached(self, signature: tuple[Any, ...]) -> bool:
        """Say whether it needs no compiling for these types."""
        return signature in self.overloads or self._cache.has(signature, self.targetctx)

    def compile_for(self, arguments: tuple[Any, ...]) -> Any:
        """Return Numba's result of compiling for the types of `arguments`."""
        # Finding the types of large tuples takes a millisecond, and Numba's fingerprint far less.
        if (key := compute_fingerprint(arguments)) not in self._by_fingerprint:
            self.compile(signature := tuple(map(self.typeof_pyval, arguments)))
            self._by_fingerprint[key] = self.overloads[signature]
        return self._by_fingerprint[key]

    def _compilation_chain_init_hook(self) -> None:
        with deferring_ctrl_c():  # It imports other packages' extensions, and only tries once.
            super()._compilation_chain_init_hook()


def specialise(function: Function, *arguments: Any) -> Function:
    """Return a kernel compiled for the types of `arguments`. Calls to it check no types."""
    return cast("Function", cast("Kernel", function).compile_for(arguments).entry_point)


def address_of(function: Callable[..., Any], *arguments: Any) -> int:
    """Return the address of a kernel compiled for the types of `arguments`, for `call_at`."""
    return _find_address(cast("Kernel", function).compile_for(arguments).entry_point, function)


@functools.cache
def _find_address(entry_point: Any, function: Any) -> int:
    [result] = (one for one in function.overloads.values() if one.entry_point is entry_point)
    with _COMPILER_LOCK, deferring_ctrl_c():
        return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


class Call:
    """One call of an `operation` while it is being compiled: its arguments and an IR builder."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.values = context, builder, values
        self.types, self.result_type = signature.args, signature.return_type

    def integer(self, position: int) -> Any:
        """Return the argument at `position` as a 64-bit integer."""
        return self.context.cast(
            self.builder, self.values[position], self.types[position], types.int64
        )

    def address(self, pointee: Any = None) -> Any:
        """Return the address of `array[index]`, which are the first two arguments."""
        address = self.unchecked_address(pointee)
        self.check_bounds(self.integer(1), pointee)
        return address

    def unchecked_address(self, pointee: Any = None) -> Any:
        """Return that address for a prefetch, which may point anywhere."""
        address = self.builder.gep(self._array().data, [self.integer(1)])
        return address if pointee is None else self.builder.bitcast(address, pointee.as_pointer())

    def check_bounds(self, index: Any, pointee: Any = None) -> None:
        """If bounds are checked, require a whole `pointee` at `index` to lie in the array."""
        if not self.context.enable_boundscheck:
            return
        element = self.context.get_data_type(self.types[0].dtype)
        size = self.context.get_abi_sizeof(element if pointee is None else pointee)
        last = self.builder.add(
            index, index.type((size - 1) // self.context.get_abi_sizeof(element))
        )
        for end in index, last:
            cgutils.do_boundscheck(self.context, self.builder, end, self._array().nitems)

    def _array(self) -> Any:
        return self.context.make_array(self.types[0])(self.context, self.builder, self.values[0])

    def external(self, name: str, result: Any, *values: Any) -> Any:
        """Call the LLVM intrinsic or C function `name`, which returns the IR type `result`."""
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, values)

    def kernel_at_address(self) -> None:
        """Call the kernel whose address is the first argument, with the other arguments."""
        convention, kinds = self.context.call_conv, self.types[1:]
        pointer = convention.get_function_type(types.none, kinds).as_pointer()
        function = self.builder.inttoptr(self.integer(0), pointer)
        status, _ = convention.call_function(
            self.builder, function, types.none, kinds, self.values[1:]
        )
        if self.context.enable_boundscheck:  # A kernel raises nothing else.
            with cgutils.if_unlikely(self.builder, status.is_error):
                convention.return_status_propagate(self.builder, status)


def operation(result: Callable[..., Any]) -> Callable[[Callable[[Call], Any]], Callable[..., Any]]:
    """Turn an IR emitter into a function for kernels; `result` maps argument types to its type."""

    def define(emit: Callable[[Call], Any]) -> Callable[..., Any]:
        def resolve(context: Any, *arguments: Any) -> Any:
            def lower(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                return emit(Call(context, builder, result(*arguments)(*arguments), values))

            return result(*arguments)(types.StarArgTuple.from_types(arguments)), lower

        resolve.__name__, resolve.__doc__ = emit.__name__, emit.__doc__
        function: Callable[..., Any] = intrinsic(resolve)
        return function

    return define


def declare_operator(function: Any, signature_for: Callable[[Any], Any]) -> None:
    """Type the operator `function`; `signature_for` maps operand types to a signature or None."""

    @templates.infer_global(function)
    class Template(templates.AbstractTemplate):
        def generic(self, operands: Any, keywords: Any) -> Any:
            return signature_for(operands)
