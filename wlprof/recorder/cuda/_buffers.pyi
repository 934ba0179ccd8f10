"""The callbacks that CUPTI is given, and the queue that they fill. Times are those of `time.perf_counter_ns`."""

from types import FrameType

def connect(next_record: int, find_node_id: int, system_thread_ids: bool, /) -> tuple[int, int, int, int]:
    """Takes the addresses of `cuptiActivityGetNextRecord` and `cuptiGetGraphNodeId`, and whether CUPTI names
    threads as the kernel does.

    Gives the addresses of four callbacks: for a new buffer, a full one, the time, and a call or a graph's node.
    """

def disconnect() -> None:
    """The callbacks stay safe to call, but no longer look at Python. Buffers still lent are no longer awaited."""

def listen(on: bool, /) -> None:
    """Whether to queue the calls that begin from now on. Once a graph has run, their work is left out with them."""

def has_run_graph() -> bool:
    """Whether CUPTI has ever timed the replay of a CUDA graph in this process."""

def drain() -> tuple[bytes, dict[int, bytes], int, int]:
    """Takes the queue, as `records.RECORD`; the new kernel names, by number; and how many records did not fit.

    Last is when the oldest buffer that CUPTI still has was lent, or the largest 64-bit integer.
    """

def identify_caller() -> tuple[int, int]:
    """Its thread, as CUPTI names it, and a number for its `contextvars` context and its marked generator."""

def mark_generator(frame: FrameType, /) -> int | None:
    """Makes the running generator with this frame count as a task of its own. None if 4,096 are marked already."""

def unmark_generator(mark: int, /) -> None: ...
def count_queued() -> int: ...
def has_context() -> bool:
    """Whether NVIDIA's driver is loaded, and a device's primary context is active. It loads and starts nothing."""
