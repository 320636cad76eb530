"""Starting a process quickly."""

import gc
import os
import sys
from collections.abc import Coroutine
from importlib import import_module
from types import ModuleType


def import_twisted() -> None:
    """Loads the reactor and AMP, but not what they import only for methods that we never call.

    Twisted is left without asyncio and its own TLS, so this is for our processes only, and never for a user's.
    """
    if "twisted.internet.tcp" in sys.modules:
        return
    stand_ins: dict[str, ModuleType | None] = {
        name: _stand_in(name) for name in ("http.cookiejar", "decimal", "pickle")
    }
    stand_ins["OpenSSL"] = stand_ins["ctypes"] = None  # Twisted does without these.
    stand_ins["asyncio"] = _stand_in(
        "asyncio", iscoroutine=lambda value: isinstance(value, Coroutine), AbstractEventLoop=object, Future=object
    )
    stand_ins = {name: module for name, module in stand_ins.items() if name not in sys.modules}
    was_collecting = gc.isenabled()
    gc.disable()
    sys.modules.update(stand_ins)  # type: ignore[arg-type]
    try:
        import jobmesh.protocols.net.link  # noqa: F401
    finally:
        for name, module in stand_ins.items():
            _withdraw(name, module)
        gc.freeze()
        if was_collecting:
            gc.enable()


def _stand_in(name: str, **members: object) -> ModuleType:
    """Has these members, and loads the real module for any other."""

    def forward(member: str) -> object:
        if member.startswith("__"):
            raise AttributeError(member)
        _withdraw(name, module)
        return getattr(import_module(name), member)

    module = ModuleType(name)
    vars(module).update(members, __getattr__=forward)
    return module


def _withdraw(name: str, stand_in: ModuleType | None) -> None:
    if sys.modules.get(name, False) is stand_in:
        del sys.modules[name]


def python_tag() -> str:
    """Equal on two interpreters that can run each other's bytecode."""
    return f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


def module_command(module: str, *flags: str) -> list[str]:
    """Runs `module.main()` on this interpreter and this very jobmesh, whatever the directory holds."""
    root = os.path.dirname(os.path.dirname(sys.modules["jobmesh"].__file__ or ""))
    code = (
        f"import sys; sys.path[:] = [p for p in sys.path if p]; root = {root!r}; "
        "root in sys.path or sys.path.insert(len(sys.path) * sys.flags.no_site, root); "
        f"from {module} import main; main()"
    )
    return [sys.executable, *flags, "-c", code]


def restore_locale() -> None:
    """Python sets LC_CTYPE where it was given no locale, and tasks must not inherit that."""
    if "LC_CTYPE" in os.environ and os.path.exists("/proc/self/environ"):
        with open("/proc/self/environ", "rb") as file:
            given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        del os.environb[b"LC_CTYPE"]
        if b"LC_CTYPE" in given:
            os.environb[b"LC_CTYPE"] = given[b"LC_CTYPE"]
