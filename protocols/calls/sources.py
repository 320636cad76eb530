"""The text of a module, as the caller and its workers each find it on their own disk."""

Sources = dict[str, bytes | None]  # by their paths from a root; None for a text that the caller no longer has


def read_source(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None
