"""The classes of all named kernels, built-in or a user's, by name."""

from typing import TYPE_CHECKING

from kmedist.errors import OptionError, listing

if TYPE_CHECKING:
    from kmedist.kernels.base import Kernel

KERNEL_CLASSES: dict[str, type["Kernel"]] = {}


def register(name: str, kernel_class: type["Kernel"]) -> None:
    """Record a kernel's class. Only the same class, defined again, may take over a name."""
    holder = KERNEL_CLASSES.get(name, kernel_class)
    has_same_name = holder.__qualname__ == kernel_class.__qualname__
    has_same_origin = is_built_in(holder) == is_built_in(kernel_class)
    if name == "auto" or not (has_same_name and has_same_origin):
        raise OptionError(
            f"The kernel name {name!r} is taken. Give {kernel_class.__name__} another."
        )
    KERNEL_CLASSES[name] = kernel_class


def is_built_in(kernel_class: type["Kernel"]) -> bool:
    """Whether the package defines this kernel. The example in ``Kernel``'s docstring is not one."""
    module = kernel_class.__module__
    return module.startswith("kmedist.") and module != "kmedist.kernels.base"


def kernel_class_named(name: str) -> type["Kernel"]:
    """The class that is registered under exactly this name."""
    if name not in KERNEL_CLASSES:
        raise OptionError(
            f"There is no kernel named {name!r}. The kernels are {listing(KERNEL_CLASSES)}; "
            "for one of your own, import the module that defines it first."
        )
    return KERNEL_CLASSES[name]
