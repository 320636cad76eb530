"""The options of `jobmesh run`, read as Perl's Getopt::Long reads GNU parallel's."""

import argparse
import os
import re
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from jobmesh.frontend.option_scanner import KnownOption, scan_options
from jobmesh.protocols.errors import JobmeshError, error_context
from jobmesh.protocols.net.addresses import parse_port
from jobmesh.protocols.quantities import parse_duration, parse_memory, parse_node_timeout
from jobmesh.run import option_values
from jobmesh.run.config_files import configured_options
from jobmesh.run.option_values import HaltRule, Timeout

SEPARATORS = (b":::", b":::+", b"::::", b"::::+")
MAX_BLOCK_BYTES = 2**31  # of --pipe, which holds a block in memory


class RunOptions(argparse.Namespace):
    words: Sequence[bytes] = ()  # the command and its sources
    help = plain = False
    profiles: Sequence[str] = ()

    arg_files: Sequence[str] = ()
    link = no_run_if_empty = csv = skip_first_line = shuffle = False
    delimiter: bytes | None = None
    colsep: re.Pattern[bytes] | None = None
    header: str | None = None
    max_args: int | None = None
    replace_args: int | None = None
    max_lines: int | None = None
    multiple = context = False
    pipe = pipepart = False
    block = 0  # the default; a negative one is a number of parts for each slot
    recstart: bytes | None = None
    recend: bytes | None = None

    replace = "{}"
    quote = dry_run = plus = verbose = False
    env: Sequence[str] = ()
    workdir = setup = ""

    keep_order = tag = False
    grouping = "task"  # or "line", or "none"
    tagstring: bytes | None = None
    results = joblog = tmpdir = ""
    appends_to_log = False
    resume = ""  # or "unlogged", "failed" for those too, or "logged" to rerun the failed commands of the log
    bar = progress = False

    jobs = jobs_file = ""
    cpus, memory, free_memory, priority = 1, 0, 0, 0
    resources: Sequence[tuple[str, int]] = ()
    halt: HaltRule | None = None
    retries = 1
    niceness: int | None = None
    timeout = Timeout()
    delay = 0.0

    nodes: Sequence[str] = ()
    node_files: Sequence[str] = ()
    groups: Sequence[str] = ()  # see `choose_nodes`
    ssh = ""
    hostgroups = onall = nonall = False
    transfer = cleanup = False
    transfer_files: Sequence[str] = ()
    returns: Sequence[str] = ()
    trc: Sequence[str] = ()
    basefiles: Sequence[str] = ()

    controller = ""
    detach = no_requeue = False
    node_timeout: float | None = None
    dashboard: int | None = None

    @property
    def every_node(self) -> bool:
        return self.onall or self.nonall

    @property
    def shuffles_tasks(self) -> bool:
        """A log, or the name of a result, must mean the same values by a task's number in the next run."""
        return self.shuffle and bool(self.joblog or self.results)

    @property
    def command(self) -> list[bytes]:
        return list(takewhile(lambda word: word not in SEPARATORS, self.words))

    @property
    def templates(self) -> bytes:
        """All the text that may hold replacement strings."""
        names = map(os.fsencode, (self.results, self.workdir, *self.transfer_files, *self.returns))
        return b" ".join([*self.command, self.tagstring or b"", *names])


class Option(NamedTuple):
    names: str  # the first long one is shown. Dashes inside a name may be left out
    field: str
    help: str
    argument: str = ""  # what to call it, if the option takes one
    read: Callable[[str], object] = str
    constant: object = True  # for an option that takes none


