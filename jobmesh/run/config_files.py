"""Options that a user keeps for GNU parallel: in its configuration files, in profiles, and in PARALLEL."""

import os
from collections.abc import Iterator, Sequence

from jobmesh.protocols.errors import JobmeshError
from jobmesh.run.value_sources import file_source


def configured_options(profiles: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Where each text is from, and the text. Later ones override. Named profiles stand in for the configuration."""
    shared = os.environ.get("XDG_CONFIG_HOME")
    homes = [os.environ.get("PARALLEL_HOME"), shared and f"{shared}/parallel", os.path.expanduser("~/.parallel")]
    folders = [folder for folder in homes if folder]
    usual = ["/etc/parallel/config", *(f"{folder}/config" for folder in folders), os.path.expanduser("~/.parallelrc")]
    for path in [_find(name, folders) for name in profiles] or filter(os.path.isfile, usual):
        lines = (os.fsdecode(line) for line in file_source(path, None).entries if line)
        yield path, "\n".join(line for line in lines if not line.lstrip().startswith("#"))
    if (text := os.environ.get("PARALLEL", "").strip()).startswith("-"):
        yield "the variable PARALLEL", text


def _find(name: str, folders: list[str]) -> str:
    paths = [name] if name.startswith(("/", "./")) else [f"{folder}/{name}" for folder in folders]
    for path in filter(os.path.isfile, paths):
        return path
    raise JobmeshError(f"there is no profile {' or '.join(paths)}")
