"""What the pools run. They are in a module, so that each pool can send them by name."""

import os
import subprocess
import time


def echo(value):
    return value


def spin(microseconds):
    until = time.perf_counter() + microseconds / 1e6
    while time.perf_counter() < until:
        pass
    return microseconds


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.05)
    return path


def run_command(arguments):
    return subprocess.call(arguments)
