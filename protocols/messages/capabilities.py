"""Which messages and fields a peer knows, so that adding one does not need equal versions.

Each side's `Hello` lists its codes, with the number of fields that it knows of each.
"""

from collections.abc import Sequence
from typing import Annotated

from jobmesh.protocols.errors import Unsupported
from jobmesh.protocols.messages.codec import Annotation, Hint, classes, codes

FieldCounts = Sequence[tuple[int, Annotated[int, range(2**16)]]]  # of each code
# The first version of the protocol sent no list. Its controller is only ever stopped, so the edits are left out.
FIRST_VERSION = (
    *enumerate((6, 3, 2, 3, 4, 1, 2, 4, 4, 1, 5, 2, 2, 3), start=1),
    *enumerate((4, 3, 6, 4, 3, 3, 4, 1), start=20),
    *enumerate((3, 2, 3), start=50),
    *enumerate((3, 2, 3, 3, 1), start=60),
    (100, 29),
)


def own_field_counts() -> FieldCounts:
    return [(code, len(cls.__annotations__)) for code, cls in classes.items()]


class Capabilities:
    def __init__(self, field_counts: FieldCounts) -> None:
        self._counts = dict(field_counts)
        self.lacks_anything = any(self._counts.get(code, -1) < count for code, count in own_field_counts())

    def supports(self, cls: type, field: str = "") -> bool:
        return codes[cls] in self._counts and field not in self.unknown_fields(cls)

    def unknown_fields(self, cls: type) -> list[str]:
        return list(cls.__annotations__)[self._counts.get(codes[cls], 0) :]

    def trim(self, value: object) -> object:
        """Leaves off the fields that the peer lacks, at any depth. Raises Unsupported if that changes the meaning."""
        if isinstance(value, dict):
            return {key: self.trim(item) for key, item in value.items()}
        if not isinstance(value, tuple | list):
            return value
        cls: Annotation = type(value)
        if cls in codes:
            if not self.supports(cls):
                raise Unsupported(f"it does not know the message {cls.__name__}")
            for name in self.unknown_fields(cls):
                is_default = name in cls._field_defaults and getattr(value, name) == cls._field_defaults[name]
                if not is_default and cls.__annotations__[name] != Hint:
                    raise Unsupported(f"it does not know the field {cls.__name__}.{name}")
            value = value[: self._counts[codes[cls]]]
        return tuple(map(self.trim, value))
