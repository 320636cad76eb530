"""Nodes, addresses, durations, credentials and the dashboard's queries, as people type and save them."""

from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobmesh.controller.dashboard import api
from jobmesh.controller.settings import MAX_NODES, MAX_SLOTS, count_slots, parse_node, parse_nodes
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net import credentials
from jobmesh.protocols.net.addresses import Address, parse_address, parse_listen, parse_port
from jobmesh.protocols.quantities import parse_duration

quickly = settings(derandomize=True, deadline=None, database=None, max_examples=150)
PIECES = [*"@/:[]+-%.,=\\ \r\n\0\udcffé٣hms09a", "agent://", "slurm://", "local://", "tcp:", ":interface=", "9" * 70]
jumbles = st.lists(st.sampled_from(PIECES), max_size=7).map("".join)
hosts = st.from_regex(r"[a-z][a-z0-9-]{0,9}(\.[a-z]{1,5})?", fullmatch=True) | st.ip_addresses().map(str)
addresses = st.builds(Address, hosts, st.integers(0, 65535))


@quickly
@given(jumbles)
def test_any_text_is_read_or_refused(text):
    for parse in (parse_nodes, parse_port, parse_duration, lambda rule: count_slots(rule, 4)):
        try:
            parse(text)
        except JobmeshError:
            pass
    for parse in (parse_listen, lambda text: parse_address(text, 1), lambda text: parse_listen(f"1:interface={text}")):
        try:
            assert b"\0" not in parse(text).host.encode("idna")  # as the resolver needs
        except JobmeshError:
            pass


@quickly
@given(addresses, st.integers(1, MAX_SLOTS), st.lists(st.sampled_from(["a", "big"]), min_size=1))
def test_nodes_and_addresses_read_as_they_are_written(address, slots, groups):
    assert parse_address(str(address), 1) == parse_listen(f"tcp:{address.port}:interface={address.host}") == address
    spec = parse_node(f" @{'+'.join(groups)}/{slots}/Agent://{address}/\r")
    assert spec[1:] == (f"agent://{address}", "agent", slots, tuple(groups))


@quickly
@given(st.integers(0, 999), st.integers(0, 999), st.integers(0, 99999))
def test_durations(hours, minutes, milliseconds):
    seconds = milliseconds / 1000
    assert parse_duration(f" {hours}H{minutes}m{seconds}\r") == pytest.approx(hours * 3600 + minutes * 60 + seconds)


def test_a_list_of_nodes_from_a_file():
    assert parse_nodes("a\r\n\r\n2/b, c\n") == parse_nodes("a,2/b,c")


@pytest.mark.parametrize(
    "text",
    ["agent:/a", "agent://me@a", "agent://a/b", "agent://a..b", "agent://a b", "@/a", "0/a", f"{MAX_SLOTS + 1}/a"],
)
def test_what_is_no_node(text):
    with pytest.raises(JobmeshError):
        parse_node(text)


def test_an_empty_interface_does_not_mean_all():
    with pytest.raises(JobmeshError, match="interface=ADDRESS"):
        parse_listen("tcp:7810:interface=")


def test_the_limit_on_nodes():
    names = [f"host{number}" for number in range(MAX_NODES + 1)]
    assert len(parse_nodes(names[1:])) == MAX_NODES
    with pytest.raises(JobmeshError, match=f"at most {MAX_NODES}"):
        parse_nodes(names)


def test_credentials_that_are_cut_or_changed_are_refused_or_whole(tmp_path):
    whole, path = credentials.issue("agent", credentials.issue("authority")), tmp_path / "agent.pem"
    pem = whole.to_pem()
    for at in range(0, len(pem), 3):
        for content in (pem[:at], pem[:at] + (b"B" if pem[at] == ord("A") else b"A") + pem[at + 1 :]):
            path.write_bytes(content)
            try:
                loaded = credentials.load(str(path), "agent")
            except JobmeshError as error:
                assert str(path) in str(error)
            else:
                assert loaded[1:] == whole[1:]


@quickly
@given(st.sampled_from([route for route in api.ROUTES if route.options]), jumbles, st.data())
def test_a_query_gives_its_text_or_a_message(route, text, data):
    name, path = data.draw(st.sampled_from(route.options)), route.path.format(job=1, task=1)
    try:
        value = api._arguments(route, path, f"{name}={quote(text, errors='surrogateescape')}")[name]
    except JobmeshError as error:
        assert str(error).startswith(f"{name} must be")
    else:
        assert value == text or value == int(text)
