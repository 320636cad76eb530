"""Ingredients: the fields in which a recipe declares its inputs and outputs."""

import ast
import copy
import inspect
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from jobmesh.frontend.parsets.value_syntax import parse_bool, unquote
from jobmesh.protocols.errors import JobmeshError

_NO_DEFAULT = object()


class IngredientError(JobmeshError, TypeError):
    """A value that its field refuses, or a name that no field has."""


class Field:
    """Override `coerce` and `is_valid`. Either may raise ValueError to say what is wrong."""

    expected = ""  # completes "it must be ..."
    _value_type: type = object

    def __init__(self, *opts: str, help: str = "", default: Any = _NO_DEFAULT, optional: bool = False) -> None:
        self.opts, self.help, self.optional = opts, help, optional
        if default is not _NO_DEFAULT:
            self.default = default

    @property
    def required(self) -> bool:
        return not self.optional and not hasattr(self, "default")

    def coerce(self, value: Any) -> Any:
        return value

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, self._value_type)

    def check(self, value: object) -> Any:
        """Returns the value converted, or raises ValueError."""
        try:
            value = self.coerce(value)
            is_valid = self.is_valid
            # LOFAR's tutorial declares it as a class method that takes the value alone.
            if inspect.ismethod(is_valid) and not inspect.signature(is_valid).parameters:
                is_valid = is_valid.__func__
            if is_valid(value):
                return value
        except OSError as error:
            raise ValueError(error.strerror or str(error)) from None
        except TypeError as error:
            raise ValueError(str(error)) from None
        expected = vars(type(self)).get("expected")  # What a parent expects does not explain a child's refusal.
        raise ValueError(f"it must be {expected}" if expected else f"it is not a valid {type(self).__name__}")


class StringField(Field):
    expected = "text"
    _value_type = str

    def coerce(self, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value


class IntField(Field):
    expected = "a whole number"
    _value_type = int

    def coerce(self, value: Any) -> Any:
        try:
            return int(value) if isinstance(value, str) or int(value) == value else value
        except (ValueError, TypeError, OverflowError):
            raise ValueError("it must be a whole number") from None


class FloatField(Field):
    _value_type = float

    def coerce(self, value: Any) -> Any:
        try:
            return float(value)
        except (ValueError, TypeError, OverflowError):
            raise ValueError("it must be a number, such as 1.5") from None


class BoolField(Field):
    _value_type = bool

    def coerce(self, value: Any) -> Any:
        return parse_bool(str(value))


class Flag(BoolField):
    """A boolean whose option takes no value."""


class ListField(Field):
    expected = "a list"

    def coerce(self, value: Any) -> Any:
        if not isinstance(value, str):
            return list(value) if isinstance(value, Iterator) else value
        text = value.strip()
        if text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        elif text.count("[") != text.count("]"):
            raise ValueError("a bracket is missing: write one,two, or '[one, two]' in quotes")
        return [unquote(item.strip()) for item in text.split(",") if item.strip()]

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, Iterable) and not isinstance(value, str | bytes)


class DictField(Field):
    expected = "a dictionary, such as {'name': 1}"
    _value_type = dict

    def coerce(self, value: Any) -> Any:
        try:
            return ast.literal_eval(value.strip()) if isinstance(value, str) else value
        except (ValueError, SyntaxError, MemoryError, RecursionError):
            return value


class _PathField(StringField):
    def coerce(self, value: Any) -> Any:
        value = super().coerce(value)
        return os.path.expanduser(value) if isinstance(value, str) else value


class FileField(_PathField):
    expected = "a file or directory that exists on this machine"

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, str) and os.path.exists(value)


class ExecField(_PathField):
    expected = "a program that this machine can run"

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, str) and shutil.which(value) is not None


class DirectoryField(_PathField):
    expected = "a directory"

    def coerce(self, value: Any) -> Any:
        path = super().coerce(value)
        if isinstance(path, str) and path and not os.path.lexists(path):
            os.makedirs(path, exist_ok=True)
        return path

    def is_valid(self, value: Any) -> bool:
        return isinstance(value, str) and os.path.isdir(value)


class FileList(ListField):
    expected = "a list of files"

    def coerce(self, value: Any) -> Any:
        paths = [FileField().coerce(path) for path in super().coerce(value)]
        if missing := [path for path in paths if not FileField().is_valid(path)]:
            raise ValueError(f"{missing[0]} does not exist on this machine")
        return paths

    def is_valid(self, value: Any) -> bool:
        return super().is_valid(value) and all(FileField().is_valid(path) for path in value)


class Ingredients(MutableMapping[str, Any]):
    """A recipe's inputs or outputs. Each value is converted and checked as it is assigned."""

    def __init__(self, fields: Mapping[str, Field], kind: str) -> None:
        self.fields, self._kind = dict(fields), kind
        self._values: dict[str, Any] = {}
        if strays := [name for name, field in fields.items() if not isinstance(field, Field)]:
            raise IngredientError(f"the {kind} {strays[0]} must be declared as a field, such as StringField()")

    def assign(self, name: str, value: object, source: str = "") -> None:
        """`source` tells the user where the value came from."""
        source = source and f" ({source})"
        if (field := self.fields.get(name)) is None:
            known = ", ".join(self.fields) or "none"
            raise IngredientError(f"there is no {self._kind} named {name}{source}; the recipe declares {known}")
        try:
            may_be_none = field.optional or getattr(field, "default", "") is None
            self._values[name] = None if value is None and may_be_none else field.check(value)
        except ValueError as error:
            raise IngredientError(f"the {self._kind} {name} cannot be {value!r:.200}{source}: {error}") from None

    def is_set(self, name: str) -> bool:
        """By something other than a default that has yet to be read."""
        return name in self._values

    def missing(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.required and name not in self._values]

    def __setitem__(self, name: str, value: object) -> None:
        self.assign(name, value)

    def __getitem__(self, name: str) -> Any:
        if name not in self._values and hasattr(self.fields.get(name), "default"):
            default = self.fields[name].default
            self.assign(name, copy.deepcopy(default) if isinstance(default, list | dict) else default, "its default")
        return self._values[name]

    def __delitem__(self, name: str) -> None:
        del self._values[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, field in self.fields.items() if name in self._values or hasattr(field, "default"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))
