"""The primitives that only GPUs have, in NumPy, for testing the logic above them without a GPU."""

import itertools
import math

import numpy as np

from distgemm.backends.capabilities import Capabilities
from distgemm.backends.cpu.backend import CpuOps
from distgemm.backends.implicit_layout import LONGEST_STRIDE, Terms, phase_of
from distgemm.backends.sliding_layout import Slab, fits
from distgemm.core import dtypes
from tests.support import wide

TENSOR_CORES = Capabilities(
    frozenset([dtypes.INT8, *dtypes.HALVES]),
    frozenset(["emulated"]),
    accumulates=True,
    block_factors=frozenset(dtypes.HALVES),
    float8=True,
)


class NumpyGpuOps(CpuOps):
    """A `GpuOps` that also asserts what the real kernels require of their operands."""

    @np.errstate(all="ignore")
    def multiply(self, out, a, b, add, precision):
        if a.dtype == np.int8:  # what cuBLAS asks of an int8 product
            assert a.strides[-1] == b.strides[-2] == 1
            assert not any(
                n % 4 for n in (*a.shape[-2:], *b.shape[-2:], a.strides[-2], b.strides[-1])
            )
        if a.dtype in dtypes.FLOAT8:  # and of one of FP8
            assert a.strides[-1] == b.strides[-2] == 1 and dtypes.E4M3 in (a.dtype, b.dtype)
            edges = (*a.shape[-2:], *b.shape[-2:], a.strides[-2], b.strides[-1])
            assert not any(n % 16 for n in (*edges, max(out.strides[-2:])))
        out[...] = wide(a) @ wide(b) + (add * wide(out) if add else 0)

    def multiply_scaled(self, out, a, b, alpha, *scales):
        scales = [scale for scale in scales if scale is not None]
        if any(scale.size > 1 for scale in scales):
            return False
        self.multiply(total := np.empty(out.shape), a, b, 0, "full")
        out[...] = alpha * math.prod(scale.item() for scale in scales) * total
        return True

    def multiply_finished(self, out, a, b, alpha, bias, activation):
        assert a.dtype == b.dtype in dtypes.HALVES
        assert out.dtype == a.dtype or (out.dtype == np.float32 and activation is None)
        assert bias is None or bias.shape == out.shape[-1:]
        fuses = min(out.shape[-2:]) > 1
        if fuses:
            self.finish(out, wide(a) @ wide(b), alpha, None, 0, bias, activation)
        return fuses

    def multiply_blocks(self, out, blocks, b, segments, columns, add):
        assert all(x.flags.c_contiguous for x in (blocks, b))
        assert out.strides == (b.shape[1] * out.itemsize, out.itemsize) and not b.shape[1] % 8
        edge = blocks.shape[-1]
        b = np.pad(wide(b), [(0, -len(b) % edge), (0, 0)])
        for row, start, length in segments:
            target, cut = out[row * edge : (row + 1) * edge], slice(start, start + length)
            rows = b.reshape(-1, edge, b.shape[1])[columns[cut]]
            sums = np.einsum("sij,sjn->in", wide(blocks[cut]), rows, optimize=True)
            target[...] = sums[: len(target), : out.shape[1]] + (wide(target) if add else 0)

    @np.errstate(all="ignore")
    def split(self, high, low, lines, x):
        assert not lines.any()
        exponents = (x.view("u4") >> 23 & 255).max(-1, keepdims=True).astype(int)
        scaled = np.ldexp(wide(x), 141 - exponents)
        high[...] = scaled
        low[...] = (scaled - wide(high)) * 2**11
        faint = ((x != 0) & (abs(scaled) < 2**-12)).sum(-1, keepdims=True)
        lines[...] = faint << 32 | exponents

    def is_sound(self, flag, product, left, right):
        assert not flag.any()
        return (np.isfinite(product) & (abs(product) >= (left >> 32) + (right >> 32))).all()

    @np.errstate(all="ignore")
    def rescale(self, out, product, left, right, add):
        powers = ((left + right) & 511).astype(int) - 2 * 141
        out[...] = np.ldexp(wide(product), powers) + (out if add else 0)

    def begin_is_finite(self, x):
        return lambda: self.is_finite(x)

    def pack_slab(self, out, x):
        out[:, :, : x.shape[2]], out[:, :, x.shape[2] :] = x, 0

    def pack_weights(self, out, w, terms):
        groups, blocks, chunks, filters, length = out.shape
        padding = [(0, 0), (0, 0), (0, -w.shape[2] % terms.multiple)] + [(0, 0)] * (w.ndim - 3)
        rows = np.zeros(
            (groups, terms.phases, blocks // terms.phases * filters, chunks * length), w.dtype
        )
        for number, (_, taps, _) in enumerate(phases(terms, terms.phased)):
            own = np.moveaxis(np.pad(w, padding)[..., *map(sliced, taps)], 2, -1)
            rows[:, number, : w.shape[1], : own[0, 0].size] = own.reshape(*w.shape[:2], -1)
        out[...] = rows.reshape(groups, blocks, filters, chunks, length).swapaxes(2, 3)

    def convolve(self, out, x, w, terms, windows, chunks, bias, add, activation=None):
        assert x.strides[2] == 2 and not any(n % 16 for n in (2 * x.shape[2], *x.strides[3:]))
        assert all(window.stride <= LONGEST_STRIDE for window in terms.phased)
        self._by_phases(out, x, w, terms, windows, chunks, bias, add, activation)

    def slide(self, out, x, w, spare, taps, windows, bias, add, activation=None):
        assert all(np.moveaxis(y, (0, 2), (-2, -1)).flags.c_contiguous for y in (x, out))
        assert fits(Slab(x.shape[1], x.shape[3:], out.shape[3:], taps, windows), w.shape[3])
        x = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 64)] + [(0, 0)] * len(taps))
        assert w.shape[2] * 64 == math.prod(taps) * x.shape[2]
        self._by_phases(out, x, w, Terms(taps), windows, range(w.shape[2]), bias, add, activation)

    def _by_phases(self, out, x, w, terms, windows, chunks, bias, add, activation):
        assert out.dtype == np.float32 or (out.dtype == x.dtype and not add)
        assert activation is None or out.dtype == x.dtype
        left = wide(w).swapaxes(2, 3).reshape(len(w), terms.phases, 1, -1, 64 * w.shape[2])
        sums, cut = np.zeros(out.shape), slice(64 * chunks.start, 64 * chunks.stop)
        for number, (outputs, taps, own) in enumerate(phases(terms, windows)):
            target, right = sums[..., *outputs], []
            for tap in itertools.product(*map(range, map(len, taps))):
                moved = [
                    y.moved(origin=-t * y.dilation)._replace(dilation=1)
                    for y, t in zip(own, tap, strict=True)
                ]
                spread = np.empty((*x.shape[:3], *[1] * len(tap), *target.shape[3:]), x.dtype)
                if target.size:
                    self.expand(spread, x, moved, None)
                    right.append(wide(spread).reshape(*x.shape[:3], -1))
            if right:
                right = np.concatenate(right, 2)[:, :, cut]
                weights = left[:, number, :, : out.shape[2], cut][..., : right.shape[2]]
                target[...] = (weights @ right).reshape(target.shape)
        self.finish(out, sums, 1, out if add else None, 1, bias, activation)


def sliced(indices):
    return slice(indices.start, indices.stop, indices.step)


def phases(terms, windows):
    """Yield the outputs, taps and windows of each phase. A plain convolution has one."""
    if not terms.phased:
        yield (), [range(taps) for taps in terms.taps], windows
        return
    for numbers in itertools.product(*(range(window.stride) for window in windows)):
        firsts, taps, own = zip(*map(phase_of, windows, terms.taps, numbers), strict=True)
        yield [slice(n, None, y.stride) for n, y in zip(firsts, windows, strict=True)], taps, own
