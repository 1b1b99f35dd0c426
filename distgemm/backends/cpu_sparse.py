"""Moving the segments of a sparse matrix to and from dense batches, in NumPy."""

import numpy as np

from distgemm.dtypes import HostArray


def take(out: HostArray, x: HostArray, segments: HostArray, columns: HostArray | None) -> None:
    _, starts, lengths = segments.T[..., None]
    slots = np.arange(out.shape[1])
    unused = slots >= lengths
    places = starts + np.where(unused, 0, slots)
    if columns is not None:
        places = columns[places]
    if out.flags.c_contiguous and x.flags.c_contiguous:
        np.take(x, places, axis=0, out=out, mode="clip")  # other modes go through a copy
    else:
        out[...] = x[places]
    out[unused] = 0


@np.errstate(all="ignore")
def add_rows(out: HostArray, x: HostArray, segments: HostArray) -> None:
    rows = segments[:, 0]
    if np.all(np.diff(rows) == 1):
        out[rows[0] : rows[-1] + 1] += x
    else:
        out[rows] += x
