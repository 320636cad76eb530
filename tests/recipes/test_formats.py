"""Parsets, cluster descriptions and data maps."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jobmesh import JobmeshError
from jobmesh.frontend.parsets.clusterdesc import is_clusterdesc
from jobmesh.recipes import (
    ClusterDesc,
    DataMap,
    Parset,
    align_data_maps,
    get_compute_nodes,
    get_head_node,
    load_data_map,
    store_data_map,
)
from jobmesh.recipes.config import Config
from tests.support.processes import ROOT
from tests.support.recipes import write

SAMPLES = ROOT.parent / "shared" / "samples"
with_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="the sample files are not here")

PARSET = """\
# It's a comment.
name = "a # b = c"  # and another
filter = a=b
empty =
list = [a, 'b, c',

    # between
    [1, 2]]
words = one \\
  two
joined = "ab"
  "cd"
step.count = 3
step.gain = 1e-3
step.on = Yes
"""


@pytest.mark.parametrize(
    "saved",
    [
        PARSET,
        PARSET.replace("\n", "\r\n"),
        PARSET.replace("\n", "\r"),
        "\ufeff" + PARSET.rstrip(),
        PARSET.replace("name = ", "\tname\t=\t").replace("\n", " \n\n"),
    ],
)
def test_a_parset_reads_the_same_however_it_was_saved(saved):
    parset = Parset(write("p", saved))
    assert [parset[key] for key in ("name", "filter", "empty", "words", "joined")] == [
        *("a # b = c", "a=b", "", "one two", "abcd")
    ]
    assert parset.getStringVector("list") == ["a", "b, c", ["1", "2"]]
    step = parset.makeSubset("step.")
    assert (step.getInt("count"), step.getFloat("gain"), step.getBool("on"), len(step)) == (3, 0.001, True, 3)
    assert (step.getInt("absent", 7), step.get("absent"), "absent" in step) == (7, None, False)


def test_a_repeated_key_takes_the_later_value(caplog):
    assert Parset(write("p", "a = 1\na = 2\n")).getInt("a") == 2
    assert "p:2: a replaces its value from line 1" in caplog.text


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("[node08..node11]", "node08 node09 node10 node11"),
        ("[node08..11]", "node08 node09 node10 node11"),
        ("[n10..8, x]", "n10 n09 n08 x"),
        ("[n8 .. 10]", "n8 n9 n10"),
        ("[part1..3.cfg]", "part1.cfg part2.cfg part3.cfg"),
        ("[p1.cfg..p2.cfg]", "p1.cfg p2.cfg"),
        ("[a{1..3}b]", "a1b a2b a3b"),
        ("[r1n1..r1n2]", "r1n1 r1n2"),
        ("[10.0.0.1..10.0.0.2]", "10.0.0.1 10.0.0.2"),
        ("[/h1..2/d1..3]", "/h1/d1 /h1/d2 /h1/d3 /h2/d1 /h2/d2 /h2/d3"),
        ("[/a/../b, /a1/../a2, ../x]", "/a/../b /a1/../a2 ../x"),
        ("['1..3', \"2*x\"]", "1..3 2*x"),
        ("[3*x, 0*y]", "x x x"),
        ("[2*(a,b), 2*(c;d)]", "a b a b c d c d"),
        ("[2*4..6]", "4 5 6 4 5 6"),
        ("[2*2*(a,2*b)]", "a b b " * 4),
        ("[a*2, Gain:*]", "a*2 Gain:*"),
        ("1..3", "1..3"),
    ],
)
def test_ranges_and_repeats(value, expected):
    assert Parset(text=f"k = {value}").getStringVector("k", expandable=True) == expected.split()


def test_expansion_is_on_request_and_keeps_sublists():
    parset = Parset(text="a = [1..3, 2*x]\nb = [2*[1,2]]")
    assert parset.getStringVector("a") == ["1..3", "2*x"]
    assert parset.getIntVector("b", expandable=True) == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\nk = 1", "p:1: expected KEY = VALUE"),
        ("\nk = 'open", "p:2: a ' is not closed"),
        ("= 1", "p:1: there is no key"),
        ("\n\nk = [1, 2", r"p:3: k .* a \] is missing"),
        ("k = [1, two]", "p:1: k is not a list of whole numbers.*'two'"),
        ("k = [1..99999999999]", "p:1: .* limit of 16 MiB"),
        ("k = [9999*[9999*[9999*1]]]", "p:1: .* limit of 16 MiB"),
        ("k = " + "[" * 2000 + "]" * 2000, "p:1: .* limit of 32"),
        ("K = 1", "p has no key k"),
        ("k = 1".encode("utf-16"), "save it as UTF-8"),
        ("k = [1,,2]", "p:1: k is not a list of whole numbers"),
        ("k = [" + "1..x" * 2000 + "]", "p:1: .* limit of 4096"),
    ],
    ids=range(12),
)
def test_a_bad_parset_is_named_with_its_line(text, message):
    with pytest.raises(JobmeshError, match=message):
        Parset(write("p", text)).getIntVector("k", expandable=True)


@pytest.mark.parametrize("load", [Parset, ClusterDesc, load_data_map, lambda path: Config([path])])
def test_a_file_one_byte_past_the_limit_is_refused(load):
    with open("big", "wb") as file:
        file.truncate(2**24 + 1)
    with pytest.raises(JobmeshError, match="big is larger than the limit of 16 MiB"):
        load("big")


def test_the_limit_on_size_counts_bytes():
    full = "ClusterName = é\r\n#".encode().ljust(2**24, b"x")
    assert ClusterDesc(write("c", full)).name == "é"
    with pytest.raises(JobmeshError, match="limit of 16 MiB"):
        ClusterDesc(write("c", full + b"x"))


def test_the_limits_on_depth():
    for level in range(33):
        write(str(level), f"ClusterName = c\nSubClusters = [{level + 1}]")
    write("33", "ClusterName = c\nCompute.Nodes = [deep]")
    assert get_compute_nodes(ClusterDesc("1")) == ["deep"]
    with pytest.raises(JobmeshError, match="32:2: 33 is a sub-cluster deeper than the limit of 32"):
        ClusterDesc("0")
    assert str(Parset(text="k = " + "[" * 32 + "1" + "]" * 32).getIntVector("k")).count("[") == 32
    with pytest.raises(JobmeshError, match="limit of 32"):
        Parset(text="k = " + "[" * 33 + "1" + "]" * 33).getIntVector("k")


seeded = settings(derandomize=True, max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))
AWKWARD = st.text('ab1 #=,;[](){}*.\\"é', max_size=6)


@seeded
@given(st.lists(st.recursive(AWKWARD, lambda item: st.lists(item, max_size=3), max_leaves=6), max_size=4))
def test_a_quoted_list_reads_back(value):
    def spelt(item):
        return f"'{item}'" if isinstance(item, str) else "[" + ", # why\n ".join(map(spelt, item)) + "]"

    assert Parset(text=f"k = {spelt(value)}").getStringVector("k", expandable=True) == value


@seeded
@given(st.lists(st.tuples(st.just("h"), AWKWARD.map("/'{}".format) | st.lists(AWKWARD, max_size=2), st.booleans())))
def test_a_data_map_reads_back(entries):
    store_data_map("m", entries)
    assert [(product.host, product.file, product.skip) for product in DataMap.load("m")] == entries


@seeded
@given(
    st.sampled_from(["", "[", "ClusterName = c\nCompute.Nodes = ["]),
    st.lists(st.sampled_from([*"[](){},;'\"#=*\\ \na12", "..", "('h', 'f')", "True"])).map("".join),
)
def test_any_text_is_read_or_refused_by_name(head, text):
    for load in (load_data_map, lambda path: get_compute_nodes(ClusterDesc(path))):
        try:
            assert isinstance(load(write("saved", head + text)), list)
        except JobmeshError as error:
            assert str(error).startswith("saved")


def test_subclusters_are_relative_to_their_file_and_follow_it():
    write("site/rack1.cd", "ClusterName = one\nCompute.Nodes = [a1..2]\nHead.Nodes = [h, i]")
    write("site/rack2.cd", "clustername = two\ncompute.nodes = a2")
    top = write("site/all.cd", "ClusterName = all\nCompute.Nodes = [z]\nSubClusters = [rack1..2.cd]")
    cluster = ClusterDesc(top)
    assert (cluster.name, get_compute_nodes(cluster), get_head_node(cluster)) == ("all", ["z", "a1", "a2", "a2"], "h")
    assert cluster.get("Storage.Nodes") == []
    assert is_clusterdesc(Path(top).read_text())
    assert not is_clusterdesc("# ClusterName = x\nssh -o Port=22 a\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Compute.Nodes = [a]", "c has no ClusterName"),
        ("ClusterName = c\nSubClusters = [c]", "c:2: c is a sub-cluster of itself"),
        ("ClusterName = c\nSubClusters = [gone]", "c:2: gone does not exist"),
        ("ClusterName = c\nCompute.Nodes = a, b", r"c:2: write Compute.Nodes as \[one, two\]"),
        ("ClusterName = c\nCompute.Nodes = [a]\nstray line", "c:2: write Compute.Nodes as"),
        ("ClusterName = c\nCompute.Nodes = [a b]", "c:2: 'a b' is not a host"),
        ("ClusterName = c\nCompute.Nodes = [a1..b3]", "c:2: 'a1..b3' is not a host"),
    ],
)
def test_a_bad_cluster_description(text, message):
    with pytest.raises(JobmeshError, match=message):
        get_compute_nodes(ClusterDesc(write("c", text)))


@pytest.mark.parametrize(
    "text",
    [
        "a = [ /x, '/y z' ]\nb = [/w]\nc = []\n",
        "\ufeff# made by hand\r\n\r\n[('a', '/x'), ('a', '/y z'),\r\n ('b', '/w')]\r\n",
        "[{'host': 'a', 'file': '/x', 'skip': False}, ('a', '/y z', False), ('a', '/no', True),"
        " {'host': 'a', 'file': '/unsaid'}, {'host': 'b', 'file': '/w', 'skip': False}]",
        """[{'host': 'a', 'file': "['/x', '/no', '/y z']", 'skip': False, 'file_skip': [False, True, False]},
            {'host': 'b', 'file': "['/w']", 'skip': False, 'file_skip': [False]}]""",
    ],
)
def test_each_form_of_data_map(text):
    assert load_data_map(write("m", text)) == [("a", "/x"), ("a", "/y z"), ("b", "/w")]
    DataMap.load("m").save("again")
    assert DataMap.load("again") == DataMap.load("m")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[('a', '/x'),\n ('a', open('ran', 'w'))]", "m:2: an entry may hold only text"),
        ("[{'host': 'a', 'file': '/x', 'skip': 'False'}]", "m:1: skip must be True or False"),
        ("[\n{'host': 'a'}]", "m:2: write each entry as"),
        ("[('a', '/x'),\n('b', '/y'", "m:2: not a data map"),
        ("[('a', '/x') # c\n ('b', '/y')]", "m:1: .* with commas between"),
        ("[('a', '/x')]\n[('b', '/y')]", "m:2: not a data map: it must be one list"),
        ("# only this\n", "m is empty"),
        ("a = [/x]\na = [/y]", "m:2: a is on line 1 too"),
        ("a = [/x]\nb = /y /z", "m:2: write b as"),
    ],
)
def test_a_bad_data_map(text, message):
    with pytest.raises(JobmeshError, match=message):
        load_data_map(write("m", text))
    assert not Path("ran").exists()


def test_maps_line_up():
    store_data_map("m", [("a", "1"), ("b", "2", True)])
    inputs, outputs = DataMap.load("m"), DataMap([("a", "x"), ("b", "y")])
    align_data_maps(inputs, outputs)
    assert [product.skip for product in outputs] == [False, True]
    with pytest.raises(JobmeshError, match="host of entry 2: b, c"):
        align_data_maps(inputs, DataMap([("a", "x"), ("c", "y")]))
    with pytest.raises(JobmeshError, match="length: 2, 0"):
        align_data_maps(inputs, DataMap())


@with_samples
def test_the_sample_cluster_descriptions():
    def load(name):
        return ClusterDesc(SAMPLES / "clusterdesc" / f"{name}.clusterdesc")

    assert get_compute_nodes(load("cep1_test")) == ["lce068", "lce069", "lce070", "lce071"]
    assert get_head_node(load("cep1_test")) == "lce072"
    assert get_compute_nodes(load("local")) == ["localhost"]
    for cluster in (load("sub3"), load("imaging")):
        assert get_compute_nodes(cluster) == [f"lce0{number}" for number in range(19, 28)]
        assert cluster.get("Head.Nodes") == ["lfe001", "lfe002"]
        disks = [(f"lse00{host}", f"data{disk}") for host in "789" for disk in "1234"]
        assert cluster.get("Compute.RemoteDisks") == [f"/net/sub1/{host}/{disk}" for host, disk in disks]
        assert cluster.get("Compute.RemoteFileSys") == [f"/{host}:/{disk}" for host, disk in disks]
    cluster = ClusterDesc(SAMPLES / "parset" / "tClusterDesc.parset")
    assert (get_compute_nodes(cluster), get_head_node(cluster)) == (["lifs001", "lifs002", "lifs003"], "lifsfen")
    assert cluster.get("Compute.RemoteDisks") == ["/lifs014", "/lifs015"]
    assert cluster.get("Head.RemoteDisks.lifsfen") == ["/abc"]


@with_samples
def test_the_sample_parsets():
    parsets = {path.stem: Parset(path) for path in (SAMPLES / "parset").glob("*.parset")}
    for parset in parsets.values():
        lines = [line for line in Path(parset.path).read_text().splitlines() if "=" in line and line[0] != "#"]
        plain = {key.strip(): value.strip().strip("'\"") for key, _, value in (line.partition("=") for line in lines)}
        assert dict(parset) == plain
    solve = parsets["bbs"].makeSubset("Step.solve.")
    assert solve.getStringVector("Solve.Parms", expandable=True) == ["Gain:0:0:*", "Gain:1:1:*"]
    assert (solve.getBool("Model.Gain.Enable"), solve.getFloat("Solve.Options.EpsValue")) == (True, 1e-9)
    assert (solve["Output.Column"], solve.getStringVector("Solve.ExclParms")) == ("", [])
    assert parsets["ndppp"].getIntVector("flag3.correlations") == [0, 1, 2, 3]
    assert parsets["mwimager"].getFloatVector("restore_beam") == [1, 1, 0]
    control = parsets["selfcal"].makeSubset("ObsSW.Observation.ObservationControl.PythonControl.")
    assert control.getStringVector("BBS.Step.solve.Baselines") == ["[CR]S*&"]
    assert control.getBool("DPPP.msin.orderms") is False
    data = parsets["selfcal"].makeSubset("ObsSW.Observation.DataProducts.Input_Correlated.")
    assert len(data.getStringVector("filenames")) == len(data.getBoolVector("skip")) > 1