SECTIONS = {
    "input": [
        Option("a arg-file", "arg_files", "a source of values, one a line; - is stdin", "FILE"),
        Option("link xapply", "link", "pair the sources, and repeat the shorter ones"),
        Option("0 null", "delimiter", "values end at NUL bytes", constant=b"\0"),
        Option("d delimiter", "delimiter", "values end at this text", "TEXT", option_values.delimiter),
        Option("r no-run-if-empty", "no_run_if_empty", "leave out empty values"),
        Option("shuf", "shuffle", "take the values in random order"),
        Option("C colsep col-sep", "colsep", "split each value into {1}, {2}, ...", "REGEX", option_values.pattern),
        Option("csv", "csv", "split it as a spreadsheet would: at commas or --colsep, but not within quotes"),
        Option("skip-first-line", "skip_first_line", "leave out the first line"),
        Option("header", "header", "with `:`, the first line names the columns", ":"),
        Option("n max-args", "max_args", "N values a task", "N", option_values.size),
        Option("N max-replace-args", "replace_args", "the same, repeating the word around {}", "N", option_values.size),
        Option("L", "max_lines", "N lines a task", "N", option_values.size),
        Option("m", "multiple", "as many values as fit a command"),
        Option("X", "context", "the same, repeating the word around {}"),
        Option("pipe spreadstdin", "pipe", "give each task a block of stdin"),
        Option("pipepart pipe-part", "pipepart", "or a part of the file that -a names"),
        Option("block block-size", "block", "about how large; -N for N parts a slot", "SIZE", option_values.block_size),
        Option("recstart", "recstart", "what a record starts with", "TEXT", option_values.unescaped),
        Option("recend", "recend", "what it ends with (default: a newline)", "TEXT", option_values.unescaped),
    ],
    "the command": [
        Option("I", "replace", "stands in for {}", "TEXT"),
        Option("plus", "plus", "more replacement strings, such as {..}, {+.}, {##} and {%.gz}"),
        Option("q quote", "quote", "the command's words are arguments, not shell text"),
        Option("env", "env", "give other nodes this variable or exported function", "NAME"),
        Option("workdir work-dir wd", "workdir", "where tasks start; ~ is the node's home", "DIR"),
        Option("setup", "setup", "run this once on each node; tasks get the environment it leaves", "COMMAND"),
        Option("dry-run dr", "dry_run", "print the commands, and run nothing"),
    ],
    "output": [
        Option("k keep-order", "keep_order", "print in the order of the input"),
        Option("group", "grouping", "print a task's output when it ends (the default)", constant="task"),
        Option("line-buffer line-buffered lb", "grouping", "print whole lines as they come", constant="line"),
        Option("u ungroup", "grouping", "print bytes as they come", constant="none"),
        Option("t verbose", "verbose", "print each command on stderr as it starts"),
        Option("tag", "tag", "start each line with the task's values"),
        Option("tagstring tag-string", "tagstring", "or with this", "TEMPLATE", option_values.unescaped),
        Option("results result res", "results", "keep output in a folder, or a .csv, .tsv or .json file", "NAME"),
        Option("tmpdir tempdir", "tmpdir", "where output waits on this machine (default: $TMPDIR)", "DIR"),
        Option("bar", "bar", "show a progress bar on stderr"),
        Option("progress eta", "progress", "the same, with a row for each node"),
        Option("dashboard", "dashboard", "serve the dashboard on 127.0.0.1; 0 picks a free port", "PORT", parse_port),
    ],
    "limits and failures": [
        Option("j P jobs max-procs", "jobs", "tasks at once on each node: N, N%, +N, -N, 0, or a file", "N"),
        Option("cpus", "cpus", "slots that each task takes", "N", option_values.cpus),
        Option("memory", "memory", "reserved for each task, and its limit", "SIZE", parse_memory),
        Option("memfree", "free_memory", "start a task only where so much memory is free", "SIZE", option_values.size),
        Option("resource", "resources", "taken by each task, as in gpus=1", "NAME=N", option_values.resource),
        Option("priority", "priority", "higher goes first on a standing controller", "N", option_values.priority),
        Option("nice", "niceness", "the tasks' niceness, from -20 to 19", "N", option_values.niceness),
        Option("delay", "delay", "between one start and the next", "DURATION", parse_duration),
        Option("timeout", "timeout", "for each task, or a percentage of the median", "DURATION", option_values.timeout),
        Option("retries", "retries", "tries in all; 0 for no limit", "N", option_values.size),
        Option("halt halt-on-error", "halt", "stop early, as in now,fail=1", "RULE", option_values.halt_rule),
        Option("joblog jl", "joblog", "log each task that ends; +FILE appends", "FILE"),
        Option("resume", "resume", "skip the tasks in the log", constant="unlogged"),
        Option("resume-failed", "resume", "skip only those that succeeded", constant="failed"),
        Option("retry-failed", "resume", "run the log's failed commands again", constant="logged"),
        Option("no-requeue", "no_requeue", "never start a task again after a lost node"),
    ],
    "nodes": [
        Option("S nodes sshlogin", "nodes", "where tasks run (default: `:`, this machine)", "NODES"),
        Option("slf sshloginfile", "node_files", "a list of nodes, or a cluster description", "FILE"),
        Option("ssh", "ssh", "stands in for ssh", "COMMAND"),
        Option("hostgroups hostgroup hostgrp hgrp", "hostgroups", "VALUE@GROUP runs only in that group"),
        Option("onall", "onall", "run every task on every node"),
        Option("nonall", "nonall", "run the command once on every node"),
        Option("node-timeout", "node_timeout", "silence after which tasks may move", "DURATION", parse_node_timeout),
        Option("controller", "controller", "a standing controller, or `home` for your own", "HOST:PORT"),
        Option("detach", "detach", "hand the job to the standing controller, and print its id"),
    ],
    "files": [
        Option("transferfile transfer-file transfer-files tf", "transfer_files", "send it first", "TEMPLATE"),
        Option("transfer", "transfer", "--transferfile {}"),
        Option("return", "returns", "fetch it afterwards", "TEMPLATE"),
        Option("cleanup", "cleanup", "delete the copies on the node"),
        Option("trc", "trc", "--transfer --return TEMPLATE --cleanup", "TEMPLATE"),
        Option("basefile bf", "basefiles", "send it once to each node", "FILE"),
    ],
    "others": [
        Option("J profile", "profiles", "take options from ~/.parallel/NAME, in place of ~/.parallel/config", "NAME"),
        Option("plain", "plain", "take none from those files, or from the variable PARALLEL"),
        Option("will-cite no-notice nn gnu", "ignored", "accepted, and without effect"),
        Option("M controlmaster filter-hosts filter-host", "ignored", "the same: it is always so"),
        Option("h help", "help", "print this"),
    ],
}

