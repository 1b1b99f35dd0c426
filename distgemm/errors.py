"""The errors that distgemm raises."""


class DistgemmError(Exception):
    """Base of every error that distgemm raises."""


class InvalidInput(DistgemmError, ValueError):
    """An operand or option cannot be used. Nothing was computed or written."""


class DoesNotFit(DistgemmError, MemoryError):
    """The job needs more memory or disk than there is. Nothing was computed or written."""


class BackendUnavailable(DistgemmError):
    """The cluster or the requested back end cannot be used."""


class JobFailed(DistgemmError):
    """The job started and did not finish."""


class PiecesLost(JobFailed):
    """Data that the job needs was on a worker that has left."""


class JobCancelled(JobFailed):
    """The job was stopped by `Job.cancel` or by closing its engine."""
