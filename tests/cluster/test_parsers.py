"""What the caller reads: records and output from workers, and the source of its own modules."""

import json
import logging
import time

from hypothesis import given, settings
from hypothesis import strategies as st

from jobmesh.cluster.modules.own_modules import imported_by
from jobmesh.frontend.futures.relay import Relay
from jobmesh.protocols.calls import LENGTH_BYTES, YIELDED, records
from jobmesh.protocols.messages.tasks import NOTES

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
names = st.from_regex(r"[a-zé_][a-z0-9é_]{0,5}_", fullmatch=True)
scalars = st.none() | st.integers() | st.text(max_size=3) | st.lists(st.booleans(), max_size=1)


@quick
@given(st.lists(st.none() | st.binary(max_size=20)), st.integers(1, 30))
def test_records_come_out_whole_wherever_the_stream_is_cut(sent, step):
    stream = b"".join(YIELDED if item is None else len(item).to_bytes(LENGTH_BYTES, "little") + item for item in sent)
    held, found = bytearray(), []
    for start in range(0, len(stream), step):
        held += stream[start : start + step]
        has_yielded = True
        while has_yielded:
            whole, has_yielded = records.take_records(held)
            found += [*whole, None] if has_yielded else whole
    assert found == sent and not held


@quick
@given(st.lists(names, min_size=4, max_size=4), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(" \t"))
def test_imports_are_found_in_source_as_people_save_it(wanted, newline, blank):
    text = "\ufeffimport {}.x as y, {}\ndef f():\n from {}.z import q\n import \\\n {}  # why\n".format(*wanted)
    assert set(imported_by([text.replace(" ", blank).replace("\n", newline).encode()])) == set(wanted)


def test_a_long_word_in_source_is_read_in_linear_time():
    began = time.process_time()
    assert not list(imported_by([b"from " + b"a" * 200_000, b"from " + b"a." * 100_000, b"from" + b" " * 200_000]))
    assert time.process_time() - began < 5  # It takes milliseconds, or else minutes.


@quick
@given(scalars, st.dictionaries(st.sampled_from(["msg", "name", "levelno", "args"]), scalars), st.binary())
def test_a_damaged_log_line_costs_no_other(flag, fields, noise):
    good = json.dumps([False, {"msg": "whole", "name": "relayed", "levelno": logging.ERROR}])
    heard, logger = [], logging.getLogger("relayed")
    logger.filters = [heard.append]
    Relay().feed("a", NOTES, b"%s\n%s\n%s\n" % (json.dumps([flag, fields]).encode(), noise, good.encode()))
    assert [record.msg for record in heard] == ["[a] whole"]