# The rest of GNU parallel's options. They also decide whether an abbreviation is unique.
_REFUSED = """
    B D E H T U V W Y e g i l o p s v x arg-file-sep arg-sep basenameextensionreplace basenamereplace bg bibtex
    bin block-timeout bner bnr bt bug cat cf citation color color-fail color-failed colour colour-fail colour-failed
    compress compress-program ctag ctag-string ctrl-c debug decompress-program dirnamereplace dnr embed eof er exit
    extensionreplace fg fifo files filter group-by hashbang id interactive latest-line limit link-input-source ll
    load max-chars max-line-length-allowed max-lines memsuspend min-version no-ctrl-c no-k
    no-keep-order noswap number-of-cores number-of-cpus number-of-sockets number-of-threads open-tty output-as-files
    parens process-slot-var record-env regex regexp remove-rec-sep replace round round-robin rpl rrs
    rsync-opts semaphore semaphore-name semaphore-timeout seqreplace session shard shebang shebang-wrap
    shell-completion shell-quote show-limits silent slotreplace sql sql-and-worker sql-master sql-worker
    ssh-delay st tee template term-seq tmpl tmux tmux-pane tollef total total-jobs trim tty use-compress-program
    use-cores-instead-of-threads use-cpus-instead-of-cores use-decompress-program use-sockets-instead-of-threads
    version wait xapply-input-source xargs
"""
_BY_NAME: dict[str, Option | None] = {
    spelling: option
    for option, names in [(None, _REFUSED), *((each, each.names) for listed in SECTIONS.values() for each in listed)]
    for name in names.split()
    for spelling in (name, name.replace("-", ""))
}


def parse(arguments: Sequence[str]) -> RunOptions:
    options, typed = RunOptions(), RunOptions()
    _read(typed, arguments)
    if not (typed.plain or typed.help):
        for origin, text in configured_options(typed.profiles):
            _read_configured(options, origin, text)
    options.words = [os.fsencode(word) for word in _read(options, arguments)]
    if not re.fullmatch(r"[-+0-9.%]*", options.jobs) and os.path.isfile(options.jobs):
        options.jobs_file = options.jobs
    options.jobs = option_values.slots(options.jobs, options.jobs_file)
    if options.trc:
        options.transfer = options.cleanup = True
        options.returns = [*options.returns, *options.trc]
    if options.transfer:
        options.transfer_files = [*options.transfer_files, options.replace]
    if options.joblog.startswith("+"):
        options.joblog, options.appends_to_log = options.joblog[1:], True
    options.pipe |= options.pipepart
    if options.header == "0":
        options.header = None
    if not options.help:
        _check(options)
    return options


def _read_configured(options: RunOptions, origin: str, text: str) -> None:
    try:
        if rest := _read(options, shlex.split(text)):
            raise JobmeshError(f"{rest[0]!r} is not an option")
    except (JobmeshError, ValueError) as error:
        raise JobmeshError(f"in {origin}: {error}; mend that, or add --plain") from None


def _read(options: RunOptions, arguments: Sequence[str]) -> list[str]:
    """Returns the words that follow the options."""

    def find(typed: str) -> KnownOption:
        option = _find(typed)
        apply = partial(_apply, options, option, typed)
        return KnownOption(typed, "=" if option.argument else "", apply, f": {option.argument}")

    return scan_options(arguments, find)


