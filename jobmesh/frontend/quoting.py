"""Puts values into shell text so that each stays text, whatever quoting it stands in.

    first, second = quoters([b'cp "', b'" ', b".bak"])
    b'cp "' + first(name) + b'" ' + second(name) + b".bak"

The text is read once, as far as its quoting goes, and each gap in it gets a function that suits its place.
Where no spelling would keep a value text, as in arithmetic, that function raises JobmeshError.
"""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

from jobmesh.protocols.errors import JobmeshError

Quoter = Callable[[bytes], bytes]

_GAP = b"\0"
_SAFE = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./"
_MOST_NESTED = 100


def quote(value: bytes) -> bytes:
    """For a value that stands outside all quotes."""
    if value and not value.translate(None, _SAFE):
        return value
    return _enclose(value)


def quoters(pieces: Sequence[bytes]) -> list[Quoter]:
    """One for each gap between the pieces. Neither they nor the values may hold a NUL byte."""
    if any(_GAP in piece for piece in pieces):
        raise JobmeshError("a command cannot hold a NUL byte")
    text = _GAP.join(pieces)
    if len(pieces) == 1 or not text.translate(None, _SAFE + b"\0 "):
        return [quote] * (len(pieces) - 1)
    return _Reader(text, 0).commands()


def fill(pieces: Sequence[bytes], values: Sequence[bytes]) -> bytes:
    """The pieces, with a value in each gap."""
    gaps = zip(quoters(pieces), values, pieces[1:], strict=True)
    return pieces[0] + b"".join(quoter(value) + piece for quoter, value, piece in gaps)


def is_outside_quotes(quoter: Quoter) -> bool:
    try:
        return quoter(b" ") == b"' '"
    except JobmeshError:
        return False


def _enclose(value: bytes) -> bytes:
    if b"'" not in value:
        return b"'" + value + b"'"
    return (b"'" + _in_single_quotes(value) + b"'").removeprefix(b"''").removesuffix(b"''")


def _escape(special: bytes, value: bytes) -> bytes:
    for at in range(len(special)):
        value = value.replace(special[at : at + 1], b"\\" + special[at : at + 1])
    return value


def _in_single_quotes(value: bytes) -> bytes:
    return value.replace(b"'", b"'\"'\"'")


def _in_double_quotes(value: bytes) -> bytes:
    return _escape(b'\\$`"', value).replace(b"!", b"\"'!'\"")  # `!` matters if the line is pasted at a prompt


def _in_dollar_quotes(value: bytes) -> bytes:
    return b"'" + _enclose(value) + b"$'" if b"'" in value or b"\\" in value else value


def _in_comment(value: bytes) -> bytes:
    return quote(value.replace(b"\n", b" "))


def _before_redirection(value: bytes) -> bytes:
    return _enclose(value) if value.isdigit() else quote(value)


def _refuse(value: bytes, place: str) -> NoReturn:
    raise JobmeshError(f"the value {os.fsdecode(value[:200])!r} would not stay text {place}")


def _only_plain(place: str, value: bytes) -> bytes:
    if not value or value.translate(None, _SAFE):
        _refuse(value, f"{place}: assign it to a variable first")
    return value


def _through(outer: Quoter, inner: Quoter) -> Quoter:
    return lambda value: outer(inner(value))


def _after(prefix: bytes, inner: Quoter) -> Quoter:
    return lambda value: prefix + inner(value)


class _Style(NamedTuple):
    """How values are written in one kind of text that the shell expands."""

    plain: Quoter
    after_backslash: Quoter
    after_name: Quoter  # as in `$name`, which the value must not lengthen
    backquoted: bytes = b"\\$`"  # what a backslash escapes in backquotes here


def _strict(place: str) -> _Style:
    only = partial(_only_plain, place)
    return _Style(only, only, only)


def _quoted(plain: Quoter, nothing: bytes, backquoted: bytes = b"\\$`") -> _Style:
    return _Style(plain, _after(b"\\", plain), _after(nothing, plain), backquoted)


