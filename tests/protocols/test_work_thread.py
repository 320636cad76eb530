import threading
import time

from jobmesh.protocols.system.work_thread import WorkThread
from tests.support.processes import wait_until


def test_a_thread_that_ends_when_idle_loses_no_work_and_keeps_its_order():
    done, threads = [], set()
    thread = WorkThread("idler", lambda call: call(), idle_seconds=0.0001)
    for number in range(1000):
        thread.run(threading.current_thread, threads.add)
        thread.do(lambda number=number: done.append(number))
        time.sleep(number % 4 * 0.0001)  # so that work comes before, at and after its end
    wait_until(lambda: len(done) == 1000 and not any(each.is_alive() for each in threads))
    thread.run(threading.current_thread, done.append)
    wait_until(lambda: len(done) == 1001)
    assert done[:1000] == list(range(1000)) and done[1000] not in threads
