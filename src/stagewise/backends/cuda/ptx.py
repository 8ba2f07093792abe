"""Compiles a routine for a GPU.

Numba turns Python into LLVM's portable code, exactly as it does for the CPU, and the same LLVM then
emits PTX, which NVIDIA's driver runs. So kernels call the CPU's own routines, and round as they do.
"""

import contextlib
import functools
import hashlib
import re
import time
from collections.abc import Mapping
from typing import Any

from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

from stagewise.backends.cuda.arguments import type_of
from stagewise.backends.cuda.blocks import BARRIER, Place
from stagewise.files import replacing
from stagewise.jit.cache import announce_compilation, cache_folder
from stagewise.jit.compiler import Kernel

_TRIPLE, _OLDEST_CHIP = "nvptx64-nvidia-cuda", "sm_75"
_REGISTERS = {0: "tid", 2: "ctaid", 3: "nctaid"}
"""Where the fields of a `Place` come from, but for the count of threads, which is compiled in."""
# Earlier passes may copy a call into two branches, which this form of barrier allows.
_PRELUDE = f"""
@shared = external addrspace(3) global [0 x i8], align 16
define void @{BARRIER}() alwaysinline convergent {{
  call void asm sideeffect "barrier.sync 0;", "~{{memory}}"() convergent
  ret void
}}
"""


def find_ptx(function: Any, kinds: tuple[Any, ...], fixed: Mapping[int, int], threads: int) -> str:
    """Return a kernel's code for some arguments' types and fixed words, from disk if it can."""
    form = re.sub(r" at 0x\w+", "", repr((function.__module__, kinds, fixed, threads)))
    callees = [kind.dispatcher.__module__ for kind in kinds if hasattr(kind, "dispatcher")]
    digest = hashlib.sha256(repr((form, callees)).encode()).hexdigest()[:16]
    path = cache_folder() / f"{function.__name__}-{digest}.ptx"
    with contextlib.suppress(OSError):
        return path.read_text()
    announce_compilation()
    with global_compiler_lock:
        start = time.monotonic()
        code = _compile(function, (type_of(Place(0, 0, 0, 0)), *kinds), fixed, threads)
        Kernel.seconds_compiling += time.monotonic() - start
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as stream:
            stream.write(code.encode())
    return code


def _compile(function: Any, kinds: tuple[Any, ...], fixed: Mapping[int, int], threads: int) -> str:
    function.compile(kinds)
    result, machine = function.overloads[kinds], _machine()
    text = re.sub(r"\b(noinline|optnone)\b", "alwaysinline", result.library.get_llvm_str())
    module = binding.parse_assembly(text.replace(" monotonic,", ' syncscope("device") monotonic,'))
    callee = module.get_function(result.fndesc.llvm_func_name)
    parameters = [str(argument.type) for argument in callee.arguments][2:]
    entry = _write_entry(function.__name__, callee.name, parameters, fixed, threads)
    entry = binding.parse_assembly(_PRELUDE + entry)
    for own in module, entry:
        own.triple, own.data_layout = _TRIPLE, str(machine.target_data)
    module.link_in(entry)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != function.__name__:
            value.linkage = "internal"
            if value.is_function:
                value.add_function_attribute("alwaysinline")
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    builder.getModulePassManager().run(module, builder)
    return str(machine.emit_assembly(module))


@functools.cache
def _machine() -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(_TRIPLE).create_target_machine(_OLDEST_CHIP, opt=3)


def _write_entry(
    name: str, callee: str, parameters: list[str], fixed: Mapping[int, int], threads: int
) -> str:
    """Write the function that a launch calls, which passes on a `Place` and a `Layout`'s words."""
    n_own, lines = len(Place._fields), [f"%p1 = add i64 0, {threads}"]
    for place, register in _REGISTERS.items():
        lines.append(f"%r{place} = call i32 @llvm.nvvm.read.ptx.sreg.{register}.x()")
        lines.append(f"%p{place} = zext i32 %r{place} to i64")
    for place, kind in enumerate(parameters[n_own:], n_own):
        if place - n_own in fixed:
            lines.append(f"%w{place} = add i64 0, {fixed[place - n_own]}")
        else:
            lines.append(f"%a{place} = getelementptr i64, ptr %words, i64 {place - n_own}")
            lines.append(f"%w{place} = load i64, ptr %a{place}")
        if kind != "ptr":
            cast = "bitcast" if kind in ("i64", "double") else "trunc"
            lines.append(f"%p{place} = {cast} i64 %w{place} to {kind}")
            continue
        # Naming each pointer's memory gives it that memory's own instructions.
        space = 3 if place - n_own in fixed else 1
        found = "getelementptr i8, ptr addrspace(3) @shared, i64 {}"
        found = found if space == 3 else "inttoptr i64 {} to ptr addrspace(1)"
        lines.append(f"%s{place} = {found.format(f'%w{place}')}")
        lines.append(f"%p{place} = addrspacecast ptr addrspace({space}) %s{place} to ptr")
    passed = "".join(f", {kind} %p{place}" for place, kind in enumerate(parameters))
    words = f"ptr byval([{len(parameters) - n_own} x i64]) align 8 %words"
    return "\n".join(
        [
            f'declare i32 @"{callee}"(ptr, ptr, {", ".join(parameters)})',
            f'define ptx_kernel void @{name}({words}) "nvvm.maxntid"="{threads}" {{',
            "%result = alloca ptr",
            "%error = alloca ptr",
            *lines,
            f'call i32 @"{callee}"(ptr %result, ptr %error{passed})',
            "ret void }",
        ]
    )
