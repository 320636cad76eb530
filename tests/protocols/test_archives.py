import os
import random
import subprocess
import zlib
from contextlib import suppress
from pathlib import Path

import msgpack
import pytest

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.files import archives as p

ITEM, TOP = (p._ITEM, p.FORMAT_VERSION, 0, False, 0), (p._FOLDER, b"", 0o755)


def file(name, data=b"x", mode=0o644):
    return [(p._FILE, name, mode, 0), (p._DATA, data), (p._FILE_END, zlib.crc32(data))]


def receive(chunks):
    receiver = p.Receiver([os.path.abspath(b"here/out")], lambda folder: os.makedirs(folder, exist_ok=True))
    try:
        for chunk in chunks:
            receiver.feed(chunk)
        receiver.deliver(through_links=False)
    finally:
        receiver.discard()


def receive_records(records):
    receive([b"".join(map(msgpack.packb, [*records, (p._ITEM_END,)]))])


@pytest.mark.parametrize(
    "records",
    [
        [(p._ITEM, p.FORMAT_VERSION, 1, False, 0), *file(b"")],
        [(p._ITEM, p.FORMAT_VERSION + 1, 0, False, 0), *file(b"")],
        [(p._ITEM, p.FORMAT_VERSION, 0, False, 1), *file(b"")],
        [ITEM, TOP, *file(b"../escaped")],
        [ITEM, TOP, *file(b"/escaped")],
        [ITEM, TOP, (p._FOLDER, b"..", 0o755), *file(b"../escaped")],
        [ITEM, (p._LINK, b"", b"elsewhere")],
        [ITEM, TOP, (p._LINK, b"link", b"..")],
        [ITEM, TOP, (p._LINK, b"self", b"."), (p._LINK, b"link", b"self/..")],
        [ITEM, TOP, (p._LINK, b"self", b"."), *file(b"self/x")],
        [ITEM, TOP, (p._LINK, b"a", b"b"), *file(b"a")],
        [ITEM, (p._FILE, b"", 0o644, 0), (p._DATA, b"two versions"), (p._FILE_END, 1)],
        [*file(b"")],
        [ITEM, 7],
    ],
)
def test_a_parcel_can_write_only_what_was_asked_for(records):
    with pytest.raises(JobmeshError):
        receive_records(records)
    assert [path for path in Path().rglob("*") if path != Path("here")] == []


def test_a_sender_that_claims_to_share_the_disk_cannot_write_through_links():
    shared = (p._ITEM, p.FORMAT_VERSION, 0, True, 0)
    inner, up = (p._FOLDER, b"inner", 0o755), (p._FOLDER, b"inner/up", 0o755)
    receive_records([shared, TOP, inner, (p._LINK, b"inner/up", b"..")])
    with pytest.raises(JobmeshError):  # By way of `up`, this link would land where it leads out.
        receive_records([shared, TOP, inner, up, (p._LINK, b"inner/up/out", b"../..")])
    os.symlink("../..", "here/out/own")
    with pytest.raises(JobmeshError):
        receive_records([shared, TOP, (p._FOLDER, b"own", 0o755), *file(b"own/escaped")])
    assert os.listdir() == ["here"] and sorted(os.listdir("here/out")) == ["inner", "own"]


def test_on_a_shared_disk_a_folder_may_hold_a_link_that_leads_out():
    Path("outside/inner").mkdir(parents=True)
    Path("outside/inner/a").write_text("text")
    Path("here/out").mkdir(parents=True)
    os.symlink("../../outside", "here/out/link")
    receive(p.Archive([p.ArchiveItem(0, b"here/out", perhaps_shared=True)]))
    assert os.path.islink("here/out/link") and Path("outside/inner/a").read_text() == "text"


def test_set_id_bits_do_not_travel():
    receive_records([ITEM, *file(b"", mode=0o6755)])
    assert os.stat("here/out").st_mode & 0o7777 == 0o755


def test_a_parcel_cut_anywhere_leaves_the_old_result_whole():
    Path("source/inner").mkdir(parents=True)
    Path("source/inner/a").write_text("new")
    Path("source/b").write_text("new")
    Path("here/out").mkdir(parents=True)
    Path("here/out/b").write_text("old")
    data = b"".join(p.Archive([p.ArchiveItem(0, b"source")]))
    for length in range(len(data)):
        receive([data[:length]])
        assert (os.listdir("here/out"), Path("here/out/b").read_text()) == (["b"], "old")
    receive(data[at : at + 1] for at in range(len(data)))
    assert Path("here/out/b").read_text() == Path("here/out/inner/a").read_text() == "new"


def test_a_damaged_parcel_is_refused_or_stays_in_its_place():
    Path("source/inner").mkdir(parents=True)
    Path("source/inner/a").write_text("text")
    os.symlink("inner/a", "source/link")
    whole, chance = b"".join(p.Archive([p.ArchiveItem(0, b"source")])), random.Random(1)
    for _ in range(int(os.environ.get("JOBMESH_TEST_EXAMPLES", "300"))):
        data = bytearray(whole)
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        with suppress(JobmeshError):
            receive([bytes(data)])
        assert set(os.listdir()) <= {"here", "source"}
        assert not os.path.exists("here") or os.listdir("here") in ([], ["out"])
        if os.path.lexists("here/out"):
            subprocess.run(["sh", "-c", "chmod -R u+rwx here; rm -r here"], check=True)


def test_a_link_to_a_folder_that_holds_it_is_refused():
    Path("top/source").mkdir(parents=True)
    os.symlink("..", "top/source/up")
    with pytest.raises(JobmeshError, match="leads to a folder that holds it"):
        receive(p.Archive([p.ArchiveItem(0, b"top/source")]))
