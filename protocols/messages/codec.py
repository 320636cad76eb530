"""Messages are named tuples. On the wire and on disk each is a msgpack pair: its code, and its fields."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgpack

MAX_MESSAGE_BYTES = 128 * 2**20
# Senders end a batch here, which keeps every message below that.
BATCH_BYTES = 16 * 2**20
BATCH_RESULTS = 1024
_SHORT_ARRAY = 4096

Message = tuple[Any, ...]
Name = Annotated[str, "printable, and at most 255 characters"]
Seconds = Annotated[float, "a time that something can have taken"]
_Class = TypeVar("_Class", bound=type)
_classes: dict[int, Callable[..., Message]] = {}
_codes: dict[type, int] = {}


class Misfit(ValueError):
    """What a peer has sent is not what the protocol allows."""


def message(code: int) -> Callable[[_Class], _Class]:
    """Gives a message its code. Journals hold these codes, so one is never reused."""

    def register(cls: _Class) -> _Class:
        assert code not in _classes
        _classes[code] = cls
        _codes[cls] = code
        return cls

    return register


def class_of(code: int) -> Callable[..., Message] | None:
    return _classes.get(code)


def to_row(item: Message) -> tuple[int, Message]:
    return _codes[type(item)], item


def from_row(row: Any) -> Message:
    code, fields = row
    return _classes[code](*fields)


class Encoder:
    """For use by one thread."""

    def __init__(self) -> None:
        self._pack = msgpack.Packer(unicode_errors="surrogateescape").pack

    def encode(self, item: Message) -> bytes:
        return self._pack((_codes[type(item)], item))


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
            return [_classes[code](*fields) for code, fields in self._unpacker]
        except (msgpack.UnpackException, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"malformed message ({type(error).__name__}: {error})") from None


def pack(value: object) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogateescape")


def unpack(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogateescape")


def unpack_untrusted(data: bytes | memoryview) -> Any:
    """Raises Misfit."""
    try:
        try:
            return msgpack.unpackb(data, use_list=False, unicode_errors="surrogateescape", max_array_len=_SHORT_ARRAY)
        except ValueError:
            # msgpack makes each array as long as it claims to be, so nested lies could fill the memory.
            scout = msgpack.Unpacker(max_buffer_size=len(data), read_size=len(data))
            scout.feed(data)
            scout.skip()
            return unpack(data)
    except (msgpack.UnpackException, ValueError, TypeError, OverflowError) as error:
        raise Misfit(f"it is no msgpack ({str(error) or type(error).__name__})") from None