_BARE = _Style(quote, _after(b"\n", quote), _enclose)
_DOUBLE = _quoted(_in_double_quotes, b'""', b'\\$`"')
_HERE = _quoted(partial(_escape, b"\\$`"), b"${0:+}")
_ARITHMETIC = _strict("in arithmetic")
_BRACES = _strict("inside ${...}")
_DOUBLE_IN_BRACES = _BRACES._replace(plain=partial(_escape, b'\\$`"'))
_WORD_IN_BRACES = _BRACES._replace(plain=lambda value: b'"' + _DOUBLE_IN_BRACES.plain(value) + b'"')

SHELL_WORD = r"""(?:[^\s;&|()<>'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
_EXPANSION = rb"\0|\\.?|`|\$(?:\(\(?|[{\[\0$]|[A-Za-z_]\w*\0)"
_COMMAND_TOKEN = (
    _EXPANSION
    + rb"""|\$'|['"\n)]|\(\(?|<<<|<<-?[ \t]*%s|(?<![^\s;&|()])(?:\#|(?:case|esac)(?![^\s;&|()]))"""
    % SHELL_WORD.encode()
)
_COMMAND_START = rb"(?:\A|[;&|(){!\n]|\b(?:if|then|elif|else|while|until|do|time|in|esac))[ \t]*\Z"


