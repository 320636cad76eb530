"""Finds the whole lines in output that comes in pieces. It is packed into `srun`, so it imports nothing."""


def end_of_lines(data: bytes, at_returns: bool) -> int:
    """Where the last whole line ends. With `at_returns`, a carriage return ends a line too."""
    return max(data.rfind(b"\n"), data.rfind(b"\r") if at_returns else -1) + 1


class LineSplitter:
    def __init__(self, longest: float, at_returns: bool = False) -> None:
        self._longest, self._at_returns = longest, at_returns
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Returns the lines that `data` completes, and after them an unfinished one that has grown past `longest`."""
        end = end_of_lines(data, self._at_returns)
        lines = self.flush() + data[:end] if end else b""
        self._unfinished += data[end:]
        return lines + self.flush() if len(self._unfinished) > self._longest else lines

    def flush(self) -> bytes:
        """Gives up the unfinished line."""
        line, self._unfinished = bytes(self._unfinished), bytearray()
        return line
