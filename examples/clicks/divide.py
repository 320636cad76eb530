"""Splits a log so that each user's clicks are all in one part. Usage: divide.py LOG PARTS FOLDER"""

import sys
import zlib
from contextlib import ExitStack

log, count, folder = sys.argv[1:]
with open(log, "rb") as clicks, ExitStack() as stack:
    parts = [stack.enter_context(open(f"{folder}/part{number}.txt", "wb")) for number in range(int(count))]
    for line in clicks:
        if words := line.split():
            parts[zlib.crc32(words[0]) % len(parts)].write(b" ".join(words) + b"\n")
