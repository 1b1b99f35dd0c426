"""The benchmark's convolutions, and a check of their whole results."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distgemm.bench.checking import BOUNDS, in_chunks, relative_error
from distgemm.dtypes import DType, HostArray
from distgemm.geometry import Box, Shape
from distgemm.units import format_shape


@dataclass(frozen=True)
class Layer:
    """Square images and kernels, padded so that only the stride changes the edge."""

    images: int
    channels: int
    edge: int
    filters: int
    kernel: int
    stride: int = 1
    group: int = 1
    transposed: bool = False
    channels_last: bool = False

    @property
    def op(self) -> str:
        return "conv_transpose" if self.transposed else "conv"

    @property
    def pad(self) -> int:
        return (self.kernel - 1) // 2

    @property
    def options(self) -> dict[str, Any]:
        geometry = {"strides": self.stride, "pads": self.pad, "group": self.group}
        return geometry | {"channels_last": self.channels_last}

    @property
    def x_shape(self) -> Shape:
        return self._image(self.channels, self.edge)

    @property
    def w_shape(self) -> Shape:
        outer, inner = (self.filters, self.channels)[:: -1 if self.transposed else 1]
        return (outer, inner // self.group, self.kernel, self.kernel)

    @property
    def out_edge(self) -> int:
        if self.transposed:
            return (self.edge - 1) * self.stride + self.kernel - 2 * self.pad
        return (self.edge + 2 * self.pad - self.kernel) // self.stride + 1

    @property
    def out_shape(self) -> Shape:
        return self._image(self.filters, self.out_edge)

    def shrunk(self) -> "Layer":
        return replace(self, images=max(1, self.images // 64), edge=min(self.edge, 256))

    def channels_first(self, image: Any) -> Any:
        return image.swapaxes(2, 3).swapaxes(1, 2) if self.channels_last else image

    def label(self, dtype: DType) -> str:
        notes = {
            f"stride {self.stride}": self.stride > 1,
            f"{self.group} groups": self.group > 1,
            "channels last": self.channels_last,
        }
        image = format_shape((self.images, self.channels, self.edge, self.edge))
        head = f"{dtype} {self.op} {image}, {self.filters} {self.kernel}x{self.kernel}"
        return ", ".join([head, *filter(notes.get, notes)])

    def _image(self, channels: int, edge: int) -> Shape:
        inner = (edge, edge, channels) if self.channels_last else (channels, edge, edge)
        return (self.images, *inner)


class ConvReference:
    """A random mix of a result's channels is the convolution with that mix of the filters."""

    def __init__(self, layer: Layer, x: HostArray, w: HostArray) -> None:
        self.bound, self._layer = BOUNDS[x.dtype], layer
        self._mix = np.random.default_rng(0).standard_normal(layer.filters)
        grouped = w.astype(np.float64).reshape(layer.group, -1, *w.shape[1:])
        mixed = np.einsum(
            "gm,gcmij->gcij" if layer.transposed else "gm,gmcij->gcij",
            self._mix.reshape(layer.group, -1),
            grouped,
        )
        self._filter = mixed.reshape(layer.channels, layer.kernel, layer.kernel)
        self._x = layer.channels_first(x)
        self._expected = np.zeros((layer.images, layer.out_edge, layer.out_edge))
        self._by_rows(lambda _, box: self._sum_rows(*box[:2]))

    def error(self, result: HostArray) -> float:
        by_channel, mixed = self._layer.channels_first(result), np.empty_like(self._expected)

        def mix(_: int, box: Box) -> None:
            images, rows = map(_sliced, box[:2])
            part = by_channel[images, :, rows].astype(np.float64)
            mixed[images, rows] = np.einsum("m,nmyx->nyx", self._mix, part)

        self._by_rows(mix)
        return relative_error(mixed, self._expected)

    def _by_rows(self, work: Callable[[int, Box], None]) -> None:
        images, rows, columns = self._expected.shape
        in_chunks((images, rows, columns * self._layer.channels), work)

    def _sum_rows(self, images: range, rows: range) -> None:
        layer, of_images = self._layer, _sliced(images)
        by_row, by_column = self._taps(rows), self._taps(range(layer.out_edge))
        top = min(inputs[0] for *_, inputs in by_row)
        bottom = max(inputs[-1] for *_, inputs in by_row)
        slab = self._x[of_images, :, top : bottom + 1].astype(np.float64)
        for (i, ys, from_ys), (j, xs, from_xs) in itertools.product(by_row, by_column):
            part = slab[:, :, _sliced(from_ys, top), _sliced(from_xs)]
            term = np.einsum("c,ncyx->nyx", self._filter[:, i, j], part)
            self._expected[of_images, _sliced(ys), _sliced(xs)] += term

    def _taps(self, outputs: range) -> list[tuple[int, HostArray, HostArray]]:
        """Each tap that reaches any of `outputs`, with those and the inputs that they come from."""
        layer, found = self._layer, []
        dense = np.arange(layer.edge if layer.transposed else layer.out_edge)
        for tap in range(layer.kernel):
            spread = dense * layer.stride + tap - layer.pad
            to, source = (spread, dense) if layer.transposed else (dense, spread)
            kept = (outputs[0] <= to) & (to <= outputs[-1]) & (source >= 0) & (source < layer.edge)
            if kept.any():
                found.append((tap, to[kept], source[kept]))
        return found


def _sliced(places: HostArray | range, origin: int = 0) -> slice:
    """Of evenly spaced places."""
    step = places[1] - places[0] if len(places) > 1 else 1
    return slice(places[0] - origin, places[-1] - origin + 1, step)
