"""Patterns that name the fields in files' names."""

import re

from kmedist.errors import DataError, OptionError

_PLACEHOLDER = re.compile(r"\{(\w+)(?::((?:[^{}]|\{[^{}]*\})+))?\}|\*")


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

    def match(self, text: str, name: str) -> dict[str, str] | None:
        """The fields in a form of the file name ``name``, or None if it does not fit."""
        lazy = self._lazy.fullmatch(text)
        greedy = self._greedy.fullmatch(text)
        if lazy is None or greedy is None:
            return None
        if lazy.groupdict() != greedy.groupdict():
            raise DataError(
                f"{name!r} fits the name pattern {self.text!r} in two ways: {lazy.groupdict()} and "
                f"{greedy.groupdict()}. Say what a field may hold, as in "
                f"{{{self.fields[-1]}:[^_]+}}."
            )
        return lazy.groupdict()
