"""A recipe as a program: its options, its log and its signals."""

import argparse
import contextlib
import inspect
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NoReturn

from jobmesh.controller.client.embed import parse_nodes
from jobmesh.frontend import arguments
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.release import __version__
from jobmesh.recipes.config import Config
from jobmesh.recipes.dispatch.hosts import RecipeOptions
from jobmesh.recipes.ingredient import BoolField, Field, Flag, Ingredients

LOG_FORMAT, DATE_FORMAT = "%(asctime)s %(levelname)-7s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S"
_PREFIX = "input:"


class PipelineQuit(KeyboardInterrupt):
    """Ctrl-C, TERM or HUP has ended the run."""

    status = 128 + signal.SIGINT


def options_of(name: str, field: Field) -> Sequence[str]:
    return [option for option in field.opts if option.startswith("-")] or [f"--{name.replace('_', '-')}"]


def _add_field(group: "argparse._ArgumentGroup", name: str, field: Field) -> None:
    note = "required" if field.required else ""
    if hasattr(field, "default"):
        note = f"default: {field.default}"
    shape: dict[str, object] = {"metavar": name.upper()}
    if isinstance(field, Flag):
        shape, note = {"action": "store_const", "const": True}, ""
    elif isinstance(field, BoolField):
        shape = {"nargs": "?", "const": True, "metavar": "yes|no"}
    text = f"{field.help} ({note})" if note else field.help
    group.add_argument(
        *options_of(name, field),
        dest=_PREFIX + name,
        default=argparse.SUPPRESS,
        help=text.strip().replace("%", "%%"),
        **shape,  # type: ignore[arg-type]
    )


def _examples(script: str, inputs: Ingredients) -> str:
    required = [f"{options_of(name, inputs.fields[name])[-1]} {name.upper()}" for name in inputs.missing()]
    command = " ".join(["python", script, *required])
    return f"{command}\n{command} -S agent://a,agent://b\n{command} --dry-run"


def parse(
    words: Sequence[str], inputs: Ingredients, standard: Sequence[Field], description: str | None
) -> RecipeOptions:
    """Assigns the inputs that were given. Returns the other options."""
    script = os.path.basename(sys.argv[0])
    about, examples = inspect.cleandoc(description or ""), _examples(script, inputs)
    parser = arguments.Parser("", about, examples, conflict_handler="resolve")
    parser.usage = "%(prog)s [options] [ARGS ...]"
    parser.prog = script
    parser.add_argument("--version", action="version", version=f"jobmesh {__version__}", help="show jobmesh's version")
    own, common = parser.add_argument_group("inputs"), parser.add_argument_group("inputs of every recipe")
    arguments.add_node_options(parser)
    arguments.add_controller_option(parser)
    parser.add_argument("--setup", default="", metavar="TEXT", help="shell text, run once on each node before its jobs")
    parser.add_argument("--workdir", metavar="DIR", help="where jobs start; ~ is the node's home (default: here)")
    parser.add_argument("--no-requeue", action="store_true", help="never start a job again after a lost node")
    parser.add_argument("-d", "--debug", action="store_true", help="log debug records too")
    parser.add_argument("-v", "--verbose", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("args", nargs="*", metavar="ARGS", help="become the input `args`")
    # The recipe's own come last, so that they take over any option that is in use.
    for name, field in sorted(inputs.fields.items(), key=lambda item: item[1] not in standard):
        if name != "args" or field not in standard:
            _add_field(common if field in standard else own, name, field)
    options = parser.parse_intermixed_args(words, RecipeOptions())
    if options.args:
        inputs.assign("args", options.args, "the command line")
    for key, value in vars(options).items():
        if (name := key.removeprefix(_PREFIX)) != key:
            inputs.assign(name, value, options_of(name, inputs.fields[name])[-1])
    parse_nodes(options.nodes)  # for its checks
    if arguments.is_standing(options):
        arguments.refuse_nodes_for_standing(options)
    return options


@contextlib.contextmanager
def logging_to(config: Config, logger: logging.Logger, debug: bool) -> Iterator[None]:
    """Stderr, unless the program has set logging up itself, and the configuration's log file."""
    root = logging.getLogger()
    handlers: list[logging.Handler] = [] if root.handlers else [logging.StreamHandler()]
    layout = config.get("logging", "format", raw=True, fallback=LOG_FORMAT)
    try:
        formatter = logging.Formatter(layout, config.get("logging", "datefmt", raw=True, fallback=DATE_FORMAT))
        if path := os.path.expanduser(config.value("logging", "log_file")):
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            handlers.append(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))
    except (OSError, ValueError) as error:
        raise JobmeshError(f"cannot log as the configuration's [logging] says: {error}") from None
    if not logger.level:
        logger.setLevel(logging.DEBUG if debug else logging.INFO)
    for handler in handlers:
        handler.setFormatter(formatter)
        root.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            root.removeHandler(handler)
            handler.close()


@contextlib.contextmanager
def quitting_on_signals() -> Iterator[None]:
    """Each signal that would end the program stops its jobs first."""

    def leave(number: int, frame: object) -> NoReturn:
        error = PipelineQuit()
        error.status = 128 + number
        raise error

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if in_main_thread else ()
    usual = (signal.SIG_DFL, signal.default_int_handler)
    before = {number: signal.signal(number, leave) for number in numbers if signal.getsignal(number) in usual}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
