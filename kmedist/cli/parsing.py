"""Turning the text of flags into numbers, kernels and class weights."""

from typing import TYPE_CHECKING

from kmedist.errors import OptionError

if TYPE_CHECKING:
    from kmedist.typing import KernelLike


def parse_number(flag: str, text: str) -> float:
    """One number. The error for anything else names the flag."""
    try:
        return float(text)
    except ValueError:
        raise OptionError(f"{flag} takes a number, not {text!r}.") from None


def parse_numbers(flag: str, text: str) -> list[float]:
    """Numbers with commas between."""
    return [parse_number(flag, item) for item in text.split(",")]


def parse_kernel(text: str) -> "KernelLike":
    """A name, or a name with parameters such as ``polynomial:degree=3,offset=0``."""
    from kmedist.kernels import as_kernel

    name, _, assignments = text.partition(":")
    if not assignments:
        return name
    parameters = {}
    for assignment in assignments.split(","):
        key, _, digits = assignment.partition("=")
        value = parse_number(key, digits)
        parameters[key.strip()] = int(value) if value.is_integer() else value
    return as_kernel(name).with_params(**parameters)


def parse_level2(text: str) -> "KernelLike | None":
    """A kernel as ``parse_kernel`` takes it, or "none"."""
    return None if text.lower() == "none" else parse_kernel(text)


def parse_class_weight(text: str) -> str | dict[str, float]:
    """The word "balanced", or weights such as ``sick=3,well=1``."""
    if text == "balanced":
        return text
    weights = {}
    for assignment in text.split(","):
        name, _, digits = assignment.rpartition("=")
        weights[name.strip()] = parse_number("--class-weight", digits)
    return weights
