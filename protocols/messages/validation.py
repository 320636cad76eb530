"""What a peer may send: which messages, and of what types their fields are, as the annotations say.

Nothing from a link reaches a core or a journal unchecked. Rows are checked a column at a time, so that a batch of a
thousand costs little more than one.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from itertools import chain
from math import isnan
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, is_typeddict

from jobmesh.protocols.messages import agent_messages, client_messages, codec
from jobmesh.protocols.messages.codec import Annotation, BadMessage, Message, Name, Seconds, Unchecked, unpack_untrusted

_INPUT, _LEND = 9, 49
# The codes that each role may send to each other.
_SENDS: dict[tuple[str, str], Collection[int]] = {
    ("controller", "agent"): range(1, 20),
    ("agent", "controller"): range(20, 40),
    ("client", "controller"): {_INPUT, *range(50, 60)},
    ("controller", "client"): range(60, 70),
}
_EDITS = range(40, _LEND)
_NUMBERS = (int, float)
_SCALARS: dict[type, set[type]] = {
    bool: {bool, int},
    int: {int, bool},
    float: {float, int},
    str: {str},
    bytes: {bytes},
    NoneType: {NoneType},
}

Column = Sequence[Unchecked]  # many values that should be of one type
Check = Callable[[Column], None]  # raises BadMessage


def reader(sender: str, receiver: str) -> Callable[[Unchecked], Message]:
    """Turns an unpacked row into its message, or raises BadMessage."""
    return partial(_read, _SENDS.get((sender, receiver), ()), f"the {sender} may send the {receiver}")


def read_greeting(role: str, greeting: bytes, more: bytes | None) -> object:
    """A peer greets before it knows the other, so the fields that a later version has added are passed over."""
    fields, rest = unpack_untrusted(greeting), unpack_untrusted(more) if more else ()
    if role != "agent" and (role != "client" or fields is None):
        return fields
    kind = agent_messages.Facts if role == "agent" else client_messages.ClientGreeting
    if type(fields) is tuple and type(rest) is tuple:
        fields = (fields + rest)[: len(kind._fields)]
    return read_value(kind.__name__, kind, fields)


def read_value(name: str, annotation: Annotation, value: Unchecked) -> Unchecked:
    """The value with its named tuples built. If it does not fit, raises a BadMessage that starts with `name`."""
    _check_part(name, _check(annotation), (value,))
    build = codec.builder_for(annotation)
    return build(value) if build and value is not None else value


def _read(codes: Collection[int], allowed: str, row: Unchecked) -> Message:
    if type(row) is not tuple or len(row) != 2 or type(row[0]) is not int:
        raise BadMessage("it is no pair of a code and fields")
    if row[0] not in codes or (cls := codec.classes.get(row[0])) is None:
        raise BadMessage(f"its code, {row[0]}, is none that {allowed}")
    message: Message = read_value(cls.__name__, cls, row[1])
    if type(message) is client_messages.Submit:
        _read(_EDITS, "an edit may have", message.edit)
    return message


@cache
def _check(annotation: Annotation) -> Check:
    origin: object = get_origin(annotation)
    arguments = get_args(annotation)
    if annotation in (Any, object):
        return lambda values: None
    if annotation in _SCALARS:
        return partial(_scalars, annotation)
    if hasattr(annotation, "_fields"):
        fields = {f".{name}": kind for name, kind in annotation.__annotations__.items()}
        return _rows(fields, tuple(annotation._field_defaults.values()))
    if is_typeddict(annotation):
        return partial(_records, annotation)
    if annotation == Name:
        return _names
    if annotation == Seconds:
        return _durations
    if origin is Annotated and isinstance(arguments[1], range):
        return partial(_within, arguments[1])
    if origin is Annotated:
        return _check(arguments[0])
    if origin in (Union, UnionType) and len(arguments) == 2 and arguments[1] is NoneType:
        return partial(_optional, _check(arguments[0]))
    if origin in (Union, UnionType):
        return partial(_alternatives, list(map(_check, arguments)))
    if origin is dict:
        return partial(_mappings, _check(arguments[0]), _check(arguments[1]))
    if origin is Sequence or arguments[-1] is ...:
        return partial(_lists, _check(arguments[0]))
    return _rows({f"[{index}]": argument for index, argument in enumerate(arguments)})


def _check_part(name: str, check: Check, values: Column) -> None:
    try:
        check(values)
    except BadMessage as fault:
        raise BadMessage(f"{name}{fault}") from None


def _expect(values: Column, types: set[type], wanted: str) -> None:
    if not types.issuperset(map(type, values)):
        found = next(value for value in values if type(value) not in types)
        raise BadMessage(f" is {'None' if found is None else type(found).__name__}, where {wanted} is needed")


def _scalars(kind: type, values: Column) -> None:
    _expect(values, _SCALARS[kind], kind.__name__)
    if kind is int and max(values) >= 2**63:
        raise BadMessage(" is past 63 bits")
    if kind is float and any(map(isnan, values)):
        raise BadMessage(" is not a number")


def _names(values: Column) -> None:
    _expect(values, {str}, "str")
    if not all(len(value) <= 255 and value.isprintable() for value in set(values)):
        raise BadMessage(f" is not {get_args(Name)[1]}")


def _durations(values: Column) -> None:
    _scalars(float, values)
    if min(values) <= -1 or max(values) > 1e10:  # Rounding may leave one just below 0.
        raise BadMessage(f" is not {get_args(Seconds)[1]}")


def _within(allowed: range, values: Column) -> None:
    _expect(values, {int}, "int")
    if min(values) not in allowed or max(values) not in allowed:
        raise BadMessage(f" is not from {allowed[0]} to {allowed[-1]}")


def _optional(check_present: Check, values: Column) -> None:
    if present := [value for value in values if value is not None]:
        check_present(present)


def _alternatives(checks: list[Check], values: Column) -> None:
    for value in values:
        faults = []
        for check in checks if value is not None else reversed(checks):
            try:
                check([value])
                break
            except BadMessage as fault:
                faults.append(fault)
        else:
            raise faults[0]


def _mappings(check_keys: Check, check_items: Check, values: Column) -> None:
    _expect(values, {dict}, "a map")
    if keys := list(chain.from_iterable(values)):
        check_keys(keys)
        check_items([item for value in values for item in value.values()])


def _records(kind: Annotation, values: Column) -> None:
    """For a TypedDict. Keys that it lacks are let through, since a later version may have added them."""
    _expect(values, {dict}, "a map")
    for name, annotation in kind.__annotations__.items():
        column = [value[name] for value in values if name in value]
        if len(column) < len(values) and name in kind.__required_keys__:
            raise BadMessage(f".{name} is missing")
        if column:
            _check_part(f".{name}", _check(annotation), column)


def _lists(check_items: Check, values: Column) -> None:
    _expect(values, {tuple}, "an array")
    if items := values[0] if len(values) == 1 else list(chain.from_iterable(values)):
        check_items(items)


def _rows(fields: dict[str, object], defaults: tuple[object, ...] = ()) -> Check:
    """`fields` are annotations by name. The last may be left out, if they have defaults."""
    columns = [(name, annotation, _check(annotation)) for name, annotation in fields.items()]
    lengths = set(range(len(columns) - len(defaults), len(columns) + 1))

    def check(values: Column) -> None:
        if len(values) == 1 and type(values[0]) is tuple and len(values[0]) in lengths:
            # A lone row is as common as a batch, and most of its fields need no call.
            doubtful = [
                (column, (value,))
                for column, value in zip(columns, values[0], strict=False)
                if type(value) is not column[1] or (column[1] in _NUMBERS and not value < 2**63)
            ]
        else:
            _expect(values, {tuple}, "an array")
            if odd := set(map(len, values)) - lengths:
                raise BadMessage(f" has {min(odd)} fields, where {len(columns)} are needed")
            if defaults:
                values = [row + defaults[len(defaults) - len(columns) + len(row) :] for row in values]
            doubtful = list(zip(columns, zip(*values, strict=True), strict=True))
        for (name, _, check_column), column in doubtful:
            _check_part(name, check_column, column)

    return check
