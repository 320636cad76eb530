import itertools
import os
import threading
import time
from concurrent import futures

import numpy
import pytest

from jobmesh import CallCrashed, Cluster
from jobmesh.cluster.chunk import MOST_CALLS, ChunkSizer
from jobmesh.cluster.headers import MOST_USES
from tests.support.processes import lines, wait_until


@pytest.fixture
def cluster():
    with Cluster(slots=2) as cluster:
        yield cluster


def noting(then):
    def call(number):
        with open("recorder", "a") as file:
            print(number, file=file)
        return then(number)

    return call


def blocked_until(path):
    def wait():
        while not os.path.exists(path):
            time.sleep(0.01)

    return wait


def test_results_keep_their_order_whatever_their_size_and_pace(cluster):
    def uneven(number):
        time.sleep(0.06 if number % 1500 == 700 else 0)
        return bytes([number % 256]) * (300_000 if number % 997 == 0 else number % 700)

    expected = [bytes([n % 256]) * (300_000 if n % 997 == 0 else n % 700) for n in range(6000)]
    for chunksize in (None, 2500):
        assert list(cluster.map(uneven, range(6000), chunksize=chunksize)) == expected
    assert list(cluster.map(pow, range(9), itertools.count(), chunksize=1)) == [n**n for n in range(9)]
    assert list(cluster.map(abs, [])) == list(cluster.map(abs)) == []
    for number, array in enumerate(cluster.map(numpy.full, [200_000] * 4, range(4), chunksize=4)):
        assert (array == number).all() and array.flags.aligned and array.flags.writeable


def test_items_of_classes_that_go_by_value(cluster):
    def make(number):
        return type(f"Kind{number}", (), {"number": number})

    kinds = [make(number) for number in range(40)]
    results = list(cluster.map(lambda item: (item, item.number), (kinds[n // 50]() for n in range(2000))))
    assert [(type(item), number) for item, number in results] == [(kinds[n // 50], n // 50) for n in range(2000)]


def test_many_large_items_need_few_descriptors(cluster):
    wait, before = blocked_until("go"), len(os.listdir("/proc/self/fd"))
    results = cluster.map(lambda data: wait() or data[777], (bytes([n]).rjust(778).ljust(2**20) for n in range(60)))
    assert len(os.listdir("/proc/self/fd")) < before + 10
    open("go", "w").close()
    assert list(results) == list(range(60))


def test_quick_calls_travel_together(cluster):
    tasks = list(cluster.map(lambda _: os.environ["JOBMESH_TASK_ID"], range(20_000)))
    assert len(set(tasks)) < 2000


@pytest.mark.parametrize("chunksize", [None, 1000])
def test_a_crash_fails_its_own_item_and_nothing_runs_twice(cluster, chunksize):
    results = cluster.map(noting(lambda n: os.abort() if n == 2500 else n), range(4000), chunksize=chunksize)
    cluster.shutdown()
    assert sorted(map(int, lines("recorder"))) == list(range(4000))
    assert list(itertools.islice(results, 2500)) == list(range(2500))
    with pytest.raises(CallCrashed, match="SIGABRT"):
        next(results)


def test_a_value_that_will_not_pickle_fails_in_its_turn(cluster):
    items = [*range(300), threading.Lock(), *range(300)]
    for results in (cluster.map(abs, items), cluster.map(lambda n: n if n < 300 else threading.Lock(), range(600))):
        assert list(itertools.islice(results, 300)) == list(range(300))
        with pytest.raises(TypeError, match="lock"):
            next(results)


def test_one_slow_item_holds_up_none_of_its_chunk(cluster):
    wait = blocked_until("go")
    results = cluster.map(noting(lambda n: wait() if n == 3000 else n), range(6000))
    assert list(itertools.islice(results, 3000)) == list(range(3000))
    wait_until(lambda: len(lines("recorder")) == 6000)
    open("go", "w").close()
    assert list(results) == [None, *range(3001, 6000)]
    assert len(lines("recorder")) == 6000


def test_a_lost_node_costs_no_result(mesh):
    a, b = mesh.agent("a"), mesh.agent("b")
    wait = blocked_until("go")

    def call(number):
        if number > 5000 and os.environ["JOBMESH_NODE"] == "a":
            open("stuck", "w").close()
            wait()
        time.sleep(0.0002)
        return number

    with Cluster([a.url, b.url]) as cluster:
        cluster.nodes()
        results = cluster.map(call, range(12_000))
        wait_until(lambda: os.path.exists("stuck"))
        a.kill()
        assert list(results) == list(range(12_000))


@pytest.mark.parametrize("chunksize", [None, 3])
def test_buffersize_bounds_what_is_read_of_an_endless_input(cluster, chunksize):
    counter = itertools.count()
    results = cluster.map(noting(abs), counter, buffersize=4, chunksize=chunksize)
    assert list(itertools.islice(results, 10)) == list(range(10))
    assert next(counter) == 10 + 4 * (chunksize or 1)
    del results
    cluster.shutdown()
    assert len(lines("recorder")) <= 22


def test_items_start_while_the_input_is_still_being_read(cluster):
    def slowly():
        yield 1
        wait_until(lambda: lines("recorder"))
        yield 2

    assert list(cluster.map(noting(abs), slowly())) == [1, 2]


def test_an_exception_or_a_timeout_cancels_the_rest(cluster):
    with pytest.raises(ZeroDivisionError):
        list(cluster.map(noting(lambda n: 1 / n and time.sleep(0.1)), range(5000)))
    with pytest.raises(futures.TimeoutError):
        list(cluster.map(noting(lambda n: time.sleep(0.5)), range(5000), timeout=0.1))
    cluster.shutdown()
    assert len(lines("recorder")) < 1000


def test_cancel_futures_ends_a_map(cluster):
    results = cluster.map(time.sleep, [0.2] * 5000)
    cluster.shutdown(cancel_futures=True)
    with pytest.raises(futures.CancelledError):
        list(results)


def test_a_buffered_map_is_never_cut_short_in_silence(cluster):
    results = cluster.map(abs, range(100), buffersize=2)
    cluster.shutdown()
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(RuntimeError, match="after shutdown"):
        next(results)


def test_progress(cluster, capfd):
    assert sum(cluster.map(abs, range(500), progress=True)) == sum(range(500))
    assert "500/500" in capfd.readouterr().err


def test_chunks_grow_by_steps_and_shrink_at_once():
    sizer, sizes = ChunkSizer(), []
    for seconds in [1e-6] * 8 + [0.05] + [1e-6] * 12:
        sizer.note(seconds)
        sizes.append(sizer.size)
    assert sizes[0] < 20 and sizes[7:9] == [MOST_CALLS, 1] and sizes[-1] == MOST_CALLS
    assert all(later <= 2 * earlier + 16 for earlier, later in itertools.pairwise(sizes))


def test_items_with_a_class_each_outgrow_one_header(cluster):
    items = [type(f"Kind{number}", (), {"number": number})() for number in range(3 * MOST_USES)]
    assert list(cluster.map(lambda item: item.number, items, chunksize=50)) == list(range(len(items)))
