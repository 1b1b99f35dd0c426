"""The square products of the benchmark."""

from dataclasses import dataclass
from functools import partial

from distgemm import dtypes
from distgemm.bench.checking import Reference, random_array
from distgemm.bench.recorder import Bench, Recorder
from distgemm.dtypes import DType, HostArray

_QUICK_DIVISOR = 8


@dataclass(frozen=True)
class Row:
    dtype: DType
    batch: tuple[int, ...]
    edge: int
    floor_target: float | None = None
    with_tiling_peers: bool = False

    def prepared(self, bench: Bench) -> tuple[HostArray, HostArray, Recorder]:
        edge = self.edge // (_QUICK_DIVISOR if bench.quick else 1)
        a, b = (random_array((*self.batch, edge, edge), self.dtype, seed) for seed in (1, 2))
        work = f"{self.dtype} {''.join(f'{n} x ' for n in self.batch)}{edge}^3"
        return a, b, bench.recorder(work, partial(Reference, a, b))


ROWS = (
    Row(dtypes.FLOAT32, (), 16384, floor_target=0.8, with_tiling_peers=True),
    Row(dtypes.FLOAT16, (), 16384, floor_target=0.5),
    Row(dtypes.FLOAT32, (4096,), 256, floor_target=0.5),
    Row(dtypes.FLOAT16, (64,), 2048, floor_target=0.5),
)
CPU_ROWS = (Row(dtypes.FLOAT32, (), 3072),)
