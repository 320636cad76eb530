"""Runs a recipe or a pipeline inside a test, with each host that it names played by an agent on this machine."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Mapping
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

from jobmesh.protocols.files.text_files import Path
from jobmesh.recipes.dispatch.hosts import Hosts, RecipeOptions
from jobmesh.recipes.recipe import BaseRecipe


class Outcome(NamedTuple):
    status: int
    outputs: dict[str, Any]
    records: list[logging.LogRecord]  # those from a node have its name as `host`

    @property
    def messages(self) -> list[str]:
        return [record.getMessage() for record in self.records]


class _LocalHosts(Hosts):
    def __init__(self, folders: Mapping[str, Path], logger: logging.Logger) -> None:
        super().__init__(RecipeOptions(), logger.warning)
        self._standing = False
        self._folders = {host: os.path.abspath(folder) for host, folder in folders.items()}

    def spelling(self, host: str | None) -> str:
        spelling = super().spelling(host)
        return spelling if spelling == ":" else f"local://{spelling}"

    def workdir(self, host: str | None) -> str | None:
        return self._folders.get(host or "")


def run_recipe(
    recipe: type[BaseRecipe] | BaseRecipe,
    inputs: Mapping[str, Any] | None = None,
    *,
    hosts: Mapping[str, Path] | None = None,
) -> Outcome:
    """`hosts` gives hosts the folders in which their jobs start. Exceptions are raised, not logged.

    Nothing leaves this machine, and no configuration file is read unless `inputs` names one. A pipeline's
    state is thrown away, unless `inputs` or that file names a `runtime_directory`.
    """
    instance = recipe() if isinstance(recipe, type) else recipe
    logger, collector = instance.logger, BufferingHandler(capacity=sys.maxsize)
    with contextlib.ExitStack() as stack:
        instance.inputs.update(inputs or {})
        instance._configure([], stack.enter_context(tempfile.TemporaryDirectory(prefix="jobmesh-")))
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, collector)
        logger.setLevel(logging.DEBUG)
        logger.addHandler(collector)
        instance._hosts = stack.enter_context(contextlib.closing(_LocalHosts(hosts or {}, logger)))
        return Outcome(instance._run(), dict(instance.outputs), list(collector.buffer))
