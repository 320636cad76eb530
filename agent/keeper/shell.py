"""How shell text is run, and when it can do without its shell, which costs twice as much as a small program."""

Redirected = tuple[list[bytes], list[tuple[bytes, bytes]]]  # an argument vector, and each operator and file
_PLAIN = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./,:+@=% "
# Keywords and builtins of bash and dash. Several are programs too, which behave differently.
_SHELL_WORDS = frozenset(
    b""". : alias bg bind break builtin caller case cd chdir command compgen complete compopt continue coproc
    declare dirs disown do done echo elif else enable esac eval exec exit export false fc fg fi for function
    getopts hash help history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray
    readonly return select set shift shopt source suspend test then time times trap true type typeset ulimit
    umask unalias unset until wait while""".split()
)
_START_UP_VARIABLES = (b"BASH_ENV", b"SHELLOPTS", b"BASHOPTS")


def shell_command(shell: tuple[bytes, ...], line: bytes, longest: int) -> list[bytes]:
    """Text that is too long for one argument goes in several, which a Bourne shell joins again."""
    if len(line) <= longest or shell[0].rpartition(b"/")[2] not in (b"sh", b"bash", b"dash", b"ksh", b"zsh"):
        return [*shell, b"-c", line]
    pieces = [line[at : at + longest] for at in range(0, len(line), longest)]
    joined = b"".join([b"${%d}" % number for number in range(1, len(pieces) + 1)])
    return [*shell, b"-c", b'eval "set --; %s"' % joined, shell[0], *pieces]


def is_skippable(shell: tuple[bytes, ...], env: dict[bytes, bytes]) -> bool:
    """Whether this shell does nothing of its own before it runs a command."""
    return (
        len(shell) == 1
        and shell[0].rpartition(b"/")[2] in (b"sh", b"bash", b"dash")
        and not any(name in env for name in _START_UP_VARIABLES)
    )


def plain_words(line: bytes, env: dict[bytes, bytes]) -> list[bytes] | None:
    """The argument vector of a line that holds only a program and literal words, or else None."""
    if b"'" not in line:
        if line.translate(None, _PLAIN):
            return None
        words = line.split()
    else:
        pieces = line.split(b"'")
        if len(pieces) % 2 == 0 or b"".join(pieces[::2]).translate(None, _PLAIN):
            return None
        # Quoted text may hold any byte but NUL, so NUL can mark the spaces that separate words.
        pieces[::2] = [piece.replace(b" ", b"\0") for piece in pieces[::2]]
        words = [word.replace(b"'", b"") for word in b"'".join(pieces).split(b"\0") if word]
    if not words:
        return None
    program = words[0]
    if program in _SHELL_WORDS or b"=" in program or program[:1] in b"%-+" or b"BASH_FUNC_%s%%%%" % program in env:
        return None
    return words


def redirected(line: bytes, env: dict[bytes, bytes]) -> Redirected | None:
    """For plain words that end in `< FILE`, `> FILE` or `>> FILE`."""
    redirections: list[tuple[bytes, bytes]] = []
    while len(parts := line.rsplit(b" ", 2)) == 3 and parts[1] in (b"<", b">", b">>"):
        line, operator, path = parts
        if not path or path.translate(None, _PLAIN):
            return None
        redirections.insert(0, (operator, path))
    if not redirections:
        return None
    # With no option and no backslash, the program does what every shell's builtin does.
    if line.startswith(b"echo ") and b"\\" not in line and b"BASH_FUNC_echo%%" not in env:
        words = plain_words(b"/bin/" + line, env)
        return None if not words or b"".join(words[1:2]).startswith(b"-") else (words, redirections)
    words = plain_words(line, env)
    return (words, redirections) if words else None
