"""The text of a module, as the caller and its workers each find it on their own disk."""


def read_source(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None
