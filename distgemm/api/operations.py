"""The operations' public signatures and help, for an engine and the module's functions alike."""

from __future__ import annotations  # so that `help` shows `PerAxis`, and not its expansion

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, Unpack

from distgemm.api.options import COMMON_HELP, Options, OptionsButOut
from distgemm.core.errors import InvalidInput
from distgemm.core.units import shown

PerAxis: TypeAlias = int | Sequence[int] | None  # one integer stands for every spatial axis
_Method = TypeVar("_Method", bound=Callable[..., Any])

_OPTIMIZE = (True, False, "greedy", "optimal")

_CONV_HELP = """\
Attributes, as in ONNX. One integer stands for every spatial axis:
    strides: The step between outputs along each axis. By default 1.
    pads: The padding at every axis's start, then at every axis's end. By default 0.
    dilations: The step between the kernel's taps along each axis. By default 1.
    group: Divides the channels and the filters. As many groups as channels is depthwise.
    auto_pad: "VALID", "SAME_UPPER" or "SAME_LOWER" in place of `pads`, or else "NOTSET".
    kernel_shape: If it is given, it must agree with `w`.
    channels_last: Whether `x` and the result are (images, *positions, channels). `w` keeps its
        layout."""

_ACTIVATION_HELP = """\
Epilogue:
    activation: "relu", "gelu" (with erf), "gelu_tanh", "silu", "sigmoid" or "tanh", for a real
        floating-point result. It applies to the whole sum with its bias, before that is rounded."""

_SCALES_HELP = """\
FP8 and scales:
    `a` and `b` may be float8_e4m3fn or float8_e5m2, which count as float32 in the result's type.
    scale_a: Multiplies the left factor: a number, or one value for each of its rows.
    scale_b: Multiplies the right factor: a number, or one value for each of its columns."""


def _with_help(*sections: str) -> Callable[[_Method], _Method]:
    """Return a decorator that appends these sections and the common options to a docstring."""

    def extend(method: _Method) -> _Method:
        if method.__doc__:  # there is none under `python -OO`
            method.__doc__ = "\n\n".join((inspect.cleandoc(method.__doc__), *sections, COMMON_HELP))
        return method

    return extend


