"""Turns a value into a line of shell text."""

import os
import shlex
from collections.abc import Sequence


class Template:
    def __init__(self, words: Sequence[bytes]) -> None:
        text = b" ".join(words)
        # With no command, or `{}` for a command, the values are the commands.
        self._raw = not words or (b"{}" in words[0] and b"=" not in words[0].partition(b"{}")[0])
        self._pieces = (text if b"{}" in text else (text + b" {}").lstrip()).split(b"{}")

    def fill(self, value: bytes) -> bytes:
        return (value if self._raw else os.fsencode(shlex.quote(os.fsdecode(value)))).join(self._pieces)
