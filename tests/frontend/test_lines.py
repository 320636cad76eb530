import random

import pytest

from jobmesh.frontend.lines import LineSplitter


@pytest.mark.parametrize("at_returns", [False, True])
def test_lines_come_whole_and_at_once_however_they_are_cut(at_returns):
    chance, ends = random.Random(1), b"\r\n" if at_returns else b"\n"
    splitter, fed, given = LineSplitter(float("inf"), at_returns), b"", b""
    for _ in range(500):
        piece = bytes(chance.choices(b"abc\r\n", k=chance.randrange(6)))
        fed += piece
        given += splitter.feed(piece)
        assert given == fed.rstrip(bytes(set(b"abc\r") - set(ends)))
    assert given + splitter.flush() == fed


def test_only_a_line_that_is_too_long_is_cut():
    splitter = LineSplitter(longest=4)
    assert splitter.feed(b"a long one\nab") == b"a long one\n"
    assert splitter.feed(b"cd") == b""
    assert splitter.feed(b"e") == b"abcde"
    assert splitter.feed(b"f\nghijk") == b"f\nghijk"
    assert splitter.flush() == b""