class Operations(ABC):
    """The operations as methods. Each hands its arguments to `_call`."""

    @_with_help(_ACTIVATION_HELP, _SCALES_HELP)
    def matmul(
        self,
        a: Any,
        b: Any,
        out: Any = None,
        *,
        bias: Any = None,
        activation: str | None = None,
        scale_a: Any = None,
        scale_b: Any = None,
        **options: Unpack[OptionsButOut],
    ) -> Any:
        """Return the matrix product `a @ b`, as `numpy.matmul` does.

        Args:
            a: (..., M, K), or a vector of K.
            b: (..., K, N), or a vector of K. The leading axes of the two broadcast.
            out: The option `out`, which this operation also takes by position.
            bias: (N,), one value for each column. It is added to every row.

        Example:
            >>> a = np.array([[1.0, 2.0], [3.0, 4.0]])
            >>> dg.matmul(a, a)
            array([[ 7., 10.],
                   [15., 22.]])
            >>> np.save("a.npy", a)
            >>> dg.matmul("a.npy", [1.0, 1.0], out="c.npy")
            'c.npy'
        """
        keywords = dict(options, bias=bias, activation=activation, scale_a=scale_a, scale_b=scale_b)
        return self._call("matmul", (a, b, out), keywords)

    @_with_help(_ACTIVATION_HELP, _SCALES_HELP)
    def gemm(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        *,
        alpha: complex = 1,
        beta: complex = 1,
        trans_a: bool | str = False,
        trans_b: bool | str = False,
        bias: Any = None,
        activation: str | None = None,
        scale_a: Any = None,
        scale_b: Any = None,
        **options: Unpack[Options],
    ) -> Any:
        """Return `activation(alpha * op(a) @ op(b) + beta * c + bias)`. Batches broadcast.

        Args:
            a: The left factor. `op(a)` is (..., M, K), or a vector of K.
            b: The right factor. `op(b)` is (..., K, N), or a vector of K.
            c: What is added, if anything. It broadcasts, and changes only if it is also `out`.
            alpha: The scale of the product. For an integer result it must be a whole number.
            beta: The scale of `c`, likewise. With 0, `c` is not read.
            trans_a: What `op` does to `a`: nothing for False or "N", a transpose for True or "T",
                and a conjugate transpose for "C".
            trans_b: What `op` does to `b`, in the same words.
            bias: (N,), one value for each column. It is added to every row.

        Example:
            >>> a = np.array([[1.0, 2.0], [3.0, 4.0]])
            >>> dg.gemm(a, a, np.eye(2), alpha=0.5, beta=10, trans_a=True)
            array([[15.,  7.],
                   [ 7., 20.]])
            >>> dg.gemm(a, a, bias=[-10.0, 0.0], activation="relu")
            array([[ 0., 10.],
                   [ 5., 22.]])
        """
        keywords = dict(options, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b)
        keywords.update(bias=bias, activation=activation, scale_a=scale_a, scale_b=scale_b)
        return self._call("gemm", (a, b, c), keywords)

    @_with_help()
    def matmul_integer(
        self,
        a: Any,
        b: Any,
        a_zero_point: Any = None,
        b_zero_point: Any = None,
        **options: Unpack[Options],
    ) -> Any:
        """Return `(a - a_zero_point) @ (b - b_zero_point)` of 8-bit operands, in int32.

        Args:
            a: int8 or uint8, shaped as for `matmul`.
            b: int8 or uint8, shaped as for `matmul`.
            a_zero_point: A scalar, or one value for each row of `a`: (M,) or (..., M, 1).
            b_zero_point: A scalar, or one value for each column of `b`: (N,) or (..., 1, N).

        Example:
            >>> a = np.array([[129, 130]], np.uint8)
            >>> dg.matmul_integer(a, np.array([[100], [100]], np.int8), a_zero_point=128)
            array([[300]], dtype=int32)
        """
        operands = (a, b, a_zero_point, b_zero_point)
        return self._call("matmul_integer", operands, options)

    @_with_help(_CONV_HELP, _ACTIVATION_HELP)
    def conv(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        strides: PerAxis = None,
        pads: PerAxis = None,
        dilations: PerAxis = None,
        group: int = 1,
        auto_pad: str = "NOTSET",
        kernel_shape: PerAxis = None,
        channels_last: bool = False,
        activation: str | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Return ONNX's Conv, in 1 to 3 dimensions, as (images, filters, *positions).

        The kernel is not flipped.

        Args:
            x: (images, channels, *positions).
            w: (filters, channels / group, *kernel).
            bias: (filters,), added to every position.

        Example:
            >>> dg.conv(np.ones((1, 1, 3, 3)), np.ones((1, 1, 3, 3)), pads=1)[0, 0]
            array([[4., 6., 4.],
                   [6., 9., 6.],
                   [4., 6., 4.]])
        """
        keywords = dict(options, strides=strides, pads=pads, dilations=dilations, group=group)
        keywords.update(auto_pad=auto_pad, kernel_shape=kernel_shape, channels_last=channels_last)
        keywords.update(activation=activation)
        return self._call("conv", (x, w, bias), keywords)

    @_with_help(_CONV_HELP, _ACTIVATION_HELP)
    def conv_transpose(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        output_padding: PerAxis = None,
        output_shape: PerAxis = None,
        strides: PerAxis = None,
        pads: PerAxis = None,
        dilations: PerAxis = None,
        group: int = 1,
        auto_pad: str = "NOTSET",
        kernel_shape: PerAxis = None,
        channels_last: bool = False,
        activation: str | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Return ONNX's ConvTranspose, in 1 to 3 dimensions, as (images, filters, *positions).

        It is the adjoint of `conv` with the same attributes, so strides enlarge the result and
        pads crop it.

        Args:
            x: (images, channels, *positions).
            w: (channels, filters / group, *kernel).
            bias: (filters,), added to every position.
            output_padding: Further outputs at the end of each axis, fewer than its stride or its
                dilation.
            output_shape: The result's spatial shape. It overrides `pads`.

        Example:
            >>> dg.conv_transpose([[[1.0, 2.0, 3.0]]], np.ones((1, 1, 2)), strides=2)
            array([[[1., 1., 2., 2., 3., 3.]]])
        """
        keywords = dict(options, output_padding=output_padding, output_shape=output_shape)
        keywords.update(strides=strides, pads=pads, dilations=dilations, group=group)
        keywords.update(auto_pad=auto_pad, kernel_shape=kernel_shape, channels_last=channels_last)
        keywords.update(activation=activation)
        return self._call("conv_transpose", (x, w, bias), keywords)

    @_with_help(_CONV_HELP)
    def conv_integer(
        self,
        x: Any,
        w: Any,
        x_zero_point: Any = None,
        w_zero_point: Any = None,
        *,
        strides: PerAxis = None,
        pads: PerAxis = None,
        dilations: PerAxis = None,
        group: int = 1,
        auto_pad: str = "NOTSET",
        kernel_shape: PerAxis = None,
        channels_last: bool = False,
        **options: Unpack[Options],
    ) -> Any:
        """Return `conv(x - x_zero_point, w - w_zero_point)` of 8-bit operands, in int32.

        Args:
            x: int8 or uint8, (images, channels, *positions).
            w: int8 or uint8, (filters, channels / group, *kernel).
            x_zero_point: A scalar. Padding stands for this value.
            w_zero_point: A scalar, or (filters,).

        Example:
            >>> x = np.array([[[129, 130, 131]]], np.uint8)
            >>> dg.conv_integer(x, np.full((1, 1, 2), 100, np.int8), x_zero_point=128)
            array([[[300, 500]]], dtype=int32)
        """
        keywords = dict(options, strides=strides, pads=pads, dilations=dilations, group=group)
        keywords.update(auto_pad=auto_pad, kernel_shape=kernel_shape, channels_last=channels_last)
        return self._call("conv_integer", (x, w, x_zero_point, w_zero_point), keywords)

    @_with_help(_ACTIVATION_HELP)
    def spmm(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        *,
        alpha: complex = 1,
        beta: complex = 1,
        trans_a: bool | str = False,
        trans_b: bool | str = False,
        bias: Any = None,
        activation: str | None = None,
        block_size: int | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Return the dense `activation(alpha * op(a) @ op(b) + beta * c + bias)` of a sparse `a`.

        Args:
            a: A `BlockEll`, a SciPy sparse matrix, a `Resident` of either, or the path of a Matrix
                Market file, SciPy's .npz, a saved `BlockEll`, "f.h5ad:X" or "f.mat:A". `op(a)` is
                (M, K).
            b: The dense factor. `op(b)` is (..., K, N), or a vector of K.
            c: What is added, if anything. It broadcasts, and changes only if it is also `out`.
            alpha: The scale of the product. For an integer result it must be a whole number.
            beta: The scale of `c`, likewise. With 0, `c` is not read.
            trans_a: What `op` does to `a`: nothing for False or "N", a transpose for True or "T",
                and a conjugate transpose for "C".
            trans_b: What `op` does to `b`, in the same words.
            bias: (N,), one value for each column. It is added to every row.
            block_size: The size of the square blocks into which a SciPy matrix or a file is cut,
                at each call. By default the cheapest is chosen. A `BlockEll` has its own.

        Example:
            >>> a = dg.BlockEll.from_dense(np.diag([1.0, 2.0, 3.0, 4.0]), block_size=2)
            >>> dg.spmm(a, np.ones(4), alpha=10)
            array([10., 20., 30., 40.])
        """
        keywords = dict(options, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b)
        keywords.update(bias=bias, activation=activation, block_size=block_size)
        return self._call("spmm", (a, b, c), keywords)

    @_with_help()
    def einsum(
        self,
        subscripts: Any,
        /,
        *operands: Any,
        optimize: bool | str = True,
        **options: Unpack[Options],
    ) -> Any:
        """Return a sum of products of any number of operands, as `numpy.einsum` does.

        `opt_einsum` chooses the order. Each pair is a batched matrix product, which is rounded to
        the result's type and stays on the workers until the next one has read it.

        Args:
            subscripts: Such as "ij,jk->ik": a letter for each axis, or "..." for several that
                broadcast. Without "->", the result has the letters that occur once, in alphabetical
                order. NumPy's other form, `einsum(a, [0, 1], b, [1, 2], [0, 2])`, works too.
            *operands: One for each part of the subscripts. Messages call them x0, x1 and so on.
            optimize: NumPy's True, False, "greedy" or "optimal". All give the same order.

        Example:
            >>> a = np.array([[1.0, 2.0], [3.0, 4.0]])
            >>> dg.einsum("ij,jk,k->i", a, a, [1.0, 0.0])
            array([ 7., 15.])
            >>> float(dg.einsum("ii", a))
            5.0
        """
        if not isinstance(optimize, bool | str) or optimize not in _OPTIMIZE:
            raise InvalidInput(
                f"optimize is {shown(optimize)}; leave it out, or make a call for each pair to "
                "choose the order yourself"
            )
        return self._call("einsum", (subscripts, *operands), options)

    @_with_help()
    def grouped_matmul(self, a: Any, b: Any, offsets: Any, **options: Unpack[Options]) -> Any:
        """Return each group of the rows of `a` times its own matrix of `b`, as (M, N).

        Args:
            a: (M, K), with the rows of each group together.
            b: (G, K, N). The matrix of an empty group is not read.
            offsets: G integers: the row at which each group ends. The last is M.

        Example:
            >>> b = np.array([[[1.0]], [[10.0]], [[100.0]]])
            >>> dg.grouped_matmul([[1.0], [2.0], [3.0]], b, [2, 2, 3])[:, 0]
            array([  1.,   2., 300.])
        """
        return self._call("grouped_matmul", (a, b, offsets), options)

    @_with_help()
    def topk(
        self,
        queries: Any,
        database: Any,
        k: int,
        metric: str = "dot",
        exclude_self: bool = False,
        **options: Unpack[Options],
    ) -> tuple[Any, Any]:
        """Return the scores and the indices of each query's `k` best vectors, best first.

        The search is exact, and the full product is never stored. Ties go to the lower index, and
        NaN ranks last. Both results are (Q, k). The scores are float32, or float64 from float64,
        and the indices int64. `out` is a pair, and `keep` gives two Residents.

        Args:
            queries: (Q, D), of float16, bfloat16, float32 or float64.
            database: (N, D), likewise.
            k: From 1 to 2,048, and at most the number of vectors to choose from.
            metric: "dot", "cosine", or "l2" for the squared distance. A zero vector has cosine 0.
            exclude_self: Leave row i of the database out for query i.

        Example:
            >>> x = np.array([[0.0, 0.0], [3.0, 4.0], [3.0, 5.0]])
            >>> distances, nearest = dg.topk(x, x, 1, metric="l2", exclude_self=True)
            >>> distances[:, 0], nearest[:, 0]
            (array([25.,  1.,  1.]), array([1, 2, 1]))
        """
        keywords = dict(options, k=k, metric=metric, exclude_self=exclude_self)
        results: tuple[Any, Any] = self._call("topk", (queries, database), keywords)
        return results

    @abstractmethod
    def _call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Check and compute a call of the operation `name`, and return its result."""
