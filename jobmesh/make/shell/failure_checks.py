"""Adds checks to a rule's script, so that it stops at a command or pipeline stage that fails, and names it.

`set -e -o pipefail` would not do. It misses a failure in front of `&&`, reaches into the files that a script sources,
and takes SIGPIPE for a failure, so that `if seq 99999 | grep -q 1` goes the wrong way without a word.
"""

import re
from collections import Counter
from typing import NamedTuple

from jobmesh.frontend.quoting import quote
from jobmesh.make.shell import bash_syntax
from jobmesh.make.shell.bash_syntax import CommandKind, ShellCommand, ShellPipeline, ShellStatement, Statements

_MOST_SHOWN_BYTES = 200
_MAY_HAVE_SEVERAL_COMMANDS = re.compile(rb"[;&|\n(`]")
_QUESTION = re.compile(rb"(?:test|\[|command -v|cmp -s|[ez]?grep (?:.* )?(?:-[a-zA-Z]*q[a-zA-Z]*|--quiet))(?: |$)")
_COUNTING = re.compile(rb"\+\+|--|(?<![=!<>])=(?!=)")  # `((n++))` has status 1 if n was 0
_WAITS, _MANAGES_ITS_JOBS = re.compile(rb"\bwait\b"), re.compile(rb"\$\{?!|\b(?:p?kill|jobs)\b")

# All on the script's first line, so that bash's messages have the right numbers. A subshell cannot end the script
# by its status, which may be dropped, so it sends a signal that harms no process that has taken over the number.
_PRELUDE = (
    b"trap 'exit 1' URG; "
    b"_jobmesh_failed() { "
    b"if (($2 == 141 && BASHPID != $$)) && [[ -p /dev/stdout ]]; then return 141; fi; "
    b"""printf 'jobmesh: `%s` failed with status %d\\n' "${_jobmesh_commands[$1]}" "$2" >&"${_jobmesh_stderr-2}"; """
    b'((BASHPID == $$)) || kill -URG "$$" 2>/dev/null; exit "$2"; }; '
    b"_jobmesh_stages() { "
    b"local _number=$1; shift; "
    b"while (($# > 1 && ($1 == 0 || $1 == 141))); do shift; ((_number < 0 || ++_number)); done; "
    b'if (($1 && _number >= 0)); then _jobmesh_failed "$_number" "$1"; else return "$1"; fi; }; '
)
_KEEP_STDERR = b"exec {_jobmesh_stderr}>&2; "
# Unlike a command, arithmetic leaves `$_` as it is.
_CHECK = b'; ((_jobmesh_status = $?, _jobmesh_status == 0)) || _jobmesh_failed %d "$_jobmesh_status"; }'
_CHECK_STAGES = b'; _jobmesh_stages %d "${PIPESTATUS[@]}"; }'
_ONLY_STATUS = -1  # in place of a command's number: the script itself tests the pipeline


class _Context(NamedTuple):
    is_tested: bool = False  # The script looks at the status, so a failure must not end it.
    is_last: bool = True  # The status is the script's or a function's.
    is_checked: bool = False  # The status is that of a compound command, which has a check after it.


def strict(script: bytes) -> bytes:
    """A lone command stays as it is, and so may start without a shell."""
    if not _MAY_HAVE_SEVERAL_COMMANDS.search(script):
        return script
    try:
        return _Checks(script, bash_syntax.parse(script)).script()
    except bash_syntax.Unreadable:
        return b"set -e -o pipefail; " + script


