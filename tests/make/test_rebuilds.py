"""What is made again, and what becomes of the files that were there."""

import os
import random
import shutil
from pathlib import Path

import pytest

from tests.support.builds import make, mariofile, read, reasons, refusal, set_aside, shift_time, tree, write

CHAIN = r"""
    flag = one
    DEFAULT: a.end b.end
    [middle]
    (.*)\.mid: \1.in
        test ! -e ${TARGET} && cat ${SOURCES} >> ${TARGET} && test ! -e fail
    [end]
    (.*)\.end: \1.mid
        (cat ${SOURCES}; echo ${flag}) >> ${TARGET}
"""


@pytest.fixture
def chain():
    mariofile(CHAIN)
    write({"a.in": "a\n", "b.in": "b\n"})


def test_changes_are_told_from_the_records(chain):
    shift_time("b.in", 3600)  # as from a machine whose clock is ahead
    make()
    assert make().stderr == "jobmesh: nothing to do\n"

    mariofile(CHAIN.replace("one", "two"))
    assert reasons() == {"a.end": "its command has changed", "b.end": "its command has changed"}
    mariofile("SHELL = bash -e\n" + CHAIN.replace("\n    ", "\n"))
    assert len(reasons()) == 4
    mariofile(CHAIN.replace(r"\1.mid", r"\1.mid mario.ini"))
    assert reasons()["a.end"] == "its list of sources has changed"
    mariofile(CHAIN)

    shift_time("a.in", -3600)
    assert reasons() == {"a.mid": "a.in has changed", "a.end": "a.mid is to be made"}
    shift_time("a.in", 3600)
    assert reasons() == {}

    times = os.stat("a.in")
    write({"a.in": "A\n"})
    os.utime("a.in", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert make("--explain", "a.mid").stdout == "# a.mid: a.in has changed\n"
    assert reasons() == {"a.end": "a.mid has changed"}
    make()
    assert read("a.end") == "A\none\n"
    assert sorted(tree()) == ["a.end", "a.in", "a.mid", "b.end", "b.in", "b.mid", "mario.ini"]

    assert reasons(force=["b.mid"]) == {"b.mid": "it is forced", "b.end": "b.mid is to be made"}
    assert len(reasons(force=["DEFAULT"])) == 2


def test_a_deleted_intermediate_forces_nothing_by_itself(chain):
    make()
    os.remove("a.mid")
    assert reasons() == {}
    assert reasons("a.mid") == {"a.mid": "it is missing"}
    assert list(reasons(force=["a.end"])) == ["a.mid", "a.end"]
    write({"a.in": "new\n"})
    make()
    assert read("a.end") == "new\none\n"
    os.remove("b.end")
    assert reasons() == {"b.end": "it is missing"}


def test_a_deleted_source_is_named_and_stops_only_what_must_be_made(chain):
    make()
    os.remove("a.in")
    assert "a.mid needs a.in, which does not exist" in make().stderr
    assert "a.mid needs a.in" in refusal("--force", "a.mid")
    os.remove("a.mid")
    assert reasons() == {}
    os.remove("a.end")
    assert "a.mid needs a.in" in refusal()


def test_targets_with_no_record_are_adopted_unless_a_source_is_newer(chain):
    write({"a.end": "theirs a", "b.mid": "theirs b", "b.end": "theirs too"})
    shift_time("a.in", -10)
    shift_time("b.in", 10)
    assert reasons() == {"b.mid": "it has no record, and b.in is newer", "b.end": "b.mid is to be made"}
    assert "it is kept as .b.mid.jobmesh-" in make().stderr
    assert (read("a.end"), read("b.end")) == ("theirs a", "b\none\n")
    assert set_aside() == ["theirs b", "theirs too"]
    shift_time("a.in", -10)  # older still, and seen through an intermediate that never existed
    assert list(reasons()) == ["a.mid", "a.end"]
    shutil.rmtree(".jobmesh")
    shift_time("a.in", 3600)
    assert reasons("a.end")["a.end"] == "it has no record, and a source of a.mid is newer"


def test_a_target_that_was_changed_by_hand_is_used_and_never_lost(chain):
    make()
    write({"a.mid": "by hand\n"})
    assert reasons() == {"a.end": "a.mid has changed"}
    make("--force", "a.mid")
    assert set_aside() == ["by hand\n"]
    times = os.stat("b.end")
    os.truncate("b.end", 0)  # as after a power cut
    os.utime("b.end", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert reasons() == {"b.end": "it has lost data since it was made"}


def test_after_a_failure_the_last_good_target_is_back(chain):
    make()
    write({"a.in": "new\n", "fail": ""})
    assert make("--force", "b.mid", status=1).stderr.count("the one from before is back") == 2
    assert [read(name) for name in ("a.mid", ".a.mid.jobmesh-failed", "a.end")] == ["a\n", "new\n", "a\none\n"]
    assert reasons()["b.mid"] == "its last attempt did not finish"
    os.remove("fail")
    make()
    assert read("a.end") == "new\none\n"
    assert not [name for name in tree() if name.startswith(".")]


def test_a_failed_intermediate_leaves_its_dependants_out_of_date(chain):
    make()
    os.remove("a.mid")
    write({"a.in": "new\n", "fail": ""})
    make(status=1)
    assert list(reasons()) == ["a.mid", "a.end"]
    write({"a.mid": "fetched by hand\n"})
    assert list(reasons()) == ["a.end"]


def test_a_group_can_be_depended_on():
    mariofile(r"""
        report: both side
            cat a b side > ${TARGET}
        [both]
        both: a b
        [side]
        side: a
        [part]
        (a|b): \1.in
            cp ${SOURCES} ${TARGET}; if [ ${TARGET} = a ]; then cp a side; fi
    """)
    write({"a.in": "1", "b.in": "2"})
    make()
    assert (read("report"), reasons()) == ("121", {})
    os.remove("b")
    assert (reasons(), list(reasons("both"))) == ({}, ["b"])
    write({"a.in": "3"})
    make()
    assert (read("report"), reasons()) == ("323", {})
    write({"side": "edited"})
    assert list(reasons()) == ["report"]


def test_folders_as_sources_and_targets():
    mariofile(r"""
        DEFAULT: copy/stamp site logged
        [copy]
        copy: data
            cp -r ${SOURCES} ${TARGET}
        [stamp]
        (copy)/stamp: \1
            ls copy > ${TARGET}
        [site]
        site: site/page
            cp site/page site/index
        [page]
        (site)/page: data/deep/one
            cp ${SOURCES} ${TARGET}
        [logs]
        logs:
            mkdir -p ${TARGET}
        [logged]
        logged: logs
            date > logs/log; touch ${TARGET}
    """)
    write({"data/deep/one": "1", "data/old": ""})
    make()
    assert reasons() == {}
    write({"data/deep/one": "22", "copy/mine": "only copy"})
    os.remove("data/old")
    make()
    assert [read(name) for name in ("copy/deep/one", "copy/stamp", "site/index")] == ["22", "deep\nstamp\n", "22"]
    assert "only copy" in set_aside()
    assert reasons() == {}


def test_a_folder_around_the_target_does_not_change_with_it(tmp_path):
    mariofile(f"out: . .. {tmp_path}\n    touch ${{TARGET}}\n", "deep/er/mario.ini")
    make("-C", "deep/er")
    assert "nothing to do" in make("-C", "deep/er").stderr


def test_a_link_that_is_made_again_leaves_nothing_behind():
    mariofile("link: in\n    ln -s ${SOURCES} ${TARGET}\n")
    for text in ("one", "three"):
        write({"in": text})
        assert make().stderr == ""
    assert tree().keys() == {"in", "link", "mario.ini"}


def test_a_target_that_is_no_file_runs_each_time_it_is_asked_for():
    mariofile("hello:\n    echo hello; echo there >&2\n")
    for _ in range(2):
        done = make()
        assert (done.stdout, done.stderr) == ("hello\n", "there\n")


def test_long_outputs_come_whole():
    mariofile("(a|b):\n    yes ${TARGET} | head -c 6000000\n")
    printed = make("a", "b").stdout
    assert {printed[:6000000], printed[6000000:]} == {"a\n" * 3000000, "b\n" * 3000000}


def test_records_of_another_format_or_with_damage_are_refused(chain):
    make()
    records = Path(".jobmesh/records")
    whole = records.read_bytes()
    records.write_bytes(whole.replace(b"make 2\n", b"make 3\n", 1))
    assert "has format 3, and this version of jobmesh reads format 2" in refusal()
    for damaged in (b"", whole[:-9], whole.replace(b"make 2", b"make \0"), whole[:40] + bytes(20) + whole[60:]):
        records.write_bytes(damaged)
        assert refusal().startswith(".jobmesh/records is damaged")
    records.unlink()
    assert reasons() == {}


@pytest.mark.parametrize("seed", range(2))
def test_after_any_changes_a_build_gives_what_a_clean_one_would(seed):
    rng = random.Random(seed)
    inputs, sources, words, groups = ["i0", "i1", "i2"], {}, {}, {"t3", "t6"}
    for name in (f"t{number}" for number in range(9)):
        sources[name], words[name] = rng.sample([*inputs, *sources], 2), 0
    write(dict.fromkeys(inputs, "0"))

    def leaves(name):
        return [leaf for source in sources[name] for leaf in (leaves(source) if source in groups else [source])]

    def content(name):
        return read(name) if name in inputs else "".join(map(content, leaves(name))) + f"{name}.{words[name]}\n"

    for turn in range(1, 7):
        made = sorted(sources.keys() - groups)
        for _ in range(2):
            rng.choice(
                [
                    lambda: write({rng.choice(inputs): str(rng.random())}),
                    lambda: words.update({rng.choice(made): rng.random()}),  # noqa: B023
                    lambda: Path(rng.choice(made)).unlink(missing_ok=True),  # noqa: B023
                ]
            )()
        rules = [f"[{name}]\n{name}: {' '.join(sources[name])}\n" for name in sources]
        for index, name in enumerate(sources):
            if name not in groups:
                rules[index] += f"  (cat {' '.join(leaves(name))}; echo {name}.{words[name]}) >> {name}\n"
                rules[index] += f'  test "$FAIL" != {name}\n'
        mariofile("".join(rules))
        goal, failing = rng.choice(made[3:]), rng.choice(made) if turn % 2 else ""
        if make(goal, env={**os.environ, "FAIL": failing}, status=None if failing else 0).returncode == 0:
            assert read(goal) == content(goal)
            assert reasons(goal) == {}
    assert set_aside() == []
