"""Starting and ending a process of our own quickly. Never for a process that belongs to the user."""

import gc
import os
import sys


def import_twisted() -> None:
    """Loads the reactor and AMP without pyOpenSSL, which they would pull in for methods that we never call.

    `jobmesh.protocols.tls` still works afterwards.
    """
    if "twisted.internet.tcp" in sys.modules:
        return
    gc.disable()
    _import_lazily("http.cookiejar")  # Twisted only names it, and it brings an HTTP client and a mail parser along.
    sys.modules["OpenSSL"] = None  # type: ignore[assignment]
    try:
        import jobmesh.protocols.link  # noqa: F401
    finally:
        del sys.modules["OpenSSL"]
        gc.freeze()
        gc.enable()


def _import_lazily(name: str) -> None:
    from importlib import util

    if name not in sys.modules and (spec := util.find_spec(name)) and spec.loader:
        spec.loader = util.LazyLoader(spec.loader)
        module = sys.modules[name] = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        package, _, attribute = name.rpartition(".")
        setattr(sys.modules[package], attribute, module)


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