class _Checks:
    def __init__(self, text: bytes, block: Statements) -> None:
        self._text = text
        self._insertions: list[tuple[int, bytes]] = []
        self._shown: list[bytes] = []  # each command that has a check
        self._options = {b"errexit": True, b"pipefail": True}
        self._functions: list[ShellCommand] = []
        self._checked_calls: Counter[bytes] = Counter()
        self._may_hide_stderr = False
        self._checks_background = bool(_WAITS.search(text)) and not _MANAGES_ITS_JOBS.search(text)
        self._block(block, _Context())
        while self._functions:  # Callers are commonly defined after what they call.
            self._function(self._functions.pop())

    def script(self) -> bytes:
        if not self._insertions or self._shown == [self._text]:
            return self._text
        shown = (text.partition(b"\n")[0][:_MOST_SHOWN_BYTES] for text in self._shown)
        keep_stderr = _KEEP_STDERR if self._may_hide_stderr else b""
        pieces = [_PRELUDE, keep_stderr, b"_jobmesh_commands=(%s); " % b" ".join(map(quote, shown))]
        copied = 0
        for at, insertion in sorted(self._insertions, key=lambda pair: pair[0]):
            pieces += self._text[copied:at], insertion
            copied = at
        return b"".join((*pieces, self._text[copied:]))

    def _function(self, function: ShellCommand) -> None:
        """Checks would end the script where a caller wants a status, and cannot travel with an exported function."""
        (name,) = function.words
        mentions = len(re.findall(rb"(?<![\w$./-])%s(?![\w=./-])" % re.escape(name), self._text))
        calls = self._checked_calls[name]
        if calls and mentions == calls + 1:  # The other one is its definition.
            self._options = dict.fromkeys(self._options, True)
            for body in function.bodies:
                self._block(body, _Context())

    def _block(self, block: Statements, context: _Context) -> None:
        for statement in block:
            own_context = context if statement is block[-1] else _Context(context.is_tested, is_last=False)
            self._statement(statement, own_context)

    def _statement(self, statement: ShellStatement, context: _Context) -> None:
        pipelines = statement.pipelines
        if statement.is_background and not self._checks_background:
            return  # `$!` must be the command's own process.
        last_fallback = max((index for index, each in enumerate(pipelines) if each.operator == b"||"), default=-1)
        has_guard = False
        for index, pipeline in enumerate(pipelines):
            is_guard = pipeline.operator == b"&&" and _is_question(pipeline)
            has_guard |= is_guard and index > last_fallback
            is_tested = context.is_tested or bool(statement.read_next) or is_guard or index <= last_fallback
            self._pipeline(pipeline, context._replace(is_tested=is_tested), b"PIPESTATUS" in statement.read_next)
        if has_guard and context.is_checked and not (context.is_last or context.is_tested or statement.is_background):
            self._insertions.append((pipelines[-1].stages[-1].end, b"; :"))

    def _pipeline(self, pipeline: ShellPipeline, context: _Context, reads_stages: bool) -> None:
        stages, is_question = pipeline.stages, _is_question(pipeline)
        is_tested = context.is_tested or not self._options[b"errexit"]
        check = b""
        if len(stages) > 1 and self._options[b"pipefail"] and not reads_stages and not is_question:
            check = _CHECK_STAGES % (_ONLY_STATUS if is_tested else len(self._shown))
            self._shown += [self._text[stage.start : stage.end] for stage in stages if not is_tested]
        elif not is_tested and (pipeline.is_negated or self._can_fail(stages[-1])):
            check = _CHECK % len(self._shown)
            self._shown.append(self._text[pipeline.start : stages[-1].end])
        if check:
            self._insertions.append((pipeline.start, b"{ "))
        inside = _Context(is_tested or is_question, context.is_last, context.is_checked or bool(check))
        for stage in stages:
            self._command(stage, inside)
        if check:
            self._insertions.append((stages[-1].end, check))

    def _can_fail(self, command: ShellCommand) -> bool:
        """Other than by a command within it, which has its own check."""
        if command.kind is CommandKind.ARITHMETIC:
            return not _COUNTING.search(self._text, command.start, command.end)
        if command.kind in (CommandKind.COMPOUND, CommandKind.FUNCTION):
            return command.is_redirected
        return bool(command.words) or not self._text.startswith(b"<", command.start)  # `$(< file)` must stay so.

    def _command(self, command: ShellCommand, context: _Context) -> None:
        if command.kind is CommandKind.FUNCTION:
            self._functions.append(command)
            return
        name = command.words[0] if command.words else b""
        if not context.is_tested:
            self._checked_calls[name] += 1
        self._may_hide_stderr |= command.is_redirected and (command.kind is not CommandKind.SIMPLE or name == b"exec")
        options = dict(self._options)
        for block in command.substitutions:
            self._block(block, context._replace(is_last=False))
            self._options = dict(options)
        for block in command.conditions:
            self._block(block, _Context(is_tested=True))
        for block in command.bodies:
            self._block(block, context)
        if command.kind is CommandKind.SUBSHELL:
            self._options = options
        elif name == b"set":
            self._set(command.words[1:])

    def _set(self, arguments: list[bytes]) -> None:
        """`set +e` and `set +o pipefail` do what their author expects, for the text that follows."""
        turns_on = True
        for argument in arguments:
            if re.fullmatch(rb"[-+][a-zA-Z]+", argument):
                turns_on = argument.startswith(b"-")
                if b"e" in argument:
                    self._options[b"errexit"] = turns_on
            elif argument in self._options:
                self._options[argument] = turns_on
            elif argument == b"--":
                return


def _is_question(pipeline: ShellPipeline) -> bool:
    """Whether its status is an answer, so that in front of `&&` it stands for an `if`."""
    last = pipeline.stages[-1]
    if pipeline.is_negated or last.kind in (CommandKind.TEST, CommandKind.ARITHMETIC):
        return True
    return last.kind is CommandKind.SIMPLE and bool(_QUESTION.match(b" ".join(last.words)))
