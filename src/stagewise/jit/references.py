"""Named tuples that compiled code passes by address, and reads a field at a time.

A fit's state is about a hundred arrays. Numba would copy them all at every call, which takes a
tenth of a small table's fit, and much of the time to compile it.
"""

from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    models,
    register_model,
    typeof_impl,
    unbox,
)

Class = TypeVar("Class", bound=type)


class ReferenceType(types.Type):
    """The address of a named tuple of the type `target`."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"Reference({target})")

    @property
    def key(self) -> Any:
        return self.target


def by_reference(kind: Class) -> Class:
    """Have kernels pass this named tuple by address. Only Python can then create or unpack one."""

    @typeof_impl.register(kind)
    def find_type(value: Any, context: Any) -> ReferenceType:
        members = [typeof_impl(member, context) for member in value]
        return ReferenceType(types.NamedTuple(members, kind))

    return kind


@register_model(ReferenceType)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: ReferenceType) -> None:
        super().__init__(manager, kind, ir.IntType(8).as_pointer())


@unbox(ReferenceType)
def _unbox(kind: ReferenceType, value: Any, context: Any) -> Any:
    """Put the tuple on the stack of the kernel's wrapper, which outlasts the call."""
    native = context.unbox(kind.target, value)
    address = cgutils.alloca_once_value(context.builder, native.value)
    address = context.builder.bitcast(address, ir.IntType(8).as_pointer())
    return NativeValue(address, native.is_error, native.cleanup)


@infer_getattr
class _Fields(AttributeTemplate):
    key = ReferenceType

    def generic_resolve(self, kind: ReferenceType, name: str) -> Any:
        return dict(zip(kind.target.fields, kind.target, strict=True)).get(name)


@lower_getattr_generic(ReferenceType)
def _read_field(context: Any, builder: Any, kind: ReferenceType, address: Any, name: str) -> Any:
    position, module = kind.target.fields.index(name), builder.module
    fields = builder.bitcast(address, context.get_value_type(kind.target).as_pointer())
    value = builder.load(cgutils.gep_inbounds(builder, fields, 0, position))
    # LLVM is told that no write can change a field, so that it reads each outside any loop.
    zero, is_constant = ir.IntType(64)(0), ir.IntType(64)(1)
    field = module.add_metadata(["field", module.add_metadata(["stagewise"]), zero])
    value.set_metadata("tbaa", module.add_metadata([field, field, zero, is_constant]))
    return value
