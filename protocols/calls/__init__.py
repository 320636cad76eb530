"""What a caller and its Python workers say to each other, through daemons that never unpickle.

    payload  marshalled (mode, header, arguments), or for a chunk (mode, header, list of arguments)
    header   marshalled (function, bound arguments, `ScriptState`, submodules to import, blobs of the caller's
             modules, log levels), or the blob that holds that
    value    one record; or for a chunk, each item's record after its length

Functions and arguments are `script_state.Pickled`. This module holds only what an agent needs to know of it.
"""

FORMAT = 2
MAX_PICKLE_BYTES = 2**31
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
Piece = bytes | bytearray | memoryview

# Modes. An elastic chunk starts no further item once it has run for `CHUNK_BUDGET_SECONDS`.
# A numbered chunk is an elastic one whose items have task ids, counted on from its own.
SINGLE, FIXED_CHUNK, ELASTIC_CHUNK, NUMBERED_CHUNK = range(4)
CHUNK_BUDGET_SECONDS = 0.05

LENGTH_BYTES = 4
# In place of a length: one more record may follow, and the items after that one will never start.
YIELDED = b"\xff" * LENGTH_BYTES

# A chunk's records gather in a buffer that worker and agent share, so that they survive a crash. Its header has
# four words. BASE and END are the offsets in the chunk's value of the records that follow them.
TASK, ELASTIC, BASE, END = range(4)
BUFFER_HEADER_BYTES = 32
BUFFER_BYTES = 2**18

# A worker's descriptors.
FRAMES_FD, TICKETS_FD, BUFFER_FD, STDOUT_FD, STDERR_FD, LOG_FD = range(3, 9)

# In a worker's environment: its agent's host and pid, and the CPUs that it was granted.
WORKER_VARIABLE = "JOBMESH_WORKER"