def _find(typed: str) -> Option:
    name = typed[1:] if len(typed) == 2 else typed[2:]
    if len(name) > 1:  # Only the case of a single letter matters.
        name = name.lower()
    names = [name] if name in _BY_NAME else [known for known in _BY_NAME if len(typed) > 3 and known.startswith(name)]
    found = {_BY_NAME[known] for known in names}
    if len(found) > 1:
        raise JobmeshError(f"{typed} could be any of {', '.join(f'--{known}' for known in sorted(names))}")
    if not found:
        raise JobmeshError(f"there is no option {typed} (see `jobmesh run --help`)")
    if (option := found.pop()) is None:
        raise JobmeshError(f"GNU parallel's option {typed} is not supported (see `jobmesh run --help`)")
    return option


def _apply(options: RunOptions, option: Option, typed: str, text: str) -> None:
    with error_context(typed, JobmeshError):
        value = option.read(text) if option.argument else option.constant
    if getattr(RunOptions, option.field, None) == ():  # The option may be repeated.
        value = [*getattr(options, option.field), value]
    setattr(options, option.field, value)


def _check(options: RunOptions) -> None:
    if not options.replace:
        raise JobmeshError("-I: the text that stands in for {} is empty")
    if options.appends_to_log and not options.joblog:
        raise JobmeshError("--joblog: name a file after the +")
    if options.resume and not (options.joblog or (options.results and options.resume == "unlogged")):
        raise JobmeshError("--resume needs --joblog or --results, and --resume-failed and --retry-failed need --joblog")
    if options.tmpdir and not (os.path.isdir(options.tmpdir) and os.access(options.tmpdir, os.W_OK)):
        raise JobmeshError(f"--tmpdir: {options.tmpdir} is not a folder that you can write to")
    if not (options.pipepart or 0 <= options.block <= MAX_BLOCK_BYTES):
        raise JobmeshError("--block: without --pipepart, a block holds from 1 byte to 2G")
    if options.pipepart and (options.max_args or options.replace_args or options.max_lines):
        raise JobmeshError("--pipepart cannot count records, as -n, -N and -L ask: use --pipe")
    conflicts: dict[str, dict[str, object]] = {
        "--detach": {
            "--halt": options.halt,
            "--joblog": options.joblog,
            "--results": options.results,
            "--tag": options.tag or options.tagstring is not None,
            "--timeout with a percentage": options.timeout.times_median,
            "--return": options.returns,
            "--verbose": options.verbose,
            "--onall or --nonall": options.every_node,
        },
        "--pipe": {
            "--csv": options.csv,
            "--shuf": options.shuffle,
            "--retry-failed": options.resume == "logged",
            "--hostgroups": options.hostgroups,
            "--halt with a percentage": options.halt and options.halt.percent,
        },
        "--onall or --nonall": {"--resume": options.resume, "--pipe": options.pipe, "--hostgroups": options.hostgroups},
    }
    is_given = {"--detach": options.detach, "--pipe": options.pipe, "--onall or --nonall": options.every_node}
    for name, others in conflicts.items():
        for other, also_given in others.items():
            if is_given[name] and also_given:
                raise JobmeshError(f"{name} cannot be used with {other}")


_USAGE = """\
usage: jobmesh run [options] COMMAND [::: VALUES | :::+ VALUES | :::: FILES | ::::+ FILES]...

Runs a command once per value, as GNU parallel does. With no source, the values are the lines of stdin.
In the command, {} is the value, {.} lacks its extension, {/} its folder and {/.} both; {//} is the folder,
{2} the second value, {#} the task's number and {%} its slot.
OPTIONS

examples:
  jobmesh run gzip -k ::: *.log
  jobmesh run -k convert {} {.}.png :::: pictures.txt
  jobmesh run -S :,host1 --trc {.}.out ./fit ::: *.in"""


def usage() -> str:
    lines = []
    for title, options in SECTIONS.items():
        lines += ["", f"{title}:"]
        for option in options:
            names = [f"-{name}" if len(name) == 1 else f"--{name}" for name in option.names.split()]
            first_long = next((at for at, name in enumerate(names) if len(name) > 2), 0)
            shown = names if option.field == "nodes" else names[: first_long + 1]
            lines.append(f"  {', '.join(shown) + ' ' + option.argument:29} {option.help}")
    return _USAGE.replace("OPTIONS", "\n".join(lines))
