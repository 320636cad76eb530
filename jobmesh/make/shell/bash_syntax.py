"""Finds the statements, pipelines and commands of a bash script, and where each stands in the text."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto


class Unreadable(Exception):
    """A mistake in the script, or a corner of bash that this does not know."""


class CommandKind(Enum):
    SIMPLE = auto()
    TEST = auto()  # `[[ ]]`
    ARITHMETIC = auto()
    COMPOUND = auto()  # braces, `if`, `case` or a loop
    SUBSHELL = auto()
    FUNCTION = auto()  # a definition; its one word is the name


@dataclass
class ShellCommand:
    start: int
    end: int = 0
    kind: CommandKind = CommandKind.SIMPLE
    words: list[bytes] = field(default_factory=list)  # as written, without the assignments in front
    is_redirected: bool = False
    conditions: list["Statements"] = field(default_factory=list)
    bodies: list["Statements"] = field(default_factory=list)
    substitutions: list["Statements"] = field(default_factory=list)


@dataclass
class ShellPipeline:
    start: int
    stages: list[ShellCommand]
    is_negated: bool = False
    operator: bytes = b""  # `&&` or `||`, if one follows


@dataclass
class ShellStatement:
    pipelines: list[ShellPipeline]
    is_background: bool = False
    read_next: set[bytes] = field(default_factory=set)  # `?` and `PIPESTATUS`, if the next command expands them


Statements = list[ShellStatement]


def _pattern(text: str) -> re.Pattern[bytes]:
    return re.compile(text.encode(), re.DOTALL)


_WORD_END = r"(?=[ \t\n;&|<>()]|\Z)"
_BLANKS = _pattern(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_KEYWORD = _pattern(rf"(?:if|while|until|for|select|case|function|coproc|\{{|\[\[){_WORD_END}")
_CLOSER = _pattern(rf"(?:then|elif|else|fi|do|done|esac|\}}){_WORD_END}|\)|;;&?|;&|\Z")
_PREFIX = _pattern(rf"(?:!|time(?:[ \t]+-p)?){_WORD_END}")
_AND_OR, _PIPE, _SEPARATOR = _pattern(r"&&|\|\|"), _pattern(r"\|&|\|(?!\|)"), _pattern(r";(?![;&])|&")
_REDIRECTION = _pattern(r"(?:\d+|\{\w+\})?(<<<|<<-?|<[>&]?(?!\()|>[>&|]?(?!\())|&>>?")
_ASSIGNMENT = _pattern(r"[A-Za-z_]\w*(?:\[[^]]*\])?\+?=")
_EMPTY_PARENTHESES = _pattern(r"\([ \t]*\)")
_TEST_FILLING, _TEST_END = _pattern(r"(?:[ \t\n&|<>()]|\\\n)*"), _pattern(rf"\]\]{_WORD_END}")
_STATUS = _pattern(r"(?:\$\{?|\b(?=P))(\?|PIPESTATUS)")
_HERE_DOCUMENT = _pattern(r"(?<!<)<<(?!<)")
_BACKQUOTED = _pattern(r"`(?:\\.|[^`\\])*`")
# What needs no closer look in each place.
_SINGLE_QUOTED = r"'[^']*'|\$'(?:\\.|[^'\\])*'"
_IN_WORD = _pattern(rf"""(?:[^ \t\n;&|<>()'"\\$`]+|\\.|{_SINGLE_QUOTED})*""")
_IN_BRACES = _pattern(rf"""(?:[^}}'"\\$`]+|\\.|{_SINGLE_QUOTED})*""")
_IN_PARENTHESES = _pattern(rf"""(?:[^()'"\\$`]+|\\.|{_SINGLE_QUOTED})*""")
_IN_DOUBLE_QUOTES = _pattern(r"""(?:[^"\\$`]+|\\.)*""")


def parse(text: bytes) -> Statements:
    try:
        return _Parser(text).block(b"")
    except RecursionError:
        raise Unreadable from None


class _Parser:
    def __init__(self, text: bytes, at: int = 0) -> None:
        self._text, self._at = text, at
        self._here_documents: list[re.Pattern[bytes]] = []  # the ends of those that begin on the next line
        self._command = ShellCommand(at)  # whose words are being read
        self._just_ended: ShellStatement | None = None
        self._closer = b""  # of the last block

    # Tokens.

    def _take(self, pattern: re.Pattern[bytes]) -> bytes:
        found = pattern.match(self._text, self._at)
        if found is None:
            return b""
        self._at = found.end()
        return found[0]

    def _skip(self, token: bytes) -> bool:
        is_there = self._text.startswith(token, self._at)
        self._at += len(token) if is_there else 0
        return is_there

    def _next(self, pattern: re.Pattern[bytes]) -> bytes:
        self._take(_BLANKS)
        return self._take(pattern)

    def _skip_lines(self) -> None:
        self._take(_BLANKS)
        while self._skip(b"\n"):
            for ending in self._here_documents:
                found = ending.search(self._text, self._at)
                self._at = found.end() if found else len(self._text)
            self._here_documents.clear()
            self._take(_BLANKS)

    # Statements.

    def block(self, *closers: bytes) -> Statements:
        statements: Statements = []
        while True:
            self._skip_lines()
            if _CLOSER.match(self._text, self._at):
                self._closer = self._take(_CLOSER)
                if self._closer not in closers:
                    raise Unreadable
                return statements
            pipelines = [self._pipeline()]
            while operator := self._next(_AND_OR):
                pipelines[-1].operator = operator
                self._skip_lines()
                pipelines.append(self._pipeline())
            self._just_ended = ShellStatement(pipelines, self._next(_SEPARATOR) == b"&")
            statements.append(self._just_ended)

    def _pipeline(self) -> ShellPipeline:
        pipeline = ShellPipeline(self._at, [])
        while prefix := self._next(_PREFIX):
            pipeline.is_negated |= prefix == b"!"
        pipeline.stages.append(self._stage())
        while self._next(_PIPE):
            self._skip_lines()
            pipeline.stages.append(self._stage())
        return pipeline

    def _stage(self) -> ShellCommand:
        outer = self._command
        command = self._command = ShellCommand(self._at)
        if self._arithmetic():
            command.kind = CommandKind.ARITHMETIC
        elif self._skip(b"("):
            command.kind, command.bodies = CommandKind.SUBSHELL, [self.block(b")")]
        elif keyword := self._take(_KEYWORD):
            command.kind = CommandKind.COMPOUND
            self._compound(keyword, command)
        command.end = self._at
        self._words_and_redirections(command)
        if command.end == command.start:
            raise Unreadable
        self._command, self._just_ended = outer, None
        return command

    def _words_and_redirections(self, command: ShellCommand) -> None:
        while command.kind is not CommandKind.FUNCTION:
            if operator := self._next(_REDIRECTION):
                command.is_redirected = True
                self._redirection(operator.lstrip(b"0123456789").rpartition(b"}")[2])
            elif command.kind is not CommandKind.SIMPLE:
                return
            elif word := self._word():
                if command.words or not _ASSIGNMENT.match(word):
                    command.words.append(word)
            elif len(command.words) == 1 and self._take(_EMPTY_PARENTHESES):
                self._function(command)
            else:
                return
            command.end = self._at

    def _redirection(self, operator: bytes) -> None:
        word = self._required_word()
        if operator in (b"<<", b"<<-"):
            name = word.translate(None, b"\\'\"")
            not_joined = rb"(?<![^\\]\\\n)" if name == word else b""
            tabs = rb"\t*" if operator == b"<<-" else b""
            self._here_documents.append(re.compile(rb"%s(?m:^)%s%s(?:\n|\Z)" % (not_joined, tabs, re.escape(name))))

    def _compound(self, keyword: bytes, command: ShellCommand) -> None:
        if keyword == b"{":
            command.bodies.append(self.block(b"}"))
        elif keyword == b"if":
            self._if(command)
        elif keyword in (b"while", b"until"):
            command.conditions.append(self.block(b"do"))
            command.bodies.append(self.block(b"done"))
        elif keyword in (b"for", b"select"):
            self._for(command)
        elif keyword == b"case":
            self._case(command)
        elif keyword == b"[[":
            command.kind = CommandKind.TEST
            while self._take(_TEST_FILLING) and not self._take(_TEST_END):
                self._required_word()
        elif keyword == b"function":
            command.words.append(self._required_word())
            self._next(_EMPTY_PARENTHESES)
            self._function(command)
        else:
            raise Unreadable

    def _function(self, command: ShellCommand) -> None:
        self._skip_lines()
        body = self._stage()
        self._at = body.end
        command.kind, command.bodies = CommandKind.FUNCTION, body.bodies or [[]]

    def _if(self, command: ShellCommand) -> None:
        while True:
            command.conditions.append(self.block(b"then"))
            command.bodies.append(self.block(b"elif", b"else", b"fi"))
            if self._closer != b"elif":
                break
        if self._closer == b"else":
            command.bodies.append(self.block(b"fi"))

    def _for(self, command: ShellCommand) -> None:
        self._take(_BLANKS)
        if not self._arithmetic():
            self._required_word()
            self._skip_lines()
            if self._skip(b"in"):
                self._take(_BLANKS)
                while self._word():
                    self._take(_BLANKS)
        self._next(_SEPARATOR)
        self._skip_lines()
        if self._word() != b"do":
            raise Unreadable
        command.bodies.append(self.block(b"done"))

    def _case(self, command: ShellCommand) -> None:
        self._required_word()
        self._skip_lines()
        if self._word() != b"in":
            raise Unreadable
        while True:
            self._skip_lines()
            self._skip(b"(")
            if self._required_word() == b"esac":
                return
            while self._next(_PIPE):
                self._required_word()
            if not self._skip(b")"):
                raise Unreadable
            command.bodies.append(self.block(b";;", b";&", b";;&", b"esac"))
            if self._closer == b"esac":
                return

    # Words.

    def _required_word(self) -> bytes:
        self._take(_BLANKS)
        if word := self._word():
            return word
        raise Unreadable

    def _word(self) -> bytes:
        start = self._at
        while True:
            self._take(_IN_WORD)
            before = self._text[self._at - 1 : self._at] if self._at > start else b""
            if self._skip(b"<(") or self._skip(b">("):
                self._substitution()
            elif before == b"=" and self._skip(b"("):
                self._array()
            elif before and before in b"?*+@!" and self._skip(b"("):
                self._up_to(b")", _IN_PARENTHESES)
            elif not self._expansion():
                return self._text[start : self._at]

    def _array(self) -> None:
        self._skip_lines()
        while not self._skip(b")"):
            self._required_word()
            self._skip_lines()

    def _expansion(self) -> bool:
        """Or text in double quotes. Returns whether one began here."""
        if self._skip(b'"'):
            self._up_to(b'"', _IN_DOUBLE_QUOTES)
        elif backquoted := self._take(_BACKQUOTED):
            if b"\\" not in backquoted:  # What bash then parses is not the text as it stands.
                inner = _Parser(self._text[: self._at - 1], self._at - len(backquoted) + 1)
                self._command.substitutions.append(inner.block(b""))
        elif self._text.startswith(b"$", self._at):
            self._note_status(_STATUS.match(self._text, self._at))
            self._at += 1
            if self._skip(b"{"):
                self._up_to(b"}", _IN_BRACES)
            elif not self._skip(b"$") and not self._arithmetic() and self._skip(b"("):
                self._substitution()
        else:
            return False
        return True

    def _note_status(self, found: re.Match[bytes] | None) -> None:
        if found and self._just_ended is not None:
            self._just_ended.read_next.add(found[1])

    def _up_to(self, closer: bytes, filling: re.Pattern[bytes]) -> None:
        while True:
            self._take(filling)
            if self._skip(closer):
                return
            if filling is _IN_PARENTHESES and self._skip(b"("):
                self._up_to(b")", _IN_PARENTHESES)
            elif not self._expansion():
                raise Unreadable

    def _arithmetic(self) -> bool:
        """Two opening parentheses may also begin a subshell in a subshell."""
        start, substitutions = self._at, len(self._command.substitutions)
        if not self._skip(b"(("):
            return False
        self._up_to(b")", _IN_PARENTHESES)
        if self._skip(b")"):
            self._note_status(_STATUS.search(self._text, start, self._at))
            return True
        self._at = start
        del self._command.substitutions[substitutions:]
        return False

    def _substitution(self) -> None:
        outer, self._here_documents = self._here_documents, []
        start, block = self._at, self.block(b")")
        # Bash 5.2 runs a substitution from its own printing of it, which loses semicolons after a here-document.
        if not _HERE_DOCUMENT.search(self._text, start, self._at):
            self._command.substitutions.append(block)
        self._here_documents = outer + self._here_documents