class _Reader:
    """Each method reads one construct to its end, and notes a quoter for each gap that it passes."""

    def __init__(self, text: bytes, depth: int) -> None:
        self._text, self._at, self._depth = text, 0, depth
        self._found: list[Quoter] = []

    def _next(self, pattern: bytes) -> bytes:
        match = re.compile(pattern, re.DOTALL).search(self._text, self._at)
        self._at = match.end() if match else len(self._text)
        return match[0] if match else b""

    def _take(self, pattern: bytes) -> bytes:
        match = re.compile(pattern, re.DOTALL).match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match[0] if match else b""

    def _note(self, text: bytes, quoter: Quoter) -> None:
        self._found += [quoter] * text.count(_GAP)

    def commands(self, nested: bool = False) -> list[Quoter]:
        opened: list[bytes] = []  # brackets, and each `case`, in which `)` ends a pattern
        here_documents: list[bytes] = []
        while token := self._next(_COMMAND_TOKEN):
            if token == b"(" or (token == b"case" and self._starts_command(token)):
                opened.append(token)
            elif token == b")" and nested and not opened:
                break
            elif token == b")" or (token == b"esac" and self._starts_command(token)):
                if opened[-1:] == [b"(" if token == b")" else b"case"]:
                    opened.pop()
            elif token == b"((":
                self._bracketed(b"()", 2, _ARITHMETIC)
            elif token == b"#":
                self._note(self._take(rb"[^\n]*"), _in_comment)
            elif token == b"\n":
                while here_documents:
                    self._here_document(here_documents.pop(0))
            elif token.startswith(b"<<") and token != b"<<<":
                self._note(token, partial(_refuse, place="as the delimiter of a here-document"))
                here_documents.append(token)
            elif token == b"'":
                self._note(self._take(rb"[^']*'?"), _in_single_quotes)
            elif token == b"$'":
                for part in re.findall(rb"\\.|\0", self._take(rb"(?:[^'\\]|\\.)*'?"), re.DOTALL):
                    self._note(part, _in_dollar_quotes if part == _GAP else _after(b"\\", _in_dollar_quotes))
            elif token == b'"':
                self.expanded(_DOUBLE)
            elif token == _GAP and self._text[self._at : self._at + 1] in (b"<", b">"):
                self._found.append(_before_redirection)
            else:
                self._expansion(token, _BARE)
        return self._found

    def _starts_command(self, word: bytes) -> bool:
        start = self._at - len(word)
        return bool(re.search(_COMMAND_START, self._text[max(0, start - 200) : start]))

    def expanded(self, style: _Style) -> list[Quoter]:
        """Text in double quotes, or the body of a here-document."""
        while (token := self._next(_EXPANSION if style is _HERE else _EXPANSION + b'|"')) not in (b"", b'"'):
            self._expansion(token, style)
        return self._found

    def _expansion(self, token: bytes, style: _Style) -> None:
        self._depth += 1
        if self._depth > _MOST_NESTED:
            raise JobmeshError(f"the command nests quotes and substitutions more than {_MOST_NESTED} deep")
        if token == b"$(":
            self.commands(nested=True)
        elif token in (b"$((", b"$["):
            self._bracketed(b"[]" if token == b"$[" else b"()", len(token) - 1, _ARITHMETIC)
        elif token == b"${":
            takes_word = self._take(rb"\w+(?::?[-=+?]|[%#])")
            self._bracketed(b"{}", 1, _WORD_IN_BRACES if takes_word and style in (_BARE, _DOUBLE) else _BRACES)
        elif token == b"`":
            body = self._take(rb"(?:[^`\\]|\\.)*")
            self._take(b"`")
            self._backquoted(body, style.backquoted)
        elif token == b"$\0":
            self._found.append(partial(_only_plain, "straight after a $"))
        elif token.endswith(_GAP):
            self._found.append({_GAP: style.plain, b"\\": style.after_backslash}.get(token[:1], style.after_name))
        self._depth -= 1

    def _backquoted(self, body: bytes, special: bytes) -> None:
        inner = re.sub(rb"\\([%s])" % re.escape(special), rb"\1", body)
        gaps = zip(_Reader(inner, self._depth).commands(), body.split(_GAP), strict=False)
        for quoter, before in gaps:
            if before.endswith(b"\\"):
                self._found.append(partial(_only_plain, "after a backslash in backquotes"))
            else:
                self._found.append(_through(partial(_escape, special), quoter))

    def _bracketed(self, brackets: bytes, depth: int, style: _Style) -> None:
        opening, closing = brackets[:1], brackets[1:]
        while depth and (token := self._next(_EXPANSION + rb"""|['"]|\%s|\%s""" % (opening, closing))):
            if token == closing:
                depth -= 1
            elif token == opening:
                depth += 0 if token == b"{" else 1  # The shell does not pair bare braces.
            elif token == b"'":
                self._note(self._take(rb"[^']*'?"), _BRACES.plain if opening == b"{" else style.plain)
            elif token == b'"':
                self.expanded(_DOUBLE_IN_BRACES if style is _WORD_IN_BRACES else style)
            else:
                self._expansion(token, style)

    def _here_document(self, operator: bytes) -> None:
        indented = operator.startswith(b"<<-")
        word = operator.removeprefix(b"<<").removeprefix(b"-").lstrip()
        delimiter = re.sub(rb"""\\(.)|'([^']*)'|"([^"]*)\"""", rb"\1\2\3", word)
        end = re.compile(rb"^%s%s$" % (rb"\t*" if indented else b"", re.escape(delimiter)), re.MULTILINE)
        match = end.search(self._text, self._at)
        body = self._text[self._at : match.start() if match else None]
        self._at += len(body) + len(match[0] if match else b"")
        pieces = body.split(_GAP)
        inner: list[Quoter] = [bytes] * (len(pieces) - 1)
        if word == delimiter:
            inner = [_through(_unjoined, quoter) for quoter in _Reader(body, self._depth + 1).expanded(_HERE)]
        for index, quoter in enumerate(inner):
            before, after = (_GAP if index else b"\n") + pieces[index], pieces[index + 1] + _GAP
            line = before.rpartition(b"\n")[2], after.partition(b"\n")[0]
            self._found.append(_through(partial(_within_here_document, delimiter, indented, line), quoter))


def _unjoined(value: bytes) -> bytes:
    """In a here-document bash joins continued lines first, even those that a substitution has in quotes."""
    if b"\\\n" in value.replace(b"\\\\", b""):
        _refuse(value, "in a here-document, where a backslash joins lines")
    return value


def _within_here_document(delimiter: bytes, indented: bool, around: tuple[bytes, bytes], value: bytes) -> bytes:
    """Refuses a value that could end the document. A gap in the line around it might hold anything."""
    for line in (around[0] + value + around[1]).split(b"\n"):
        pattern = b".*".join(map(re.escape, (line.lstrip(b"\t") if indented else line).split(_GAP)))
        if line.lstrip(b"\t").startswith(delimiter + b")") or re.fullmatch(pattern, delimiter):
            _refuse(value, f"in a here-document that ends at {os.fsdecode(delimiter)}")
    if indented and (b"\n\t" in value or (value.startswith(b"\t") and not around[0].strip(b"\t"))):
        _refuse(value, "in a here-document that strips tabs")
    return value
