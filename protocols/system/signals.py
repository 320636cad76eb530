"""Signals go to a node by name, since systems number them differently: USR1 is 10 on Linux and 30 on macOS."""

import re
import signal

# In the order of their numbers on Linux, from 1.
_NAMES = (
    *("HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM"),
    *("TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ", "VTALRM", "PROF"),
    *("WINCH", "IO", "PWR", "SYS"),
)
_FIRST_REAL_TIME = 34
_ALIASES = {"IOT": "ABRT", "CLD": "CHLD", "POLL": "IO", "RTMIN": "RTMIN+0", "RTMAX": "RTMIN+30"}
_REAL_TIME = re.compile(r"RTMIN\+([12]?[0-9]|30)")


def parse_signal(text: str) -> str:
    """From a name, or a number as `kill` takes it on this machine. Raises ValueError if no node has that signal."""
    name = _local_name(int(text)) if text.isdecimal() else text.upper().removeprefix("SIG")
    name = _ALIASES.get(name, name)
    if name not in _NAMES and not _REAL_TIME.fullmatch(name):
        raise ValueError(f"there is no signal {text}")
    return name


def _local_name(number: int) -> str:
    if hasattr(signal, "SIGRTMIN") and number >= signal.SIGRTMIN:
        return f"RTMIN+{number - signal.SIGRTMIN}"
    return next((name for name in _NAMES if getattr(signal, f"SIG{name}", None) == number), "")


def linux_number(name: str) -> int:
    """For an unknown name it is 0, which does nothing to a process."""
    if real_time := _REAL_TIME.fullmatch(name):
        return _FIRST_REAL_TIME + int(real_time[1])
    return _NAMES.index(name) + 1 if name in _NAMES else 0


def describe_signal(number: int) -> str:
    """The signal that ended a task, which its result gives by Linux's number."""
    own = getattr(signal, f"SIG{_NAMES[number - 1]}", None) if 0 < number <= len(_NAMES) else None
    return f"signal {number} ({signal.strsignal(own)})" if own else f"signal {number}"


def describe_exit(code: int) -> str:
    """A task's exit status, or minus the signal that ended it."""
    return f"exit status {code}" if code > 0 else describe_signal(-code)
