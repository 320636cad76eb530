"""A job's blobs are written on a thread, and what happens to them meanwhile must keep its order."""

import os
from collections import deque

import pytest
from twisted.internet.task import Clock

from jobmesh.agent.jobs.blobs import JobBlobs
from jobmesh.agent.jobs.folders import BlobFolder, JobFolders
from jobmesh.protocols.messages.agent_messages import BlobData


class Job:
    """Its reactor and its disk go on only when told to."""

    def __init__(self):
        self.clock, self.disk_work, self.outcomes, self.in_memory = Clock(), deque(), [], 0
        self.do = self.disk_work.append
        self.folder = BlobFolder(JobFolders(print), "a")
        self.folder.path = os.fsencode(os.path.abspath("blobs"))
        os.mkdir("blobs")
        self.blobs = JobBlobs(self.clock, 1, self.folder, self, lambda fetch: None)

    def run(self, work, then):
        self.do(lambda: then(work()))

    def want(self, blob):
        whole = self.blobs.when_whole(blob)
        whole.addCallbacks(lambda _: blob, lambda failure: failure.getErrorMessage()).addCallback(self.outcomes.append)

    def receive(self, blob, data, offset=0, last=True):
        self.in_memory += 1
        self.blobs.receive(BlobData(1, blob, offset, data, last), self._left_memory)

    def _left_memory(self):
        self.in_memory -= 1

    def settle(self):
        self.clock.advance(0)
        while self.disk_work:
            self.disk_work.popleft()()
        assert not self.in_memory
        return {entry.name: entry.stat().st_size for entry in os.scandir("blobs") if entry.is_file()}


def test_the_pieces_of_one_turn_are_written_together_and_fail_apart():
    job = Job()
    os.mkdir("blobs/2")
    for blob in (1, 2, 3):
        job.want(blob)
        job.receive(blob, b"a", last=False)
        job.receive(blob, b"bc", offset=1)
    job.clock.advance(0)
    assert len(job.disk_work) == 1 and not job.outcomes
    assert job.settle() == {"1": 3, "3": 3}
    assert job.outcomes[::2] == [1, 3] and "Is a directory" in job.outcomes[1]


@pytest.mark.parametrize("is_with_the_disk", [False, True])
def test_a_blob_that_is_dropped_and_fetched_again_holds_nothing_from_before(is_with_the_disk):
    job = Job()
    job.want(1)
    job.receive(1, b"longer")
    if is_with_the_disk:
        job.clock.advance(0)
    job.blobs.drop(1, "gone")
    job.want(1)
    job.receive(1, b"new")
    assert job.settle() == {"1": 3} and job.outcomes == ["gone", 1]


def test_nothing_is_written_after_the_release_of_a_job():
    job = Job()
    job.want(1)
    job.receive(1, b"late")
    job.blobs.stop_receiving()
    assert job.settle() == {} and not job.outcomes
