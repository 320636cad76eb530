"""The files that calls work with: memmaps, and their directory."""

import os
import subprocess

import pytest

from tests.support.namespaces import as_root
from tests.support.programs import script

MEMMAP = """
    import joblib, numpy
    output = numpy.memmap("private/out", "f8", "w+", 16, (4, 300))
    def fill(row, array):
        array[row] = row + 1
    def fill_global(row):
        output.T[::2, row] = -1
    cluster = Cluster(sys.argv[1], slots=2)
"""


def test_workers_fill_a_memmap():
    os.mkdir("private")
    script(
        MEMMAP
        + """
    with joblib.parallel_config("jobmesh"):
        joblib.Parallel()(joblib.delayed(fill)(row, output) for row in range(2))
    run(fill, 0, numpy.asarray(output)[2:]), run(fill_global, 3), run(lambda array: array.flush(), output[::-1])
    expected = numpy.array([[1] * 300, [2] * 300, [1] * 300, [-1, 0] * 150])
    assert (numpy.fromfile("private/out", offset=16).reshape(4, 300) == expected).all()
    assert (run(lambda array: array, output[::-1, 5]) == expected[::-1, 5]).all()
    run(fill, 2, numpy.memmap("private/out", "f8", "c", 16, (4, 300)))
    assert "read-only" in str(cluster.submit(fill, 2, numpy.memmap("private/out", "f8", "r", 16, (4, 300))).exception())
    assert (output == expected).all()
    """,
        ":",
    )


def agent_without(mesh, folder):
    os.makedirs(folder)
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    hide = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {folder} && exec "$@"', "sh"]
    return mesh.agent(prefix=hide, env={**os.environ, "HOME": os.getcwd()})


@as_root
def test_a_node_that_does_not_share_a_memmap_reads_it_and_cannot_write(mesh):
    script(
        MEMMAP
        + """
    for output[1] in (5, 6):
        assert run(lambda part: (part.sum(), output.sum()), output[1, ::2]) == (150 * output[1, 0], 300 * output[1, 0])
    for call in (cluster.submit(fill, 0, output), cluster.submit(fill_global, 0)):
        assert "read-only" in str(call.exception())
    """,
        agent_without(mesh, "private").url,
    )


@as_root
def test_files_are_kept_on_a_node_that_lacks_the_directory(mesh, tmp_path):
    url = agent_without(mesh, "private").url
    os.mkdir("private/project")
    program = """
        import os
        os.chdir("private/project")
        for call in [abs, 1], [write, "model.bin", "weights"], [lambda: write("last.bin", "") or os._exit(1)]:
            with Cluster(sys.argv[1]) as cluster:
                [cluster.submit(*call).exception() for _ in range(3)]
    """
    told = script(program, url).stderr.splitlines()
    kept = sorted(tmp_path.glob("jobmesh-files-*"), key=os.listdir, reverse=True)
    assert [os.listdir(folder) for folder in kept] == [["model.bin"], ["last.bin"]]
    assert len(told) == 2 and all(str(folder) in line for folder, line in zip(kept, told, strict=True))


def test_each_call_starts_in_the_same_directory(tmp_path):
    os.makedirs("inner/deeper")
    script("""
        import os
        def move(_):
            before = os.getcwd()
            os.chdir("deeper")
            return before
        cluster = Cluster(1, initializer=os.chdir, initargs=["inner"])
        assert {run(move, 0), run(move, 0), *cluster.map(move, range(9), chunksize=9)} == {os.path.abspath("inner")}
    """)
