"""The private names of Python and of libraries that the source uses, each with a test of what we rely on.

The scan sees imports, attributes, `getattr` and the like with a literal name, and what a subclass shares with a
library's class. It misses `value._name` if our own source has a `_name` too and `value` is no imported name.
"""

import ast
import enum
import inspect
import logging
import os
import pkgutil
import posix
import re
import threading
from collections import defaultdict
from concurrent import futures
from typing import Generic, TypeVar

from tests.support.processes import ROOT
from tests.support.programs import run_program

LISTED = set()
DOCUMENTED = {"_replace", "_fields", "_field_defaults", "_make", "_asdict", "_exit", "_thread", "_value_"}
NAMING_CALLS = {"getattr", "hasattr", "setattr", "delattr", "import_module"}


def relies_on(*names):
    LISTED.update(names)
    return lambda test: test


def private_parts(dotted):
    return {part for part in dotted.split(".") if re.fullmatch(r"_[a-zA-Z]\w*", part)} - DOCUMENTED


def root_of(node):
    """The `a` of `a.b.c`."""
    return root_of(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def foreign_imports(nodes):
    """Pairs of the name that is bound and the dotted name that is imported."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if not (prefix + alias.name).startswith("jobmesh"):
                    yield alias.asname or alias.name, prefix + alias.name


def defined_in(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and getattr(node.value, "id", "") == "self"
        ):
            yield node.attr


def names_in(cls):
    nodes = list(ast.walk(cls))
    return {*defined_in(nodes), *(node.attr for node in nodes if isinstance(node, ast.Attribute))}


def members_of(dotted):
    """Of a library's class, with those that only its instances have."""
    cls = pkgutil.resolve_name(dotted)
    members = set(dir(cls))
    for ancestor in getattr(cls, "__mro__", ()):
        try:
            members.update(re.findall(r"self\.(\w+) = ", inspect.getsource(ancestor)))
        except (TypeError, OSError):
            pass  # It is built in.
    return members


def scan(sources):
    """The files that use each private name."""
    trees = {path: list(ast.walk(ast.parse(text))) for path, text in sources.items()}
    ours = {name for nodes in trees.values() for name in defined_in(nodes)}
    users = defaultdict(set)
    for path, nodes in trees.items():
        imports = list(foreign_imports(nodes))
        imported, used = dict(imports), [dotted for _, dotted in imports]
        for node in nodes:
            if isinstance(node, ast.Attribute):
                if node.attr not in ours or root_of(node) in imported:
                    used.append(node.attr)
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", root_of(node.func)) in NAMING_CALLS:
                is_foreign = bool(node.args) and root_of(node.args[0]) in imported
                literals = [str(argument.value) for argument in node.args[:2] if isinstance(argument, ast.Constant)]
                used += [literal for literal in literals if is_foreign or literal not in ours]
            elif isinstance(node, ast.ClassDef):
                for base in node.bases:
                    first, dot, rest = ast.unparse(base).partition("[")[0].partition(".")
                    if first in imported:
                        used += members_of(imported[first] + dot + rest) & names_in(node)
        for name in private_parts(".".join(used)):
            users[name].add(path)
    return users


def test_the_list_is_of_just_the_private_names_that_are_used():
    folders = ("agent", "controller", "protocols", "jobmesh", "twisted")
    paths = {path.resolve() for folder in folders for path in (ROOT / folder).rglob("*.py")}
    users = scan({os.path.relpath(path, ROOT): path.read_text() for path in paths})
    unlisted = {name: files for name, files in users.items() if name not in LISTED}
    assert not unlisted, "use a public name, or add a test below"
    assert not LISTED - users.keys(), "these are no longer used: delete their tests"


def test_the_scan_finds_each_way_to_use_a_private_name():
    source = """
import _signal, os, threading
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from concurrent.futures.process import _RemoteTraceback

class Ours(Future):
    def __init__(self, other):
        self._data = self._own = self._state = os.environ._data
        getattr(threading, "_register_atexit")(other._own, other._authkey, other._replace)
"""
    found = {"_signal", "_base", "_RemoteTraceback", "_data", "_state", "_register_atexit", "_authkey"}
    assert scan({"ours.py": source}).keys() == found


@relies_on("_signal", "_socket")
def test_the_bare_signal_and_socket_modules_are_cheap_and_hold_what_the_public_ones_wrap():
    run_program("""
        import sys
        before = set(sys.modules)
        import _signal, _socket
        assert set(sys.modules) - before <= {"_signal", "_socket"}
        import signal, socket

        assert issubclass(socket.socket, _socket.socket) and _socket.CMSG_SPACE is socket.CMSG_SPACE
        assert _socket.SCM_RIGHTS == socket.SCM_RIGHTS and _signal.valid_signals() == signal.valid_signals()
        _signal.signal(_signal.SIGHUP, _signal.SIG_IGN)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, [_signal.SIGINT])
        assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == {signal.SIGINT}
    """)


def test_os_environ_keeps_its_variables_in_posix_environ(monkeypatch):
    """The name is public, but its manual does not promise this."""
    monkeypatch.setenv("JOBMESH_PROBE", "1")
    assert posix.environ[b"JOBMESH_PROBE"] == b"1"
    posix.environ[b"JOBMESH_PROBE"] = b"2"
    assert os.environ["JOBMESH_PROBE"] == "2"


@relies_on("_cache")
def test_setting_any_loggers_level_empties_the_roots_cache():
    logging.root.isEnabledFor(-7)
    assert -7 in logging.root._cache
    logging.getLogger(__name__).setLevel(logging.NOTSET)
    assert -7 not in logging.root._cache


@relies_on("_register_atexit")
def test_threadings_exit_hooks_run_before_threads_are_joined():
    run_program("""
        import threading

        hook_has_run = threading.Event()
        threading.Thread(target=hook_has_run.wait).start()
        threading._register_atexit(hook_has_run.set)
    """)


@relies_on("_base", "_state", "_result", "_exception", "_condition", "_waiters", "_done_callbacks", "_invoke_callbacks")
def test_a_future_is_its_fields_and_waiting_needs_only_a_lock_of_its_condition():
    future, called = futures.Future(), []
    assert vars(future).keys() == {"_state", "_result", "_exception", "_condition", "_waiters", "_done_callbacks"}
    assert future._state is futures._base.PENDING
    future._condition = threading.RLock()
    future.add_done_callback(called.append)
    ended = futures.as_completed([future, done := futures.Future()], timeout=30)
    done.set_result(None)
    assert next(ended) is done
    (waiter,) = future._waiters
    future._state, future._result = futures._base.FINISHED, 7
    waiter.add_result(future)
    future._invoke_callbacks()
    assert list(ended) == called == [future] and future.result() == 7
    future._state = futures._base.CANCELLED_AND_NOTIFIED
    assert future.cancelled() and futures.wait([future], 0).done == {future}


@relies_on("_authkey")
def test_a_managers_proxy_keeps_the_key_that_its_pickle_lacks():
    run_program("""
        import multiprocessing

        with multiprocessing.get_context("fork").Manager() as manager:
            proxy = manager.list([1])
            make, (*arguments, keywords) = proxy.__reduce__()
            assert "authkey" not in keywords and bytes(proxy._authkey) == multiprocessing.current_process().authkey
            assert make(*arguments, {**keywords, "authkey": bytes(proxy._authkey)})[0] == 1
    """)


@relies_on("_member_type_")
def test_an_enum_names_the_type_that_its_members_are_made_from():
    assert enum.IntEnum("Number", "ONE")._member_type_ is int and enum.Enum("Plain", "ONE")._member_type_ is object


@relies_on("_internal", "_generics")
def test_pydantic_takes_a_generic_model_from_its_cache():
    from pydantic import BaseModel
    from pydantic._internal._generics import set_cached_generic_type

    class Box(BaseModel, Generic[TypeVar("T")]):
        pass

    class Copy(Box):
        pass

    set_cached_generic_type(Box, (int,), Copy, Box, (int,))
    assert Box[int] is Copy


@relies_on("_observers")
def test_a_log_publisher_tells_the_observers_that_its_list_holds_at_that_moment():
    from twisted.logger import LogPublisher

    first, second = [], []
    publisher = LogPublisher(first.append)
    assert publisher._observers == [first.append]
    publisher._observers = [second.append]
    publisher({"text": "a"})
    assert (first, second) == ([], [{"text": "a"}])
