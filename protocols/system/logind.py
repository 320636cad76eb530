"""Whether systemd-logind will kill this process when its user logs out. Neither `setsid` nor `nohup` escapes that."""

import os
import sys

CAUSE = "systemd-logind kills a login's processes when it ends (KillUserProcesses)"
_MANAGER = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
_ANSWER_SECONDS = 2


def kills_at_logout() -> bool:
    """It asks logind itself, since the default is chosen when systemd is built. In doubt, False."""
    if "XDG_SESSION_ID" not in os.environ:
        return False
    import pwd
    import subprocess

    def ask(action: str, *arguments: str) -> list[str]:
        command = ["busctl", action, *_MANAGER, *arguments]
        printed = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_ANSWER_SECONDS
        )
        return os.fsdecode(printed).splitlines()

    try:
        user = pwd.getpwuid(os.getuid()).pw_name
        is_on, only, excluded = ask("get-property", "KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers")
        # logind's own order: an exclusion, which is root's unless one is set, then the list, and then the switch.
        if user in (_names(excluded) or ["root"]) or not (user in _names(only) if _names(only) else is_on == "b true"):
            return False
        ask("call", "GetSessionByPID", "u", str(os.getpid()))  # It fails in a unit of one's own, which is safe.
    except (OSError, KeyError, ValueError, subprocess.SubprocessError):
        return False
    return True


def _names(printed: str) -> list[str]:
    """busctl prints a list as `as 2 "ann" "bob"`."""
    return printed.split('"')[1::2]


def warn(daemon: str, command: str) -> None:
    """For a daemon that the user starts, while it still has the user's stderr."""
    if kills_at_logout():
        remedy = f"Run `loginctl enable-linger`, and start it with `systemd-run --user --scope {command}`"
        print(f"jobmesh: {daemon} will end when you log out: {CAUSE}. {remedy}", file=sys.stderr, flush=True)
