"""The configuration file and task files, and how their values reach a recipe's inputs."""

import collections
import configparser
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from jobmesh.frontend.parsets.value_syntax import QUOTED, unquote
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files.text_files import MAX_FILE_BYTES, read_text
from jobmesh.recipes.ingredient import Ingredients
from jobmesh.recipes.watched_config import WatchedConfig

Setting = tuple[str, str, str]  # key, value, and the file and line that it came from
FRAMEWORK_SECTIONS = ("layout", "cluster", "logging", "remote", "deploy")
_SECTIONS = {name.lower(): name for name in (configparser.DEFAULTSECT, *FRAMEWORK_SECTIONS)}
# A value that begins with its mark, as the colour #fff does, is no comment.
_COMMENT = re.compile(rf"{QUOTED}|((?<=[^=:\s])\s+[#;]|\s[#;]\s)")
_PERCENT = re.compile(r"%(?:%|\(([^)]+)\)s)?")


class _KeyAndValue:
    """In place of ConfigParser's pattern. That reads on past bad lines, in time that grows with their square."""

    def match(self, line: str) -> re.Match[str]:
        if match := re.match(r"(?P<option>[^=:]+)(?P<vi>[=:])(?P<value>.*)", line):
            return match
        raise ValueError("expected [section] or KEY = VALUE")


class _TooLong(configparser.InterpolationError):
    pass


class _Interpolation(configparser.BasicInterpolation):
    """The standard one fills a name in anew at each use, so ten short lines can cost it hours and all memory."""

    def before_read(self, parser: object, section: str, option: str, value: str) -> str:
        return unquote(value)

    def before_get(self, parser: object, section: str, option: str, value: str, defaults: Mapping[str, str]) -> str:
        assert isinstance(parser, configparser.RawConfigParser)
        known: dict[str, str] = {}

        def filled(text: str, depth: int) -> str:
            if depth > configparser.MAX_INTERPOLATION_DEPTH and "%" in text:
                raise configparser.InterpolationDepthError(option, section, value)
            size = len(text)

            def replacement(mark: re.Match[str]) -> str:
                nonlocal size
                if mark[0] == "%%":
                    return "%"
                if not mark[1]:
                    raise configparser.InterpolationSyntaxError(option, section, f"{option} has a stray %")
                if (name := parser.optionxform(mark[1])) not in defaults:
                    raise configparser.InterpolationMissingOptionError(option, section, value, name)
                if name not in known:
                    known[name] = filled(defaults[name], depth + 1)
                size += len(known[name]) - len(mark[0])
                if size > MAX_FILE_BYTES:
                    raise _TooLong(option, section, f"{option} is longer than the limit of 16 MiB once it is filled in")
                return known[name]

            return _PERCENT.sub(replacement, text)

        return filled(value, 1)


class Config(WatchedConfig):
    """A ConfigParser that remembers where each value was written."""

    OPTCRE: ClassVar[Any] = _KeyAndValue()

    def __init__(self, paths: Iterable[str] = (), inherited: Mapping[str, str] | None = None) -> None:
        super().__init__(strict=False, interpolation=_Interpolation())
        self.defaults().update(inherited or {})  # as they are, to be checked when used
        self._places: dict[str, dict[str, str]] = collections.defaultdict(dict)  # by section and key
        for path in paths:
            self._place = path
            try:
                self.read_file(self._read_lines(path), path)
            except configparser.MissingSectionHeaderError:
                raise JobmeshError(f"{self._place}: a [section] must come before this line") from None
            except ValueError as error:
                raise JobmeshError(f"{self._place}: {error}") from None

    def _read_lines(self, path: str) -> Iterator[str]:
        """Yields the file's lines to ConfigParser, and notes the place of each key that it has then read."""
        section = ""
        for number, line in enumerate(read_text(path).split("\n"), 1):
            self._place = f"{path}:{number}"
            if not line.lstrip().startswith(("#", ";")):
                line = line[: next((mark.start() for mark in _COMMENT.finditer(line) if mark[1]), None)]
            if header := re.fullmatch(r"(\s*)\[([^]]+)\]\s*", line):
                name = _SECTIONS.get(header[2].strip().lower(), header[2].strip())
                line = f"{header[1]}[{name}]" if name.lower() in _SECTIONS or not header[1] else line
            yield line
            if header := self.SECTCRE.match(line.strip()):
                section = header["header"] if header["header"] in self else section
            elif (key := re.match(r"([^=:]+)[=:]", line)) and self.has_option(section, key[1].strip()):
                self._places[section][self.optionxform(key[1].strip())] = self._place

    def section_named(self, name: str) -> str:
        """As the files spell it, if only in another case."""
        others = (section for section in self if section.lower() == name.lower())
        return name if name in self else next(others, name)

    def predefine(self, **values: str) -> None:
        for key, value in values.items():
            self.set(self.default_section, key, value.replace("%", "%%"))
            self._places[self.default_section].pop(key, None)

    def setting(self, section: str, key: str) -> Setting | None:
        if not self.has_option(section, key):
            return None
        place = self._places[section].get(key) or self._places[self.default_section].get(key, "the configuration")
        try:
            return key, self.get(section, key), place
        except configparser.InterpolationMissingOptionError as error:
            raise JobmeshError(f"{place}: {key} uses %({error.reference})s, which is not defined") from None
        except configparser.InterpolationDepthError:
            raise JobmeshError(
                f"{place}: {key} is defined in terms of itself, or nested past the limit of 10"
            ) from None
        except _TooLong as error:
            raise JobmeshError(f"{place}: {error}") from None
        except configparser.InterpolationError:
            raise JobmeshError(f"{place}: {key} has a % that begins no %(name)s: write %% for a percent sign") from None

    def value(self, section: str, key: str, default: str = "") -> str:
        return found[1] if (found := self.setting(section, key)) else default

    def written_keys(self, section: str) -> list[str]:
        """Those that a file has in that very section."""
        self._note(section)
        return list(self._places[section])

    def settings(self, section: str, keys: Iterable[str]) -> Iterator[Setting]:
        return filter(None, (self.setting(section, key) for key in keys))


def find_config(script: str) -> list[str]:
    places = (os.path.join(os.path.dirname(script), "pipeline.cfg"), os.path.expanduser("~/.pipeline.cfg"))
    return [path for path in places if os.path.exists(path)][:1]


def input_named(inputs: Ingredients, key: str) -> str | None:
    """Files may spell an input's name in either case, and with dashes."""
    if key in inputs.fields:
        return key
    return next((name for name in inputs.fields if name.lower() == key.lower().replace("-", "_")), None)


def fill(inputs: Ingredients, settings: Iterable[Setting]) -> None:
    """Gives values to the inputs that have none yet."""
    for key, value, place in settings:
        indented = re.findall(r"\n([\w-]+)[ \t]*=", value) if isinstance(value, str) else []
        if swallowed := [each for each in indented if input_named(inputs, each)]:
            raise JobmeshError(f"{place}: {swallowed[0]} is indented, which makes it part of {key}: line the keys up")
        if not inputs.is_set(name := input_named(inputs, key) or key):
            inputs.assign(name, value, place)


def fill_from(inputs: Ingredients, config: Config, section: str) -> None:
    """Every key of a recipe's own section must be an input, so that a misspelt one is noticed."""
    keys, section = [], config.section_named(section)
    for key in config.written_keys(section):
        name = input_named(inputs, key)
        shared = section == config.default_section or key == "recipe" or key in config.defaults()
        if (name and not inputs.is_set(name)) or (not name and not shared):
            keys.append(key)
    fill(inputs, config.settings(section, keys))
