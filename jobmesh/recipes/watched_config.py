"""A ConfigParser that tells a pipeline's running step which settings its recipe reads."""

import configparser
from typing import Any

from jobmesh.recipes import current_step

_WITHOUT_EFFECT_ON_RESULTS = ("logging", "remote")


class WatchedConfig(configparser.ConfigParser):
    """The other ways to read, such as `getint` and `config[section][key]`, go through these."""

    def __init__(self, **options: Any) -> None:
        self._replaced: dict[tuple[str, str], str | None] = {}  # the values that steps have set anew, as they were
        super().__init__(**options)

    def as_written(self, section: str | None, key: str | None) -> dict[tuple[str, str], str]:
        """The values by section and key, the same in each run. None stands for all sections, or all keys."""
        places = list(self._replaced)
        for name in self:
            if section in (None, name):
                places += [(name, each) for each in self[name]]
        values = {}
        for name, each in places:
            if section in (None, name) and key in (None, each) and name not in _WITHOUT_EFFECT_ON_RESULTS:
                values[name, each] = self._replaced.get((name, each), self._without_start_time(name, each))
        return {place: value for place, value in values.items() if value is not None}

    def _without_start_time(self, section: str, key: str) -> str | None:
        try:
            return super().get(section, key, vars={"start_time": ""}, fallback=None)
        except configparser.InterpolationError:
            return super().get(section, key, raw=True)

    def _note(self, section: str | None, key: str | None = None) -> None:
        current_step.recorder().note_setting(self, section, key and self.optionxform(key))

    def get(self, section: str, option: str, **options: Any) -> Any:  # type: ignore[override]
        self._note(section, option)
        return super().get(section, option, **options)

    def has_option(self, section: str, option: str) -> bool:
        self._note(section, option)
        return super().has_option(section, option)

    def options(self, section: str) -> list[str]:
        self._note(section)
        return super().options(section)

    def items(self, *section: Any, **options: Any) -> Any:
        self._note(section[0] if section else options.get("section"))
        return super().items(*section, **options)

    def defaults(self) -> Any:
        self._note(self.default_section)
        return super().defaults()

    def has_section(self, section: str) -> bool:
        if not (has_it := super().has_section(section)):
            self._note(section)
        return has_it

    def sections(self) -> list[str]:
        self._note(None)
        return super().sections()

    def write(self, *arguments: Any, **options: Any) -> None:
        self._note(None)
        super().write(*arguments, **options)

    def set(self, section: str, option: str, value: str | None = None) -> None:
        if current_step.recorder() is not current_step.NOT_RECORDING:
            self._replaced.setdefault((section, self.optionxform(option)), self._without_start_time(section, option))
        super().set(section, option, value)
