"""What a replacement string does to its value: `{.}` and its like, and those that --plus adds."""

import os
import re
from collections.abc import Callable
from functools import lru_cache, partial

from jobmesh.run.option_values import pattern

Modifier = Callable[[bytes], bytes]


def _without_extension(path: bytes) -> bytes:
    stem, dot, extension = path.rpartition(b".")
    return stem if dot and b"/" not in extension else path


def _base_name(path: bytes) -> bytes:
    return path.rpartition(b"/")[2]


def _folder(path: bytes) -> bytes:
    head, slash, _ = path.rstrip(b"/").rpartition(b"/")
    return head.rstrip(b"/") or (b"/" if slash or path.startswith(b"/") else b".")


def _last_extensions(count: int, path: bytes) -> bytes:
    """Empty if it has fewer."""
    extensions = _base_name(path).rsplit(b".", count)[1:]
    return b".".join(extensions) if len(extensions) == count else b""


def _without_extensions(count: int, path: bytes) -> bytes:
    """Unchanged if it has fewer."""
    return path.rsplit(b".", count)[0] if _base_name(path).count(b".") >= count else path


USUAL: dict[bytes, Modifier] = {
    b"": bytes,
    b".": _without_extension,
    b"/": _base_name,
    b"//": _folder,
    b"/.": lambda path: _without_extension(_base_name(path)),
}
PLUS: dict[bytes, Modifier] = {
    b"+/": lambda path: path.rpartition(b"/")[0],
    b"+.": partial(_last_extensions, 1),
    b"+..": partial(_last_extensions, 2),
    b"+...": partial(_last_extensions, 3),
    b"..": partial(_without_extensions, 2),
    b"...": partial(_without_extensions, 3),
    b"/..": lambda path: _without_extensions(2, _base_name(path)),
    b"/...": lambda path: _without_extensions(3, _base_name(path)),
    b"choose_k": bytes,  # These two also leave tasks out.
    b"uniq": bytes,
}


def _compiled(form: bytes, expression: bytes) -> re.Pattern[bytes]:
    pattern(os.fsdecode(expression))  # so that a fault is told in the user's own words
    return pattern(os.fsdecode(form % expression))


def _ungreedy(expression: bytes) -> bytes:
    """With a `?` after each `*` and `+` that is neither escaped nor in brackets."""

    def spell(found: re.Match[bytes]) -> bytes:
        return found[1] + b"?" if found[1] else found[0]

    return re.sub(rb"\\.|\[[^]]*\]|([*+])\??", spell, expression)


def _replacing(form: bytes, count: int, expression: bytes, text: bytes = b"") -> Modifier:
    """A count of 0 is for every match."""
    return partial(_compiled(form, expression).sub, lambda found: text, count=count)


def _recasing(form: bytes, count: int, change: Modifier, expression: bytes) -> Modifier:
    return partial(_compiled(form, expression).sub, lambda found: change(found[0]), count=count)


def _without_shortest_end(expression: bytes) -> Modifier:
    compiled = _compiled(b"(?s)(.*)(?:%s)$", _ungreedy(expression))
    return lambda value: found[1] if (found := compiled.match(value)) else value


# Those that are written as in bash. The first that fits counts.
_WITH_ARGUMENTS: list[tuple[bytes, Callable[..., Modifier]]] = [
    (rb":-([^}]+)", lambda default: lambda value: value or default),
    (rb":([0-9]{1,9})", lambda start: lambda value: value[int(start) :]),
    (rb":([0-9]{1,9}):([0-9]{1,9})", lambda start, size: lambda value: value[int(start) :][: int(size)]),
    (rb"##([^#}][^}]*)", partial(_replacing, b"^(?:%s)", 1)),
    (rb"#([^#}][^}]*)", lambda expression: _replacing(b"^(?:%s)", 1, _ungreedy(expression))),
    (rb"%%([^}]+)", partial(_replacing, b"(?:%s)$", 1)),
    (rb"%([^}]+)", _without_shortest_end),
    (rb"//([^}]+?)/([^}]*)", partial(_replacing, b"%s", 0)),
    (rb"/#([^}]+?)/([^}]*)", partial(_replacing, b"^(?:%s)", 1)),
    (rb"/%([^}]+?)/([^}]*)", partial(_replacing, b"(?:%s)$", 1)),
    (rb"/([^#%}/]+)/([^}]*)", partial(_replacing, b"%s", 1)),
    (rb"\^\^([^}]+)", partial(_recasing, b"%s", 0, bytes.upper)),
    (rb"\^([^}]+)", partial(_recasing, b"^(?:%s)", 1, bytes.upper)),
    (rb",,([^}]+)", partial(_recasing, b"%s", 0, bytes.lower)),
    (rb",([^}]+)", partial(_recasing, b"^(?:%s)", 1, bytes.lower)),
]
ANY_WITH_ARGUMENTS = b"|".join(form.replace(b"(", b"(?:") for form, _ in _WITH_ARGUMENTS)  # It has no groups.


@lru_cache(1000)
def modifier(kind: bytes) -> Modifier:
    """`kind` is what stands between the braces, less the position. Raises JobmeshError for a bad pattern."""
    if known := USUAL.get(kind) or PLUS.get(kind):
        return known
    return next(make(*found.groups()) for form, make in _WITH_ARGUMENTS if (found := re.fullmatch(form, kind)))
