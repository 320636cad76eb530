"""Messages are named tuples. On the wire and on disk each is a msgpack pair: its code, and its fields."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Annotated, Any, TypeVar, get_args, get_origin

import msgpack

MAX_MESSAGE_BYTES = 128 * 2**20
# A sender puts no more than this in one message, which keeps it below that limit.
BATCH_BYTES = 16 * 2**20
BATCH_RESULTS = 1024
_SHORT_ARRAY = 4096

Message = tuple[object, ...]
Row = tuple[int, Message]  # a message's code and fields
Name = Annotated[str, "printable, and at most 255 characters"]
Seconds = Annotated[float, "a time that something can have taken"]
Hint = Annotated[str, "left off for a peer that does not know it"]
Annotation = Any  # a class or a form of `typing`
Unchecked = Any  # what msgpack has unpacked: `validation` or a stored format vouches for its type
_Class = TypeVar("_Class", bound=type)
_Record = TypeVar("_Record", bound=Message)
classes: dict[int, type[Message]] = {}  # by code
codes: dict[type, int] = {}


class BadMessage(ValueError):
    """What a peer has sent is not what the protocol allows."""


def message(code: int) -> Callable[[_Class], _Class]:
    """Gives a code to a message, or from 100 to a record inside messages. Journals hold codes, so none is reused."""

    def register(cls: _Class) -> _Class:
        assert code not in classes
        classes[code], codes[cls] = cls, code
        return cls

    return register


def to_row(item: Message) -> Row:
    return codes[type(item)], item


def from_row(row: Row) -> Message:
    code, fields = row
    return build(classes[code], fields)


def build(cls: type[_Record], fields: Sequence[object]) -> _Record:
    """Makes a named tuple of unpacked fields, and likewise the named tuples that its annotations name in them."""
    make: Callable[..., _Record] = cls
    if inner := _inner_builders(cls):
        fields = list(fields)
        for index, build_inner in inner:
            if index < len(fields) and fields[index] is not None:
                fields[index] = build_inner(fields[index])
    try:
        return make(*fields)
    except TypeError:
        # A later version may have added fields. One that is None asks for nothing.
        known = len(cls.__annotations__)
        if len(fields) <= known:
            raise
        if any(value is not None for value in fields[known:]):
            raise BadMessage(f"a {cls.__name__} has fields that only a later jobmesh knows: upgrade this one") from None
        return make(*fields[:known])


@cache
def _inner_builders(cls: type) -> list[tuple[int, Callable[[Unchecked], object]]]:
    builders = enumerate(map(builder_for, cls.__annotations__.values()))
    return [(index, builder) for index, builder in builders if builder]


@cache
def builder_for(annotation: Annotation) -> Callable[[Unchecked], object] | None:
    """For a named tuple, an optional one or a sequence of them. None for any other annotation."""
    if hasattr(annotation, "_fields"):
        return partial(build, annotation)
    origin: object = get_origin(annotation)
    arguments = get_args(annotation)
    first = builder_for(arguments[0]) if arguments and origin is not Callable else None
    if first and origin in (tuple, Sequence):
        return lambda items: tuple(map(first, items))
    return first


def packer() -> Callable[[object], bytes]:
    """A quicker `pack`, for use by one thread."""
    return msgpack.Packer(unicode_errors="surrogateescape").pack


class Decoder:
    """Turns a stored stream of bytes, cut anywhere, back into messages."""

    def __init__(self) -> None:
        self._unpacker = msgpack.Unpacker(
            use_list=False,
            unicode_errors="surrogateescape",
            read_size=64 * 1024,
            max_buffer_size=MAX_MESSAGE_BYTES,
            max_array_len=2**24,
        )

    def decode(self, data: bytes) -> list[Message]:
        """Raises ValueError if the stream holds anything but messages."""
        try:
            self._unpacker.feed(data)
            return [build(classes[code], fields) for code, fields in self._unpacker]
        except (msgpack.UnpackException, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"malformed message ({type(error).__name__}: {error})") from None


def pack(value: object) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogateescape")


def unpack(data: bytes | memoryview) -> Unchecked:
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogateescape")


def unpack_untrusted(data: bytes | memoryview) -> Unchecked:
    """Raises BadMessage."""
    try:
        try:
            return msgpack.unpackb(data, use_list=False, unicode_errors="surrogateescape", max_array_len=_SHORT_ARRAY)
        except ValueError:
            # msgpack makes each array as long as it claims to be, so nested lies could fill the memory.
            skipper = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data))
            skipper.feed(data)
            skipper.skip()
            return unpack(data)
    except (msgpack.UnpackException, ValueError, TypeError, OverflowError) as error:
        raise BadMessage(f"it is no msgpack ({str(error) or type(error).__name__})") from None
