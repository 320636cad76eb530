"""Prints the lines of a file that hold a number and nothing else."""

import re
import sys

with open(sys.argv[1], errors="replace") as file:
    sys.stdout.writelines(line for line in file if re.fullmatch(r"\d\.\d+\n", line))
