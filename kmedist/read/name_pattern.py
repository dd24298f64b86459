"""Patterns that name the fields in files' names."""

import re
import string
from itertools import combinations

from kmedist.errors import DataError, OptionError

_PLACEHOLDER = re.compile(r"\{(\w+)(?::((?:[^{}]|\{[^{}]*\})+))?\}|\*")
_MOST_NARROWED = 4


class NamePattern:
    """A pattern such as ``{person}_{replicate}``.

    A field may give a regular expression, as in ``{well:[A-H]\\d+}``, and ``*`` is any text.
    """

    def __init__(self, pattern: str) -> None:
        self.text = pattern
        try:
            self._lazy = self._compile("+?")
            self._greedy = self._compile("+")
        except re.error as error:
            raise OptionError(f"The name pattern {pattern!r} is not valid: {error}.") from None
        self.fields = list(self._lazy.groupindex)
        if not self.fields:
            raise OptionError(
                f"The name pattern {pattern!r} has no field. Write one such as "
                "'{person}_{visit}'."
            )

    def _compile(self, repeat: str) -> re.Pattern[str]:
        pieces = []
        position = 0
        for placeholder in _PLACEHOLDER.finditer(self.text):
            pieces.append(re.escape(self.text[position : placeholder.start()]))
            field, expression = placeholder.groups()
            pieces.append(f"(?P<{field}>{expression or '[^/]' + repeat})" if field else "[^/]*")
            position = placeholder.end()
        pieces.append(re.escape(self.text[position:]))
        return re.compile("".join(pieces))

    def _fits(self, text: str) -> list[dict[str, str] | None]:
        """The fields if each takes as little as it can, and if each takes as much."""
        matches = (form.fullmatch(text) for form in (self._lazy, self._greedy))
        return [match.groupdict() if match else None for match in matches]

    def match(self, text: str, name: str) -> dict[str, str] | None:
        """The fields in a form of the file name ``name``, or None if it does not fit."""
        lazy, greedy = self._fits(text)
        if lazy is None or greedy is None:
            return None
        if lazy != greedy:
            raise DataError(
                f"{name!r} fits the name pattern {self.text!r} in two ways: {lazy} and "
                f"{greedy}. Say what the fields may hold{self._example(text)}."
            )
        return lazy

    def _example(self, text: str) -> str:
        """A narrower pattern that fits in one way: the last fields hold none of the separators."""
        separators = sorted(set(_PLACEHOLDER.sub("", self.text)) - set(string.ascii_letters))
        narrow = f"[^{re.escape(''.join(separators))}]+" if separators else r"\d+"
        for count in range(1, min(len(self.fields), _MOST_NARROWED) + 1):
            for fields in combinations(self.fields[::-1], count):
                pattern = self.text
                for field in fields:
                    pattern = pattern.replace(f"{{{field}}}", f"{{{field}:{narrow}}}")
                lazy, greedy = NamePattern(pattern)._fits(text)
                if lazy is not None and lazy == greedy:
                    return f", as in '{pattern}'"
        return r", as {well:[A-H]\d\d} does"
