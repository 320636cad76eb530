"""Compute jobs, as a recipe describes them. `dispatch` runs them."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

NOT_RUN = 123456  # LOFAR's return code for a job that has not run


class ComputeJob:
    """A command for one host, or for any if `host` is None. Its script's `run` is called with the arguments."""

    def __init__(
        self,
        host: str | None,
        command: str,
        arguments: Iterable[Any] = (),
        resources: Mapping[str, Any] | None = None,
        *,
        requeue: bool = True,
    ) -> None:
        self.host, self.command, self.arguments = host, command, arguments
        self.resources, self.requeue = dict(resources or {}), requeue
        self.results: dict[str, Any] = {"returncode": NOT_RUN}
        self.node = ""  # where it ran

    def __repr__(self) -> str:
        return f"<ComputeJob on {self.host or 'any host'}: {self.command}>"


class NoResult(KeyError):
    """A dry run has come to where the recipe needs what a job would have sent."""


class _DryResults(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise NoResult(key)


def pretend(jobs: Sequence[ComputeJob], logger: logging.Logger) -> None:
    for job in jobs:
        logger.info("[%s] would run %s with %.1000r", job.host or "any", job.command, job.arguments)
        job.results = _DryResults(returncode=0, job_duration=0.0)
