"""What a caller and its Python workers say to each other, through daemons that never unpickle.

    payload  marshalled (mode, head, parcel), or for a chunk (mode, head, list of parcels)
    head     marshalled (function, bound arguments, `ScriptState`, submodules to import, blobs of the caller's
             modules, log levels), or the blob that holds that
    parcel   a pickle; or (count, pieces, buffers): that many pickles, of which the last is the value
    piece    bytes, or the number of a blob
    value    one record; or for a chunk, each item's record after its length

This module holds only what an agent needs to know of it.
"""

FORMAT = 2
MAX_PICKLE_BYTES = 2**31
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

# Modes. An elastic chunk starts no further item once it has run for `CHUNK_BUDGET_SECONDS`.
# A batch is an elastic chunk whose items are numbered on from its task's number.
SINGLE, FIXED_CHUNK, ELASTIC_CHUNK, BATCH = range(4)
CHUNK_BUDGET_SECONDS = 0.05

LENGTH_BYTES = 4
# In place of a length: one more record may follow, and the items after that one will never start.
YIELDED = b"\xff" * LENGTH_BYTES

# A chunk's records gather in memory that worker and agent share, so that they survive a crash. It starts with
# four words. BASE and END are the offsets in the chunk's value of the records that follow them.
TASK, ELASTIC, BASE, END = range(4)
TRAY_HEAD_BYTES = 32
TRAY_BYTES = 2**18

# A worker's descriptors.
FRAMES_FD, TICKETS_FD, TRAY_FD, STDOUT_FD, STDERR_FD, LOG_FD = range(3, 9)

# In a worker's environment: its agent's host and pid, and the CPUs that it was granted.
WORKER_VARIABLE = "JOBMESH_WORKER"
