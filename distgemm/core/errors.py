"""The errors that distgemm raises. Those that `distgemm` exports come first."""

import os
import traceback
import warnings

from distgemm.core.urls import without_secrets
from distgemm.core.version import PACKAGE_DIRECTORY

_PACKAGE = f"{PACKAGE_DIRECTORY}{os.sep}"


class DistgemmError(Exception):
    """The base of every error that distgemm raises.

    A message names the operand, what was found, what was needed and what to do.

    Examples
    --------
    >>> try:
    ...     engine.matmul(np.ones((2, 3)), np.ones((4, 2)))
    ... except dg.DistgemmError as error:
    ...     print(type(error).__name__)
    InvalidInput
    """

    def __init__(self, *args: object) -> None:
        # Messages reach logs and reports, so none may show the credentials in a URL.
        super().__init__(*(without_secrets(x) if isinstance(x, str) else x for x in args))


class InvalidInput(DistgemmError, ValueError):
    """An operand or option cannot be used. Nothing was computed or written.

    Examples
    --------
    >>> try:
    ...     dg.Spec((2, -1), "float32")
    ... except dg.InvalidInput as error:
    ...     print(error)
    a length of the shape is -1; give a whole number of at least 0
    """


class DoesNotFit(DistgemmError, MemoryError):
    """The job needs more memory or disk than there is. Nothing was computed or written.

    Either the smallest tiles exceed `memory_limit`, or the result exceeds the free memory or disk.

    Examples
    --------
    >>> column = np.ones((10_000_000, 1), "int8")
    >>> try:
    ...     engine.matmul(column, column.T)
    ... except dg.DoesNotFit:
    ...     print("no memory for a result of 100 TB")
    no memory for a result of 100 TB
    """


class BackendUnavailable(DistgemmError):
    """The cluster or the requested back end cannot be used.

    The scheduler may not answer, `backend="cuda"` may find no usable GPU, or the engine is closed.

    Examples
    --------
    >>> other = dg.Engine(engine.client)
    >>> other.close()
    >>> try:
    ...     other.matmul(np.eye(2), np.eye(2))
    ... except dg.BackendUnavailable as error:
    ...     print(error)
    this engine is closed; start a new one
    """


class JobFailed(DistgemmError):
    """The job started and did not finish.

    The message names the task, the worker and the cause, or the operand that has changed. A path
    given as `out` keeps what it had before.

    Examples
    --------
    >>> try:
    ...     c = engine.matmul(np.eye(2), np.eye(2), out="c.npy")
    ... except dg.JobFailed as error:
    ...     print(f"c.npy was not written: {error}")
    """


class JobCancelled(JobFailed):
    """The job was stopped by `Job.cancel`, by `distgemm cancel`, or by closing its engine.

    Examples
    --------
    >>> job = engine.submit("matmul", np.eye(2), np.eye(2))
    >>> _ = job.cancel()
    >>> try:
    ...     c = job.result()  # succeeds only if the job had already finished
    ... except dg.JobCancelled:
    ...     c = None
    """


class InputChanged(JobFailed):
    """An operand no longer has the values that it had at the call."""


class ChunksLost(JobFailed):
    """Chunks that the job needs were on a worker that has left."""

    # Holders that are still there but whose GPU has failed, each with what it said of that.
    broken_holders: tuple[tuple[str, str], ...] = ()


class ClusterLost(JobFailed):
    """The scheduler, or every worker, has gone."""


class WorkerBroken(JobFailed):
    """The worker's device fails every call, and will until its process is restarted."""


class WorkerUnfit(JobFailed):
    """The worker cannot do this job, although another may."""


class WrongResult(WorkerUnfit):
    """A tile failed verification again when it was recomputed, with different bits."""


class RepeatedWrongResult(WorkerUnfit):
    """A tile failed verification with the same bits each time, which points to a software bug."""


class InvalidIndex(InvalidInput, IndexError):
    """A subscript that is out of range, or that no view can follow."""


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn at the innermost line of this thread that is outside the package."""
    files = [frame.filename for frame in reversed(traceback.extract_stack())]
    caller = next((n for n, file in enumerate(files, 1) if not file.startswith(_PACKAGE)), 1)
    warnings.warn(message, category, stacklevel=caller)
