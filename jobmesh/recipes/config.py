"""The configuration file and task files, and how their values reach a recipe's inputs."""

import configparser
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from jobmesh.protocols.errors import JobmeshError
from jobmesh.recipes.files import read_text
from jobmesh.recipes.ingredient import Ingredients

Setting = tuple[str, str, str]  # key, value, and the file and line that it came from


class Config(configparser.ConfigParser):
    """A ConfigParser that remembers where each value was written."""

    def __init__(self, paths: Iterable[str] = (), inherited: Mapping[str, str] | None = None) -> None:
        super().__init__(strict=False)
        self.defaults().update(inherited or {})  # type: ignore[attr-defined]  # as they are, to be checked when used
        self._places: dict[tuple[str, str], str] = {}
        for path in paths:
            self._load(path)

    def _load(self, path: str) -> None:
        text = read_text(path)
        try:
            self.read_string(text, path)
        except configparser.MissingSectionHeaderError as error:
            raise JobmeshError(f"{path}:{error.lineno}: a [section] must come before this line") from None
        except configparser.ParsingError as error:
            raise JobmeshError(f"{path}:{error.errors[0][0]}: expected [section] or KEY = VALUE") from None
        section = ""
        for number, line in enumerate(text.split("\n"), 1):
            if header := self.SECTCRE.match(line.strip()):
                section = header["header"] if header["header"] in self else section
            elif (key := re.match(r"([^=:]+)[=:]", line)) and self.has_option(section, key[1].strip()):
                self._places[section, self.optionxform(key[1].strip())] = f"{path}:{number}"

    def predefine(self, **values: str) -> None:
        for key, value in values.items():
            self.set(self.default_section, key, value.replace("%", "%%"))
            self._places.pop((self.default_section, key), None)

    def setting(self, section: str, key: str) -> Setting | None:
        if not self.has_option(section, key):
            return None
        place = self._places.get((section, key)) or self._places.get((self.default_section, key), "the configuration")
        try:
            return key, self.get(section, key), place
        except configparser.InterpolationMissingOptionError as error:
            raise JobmeshError(f"{place}: {key} uses %({error.reference})s, which is not defined") from None
        except configparser.InterpolationDepthError:
            raise JobmeshError(f"{place}: {key} is defined in terms of itself") from None
        except configparser.InterpolationError:
            raise JobmeshError(f"{place}: {key} has a % that begins no %(name)s: write %% for a percent sign") from None

    def value(self, section: str, key: str, default: str = "") -> str:
        return found[1] if (found := self.setting(section, key)) else default

    def written_keys(self, section: str) -> list[str]:
        """Those that a file has in that very section."""
        return [key for place_section, key in self._places if place_section == section]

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
        if not inputs.is_set(name := input_named(inputs, key) or key):
            inputs.assign(name, value, place)


def fill_from(inputs: Ingredients, config: Config, section: str) -> None:
    """Every key of a recipe's own section must be an input, so that a misspelt one is noticed."""
    keys = []
    for key in config.written_keys(section):
        name = input_named(inputs, key)
        shared = section == config.default_section or key == "recipe" or key in config.defaults()
        if (not inputs.is_set(name)) if name else not shared:
            keys.append(key)
    fill(inputs, config.settings(section, keys))
