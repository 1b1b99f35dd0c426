"""Convolutions by direct loops over the operators' definitions, and random problems for them."""

import itertools
from dataclasses import dataclass

import numpy as np

from distgemm.core.dtypes import promote
from tests.support import FLOATS, INTEGERS, bfloat16, random, wide
from tests.support.places import pick


def per_axis(value, count, default):
    value = default if value is None else value
    return [value] * count if np.ndim(value) == 0 else list(value)


def loops(
    x,
    w,
    bias=None,
    *,
    transposed=False,
    strides=None,
    pads=None,
    dilations=None,
    group=1,
    auto_pad="NOTSET",
    output_padding=None,
    output_shape=None,
    channels_last=False,
):
    """In the type of its operands. Shares no code with the product."""
    x = np.moveaxis(x, -1, 1) if channels_last else x
    rank = x.ndim - 2
    strides, dilations = per_axis(strides, rank, 1), per_axis(dilations, rank, 1)
    pads, extras = per_axis(pads, 2 * rank, 0), per_axis(output_padding, rank, 0)
    begins, lengths = [], []
    for i, (n, k, s, d) in enumerate(
        zip(x.shape[2:], w.shape[2:], strides, dilations, strict=True)
    ):
        reach, total = (k - 1) * d + 1, None
        full = s * (n - 1) + extras[i] + reach
        if transposed and (output_shape is not None or "SAME" in auto_pad):
            length = n * s if output_shape is None else per_axis(output_shape, rank, 0)[i]
            total = max(0, full - length)
        elif transposed:
            length = full - pads[i] - pads[rank + i]
        elif "SAME" in auto_pad:
            length = -(-n // s)
            total = max(0, (length - 1) * s + reach - n)
        else:
            length = (n + pads[i] + pads[rank + i] - reach) // s + 1
        lengths.append(length)
        begins.append(pads[i] if total is None else (total + (auto_pad != "SAME_UPPER")) // 2)

    filters = w.shape[1] * group if transposed else w.shape[0]
    dtype = np.result_type(x, w, *([] if bias is None else [bias]))
    out = np.zeros((len(x), group, filters // group, *lengths), dtype)
    x = x.reshape(len(x), group, x.shape[1] // group, *x.shape[2:])
    w = w.reshape(group, len(w) // group, *w.shape[1:])
    dense, spread = (x, out) if transposed else (out, x)
    for tap in itertools.product(*map(range, w.shape[3:])):
        positions, places = [], []
        for i, t in enumerate(tap):
            place = np.arange(dense.shape[3 + i]) * strides[i] + t * dilations[i] - begins[i]
            inside = (place >= 0) & (place < spread.shape[3 + i])
            positions.append(np.flatnonzero(inside))
            places.append(place[inside])
        source, target = (positions, places) if transposed else (places, positions)
        out[(..., *np.ix_(*target))] += np.einsum(
            "ngc...,gcm->ngm..." if transposed else "ngc...,gmc->ngm...",
            x[(..., *np.ix_(*source))],
            w[(..., *tap)],
        )
    out = out.reshape(len(x), filters, *lengths)
    if bias is not None:
        out += np.reshape(bias, (-1,) + (1,) * rank)
    return np.moveaxis(out, 1, -1) if channels_last else out


@dataclass
class Problem:
    op: str
    operands: list
    options: dict
    dtype: np.dtype
    exact: np.ndarray
    size: np.ndarray  # of all the terms of each sum


def geometry(rng, transposed):
    """The shapes of x (channels first) and w, and attributes that suit them."""
    rank = int(pick(rng, [1, 2, 2, 3]))

    def each(choices, count=rank):
        return [int(pick(rng, choices)) for _ in range(count)]

    longest = (700, 40, 12)[rank - 1]
    lengths = each([1, 2, 8, longest // 8 * 8, *rng.integers(3, longest, 6)])
    kernel, options = each([1, 1, 2, 3, 3, 5 if rank < 3 else 2]), {}
    if rng.random() < 0.2:
        kernel = [1] * rank
    else:
        options.update(strides=each([1, 1, 1, 2, 2, 3, 5]), dilations=each([1, 1, 1, 2, 3, 4]))
        if rng.random() < 0.35:
            options["auto_pad"] = pick(rng, ["VALID", "SAME_UPPER", "SAME_LOWER"])
        else:
            options["pads"] = each([0, 0, 1, 1, 2, 7 if rank < 3 else 3], 2 * rank)
    strides, pads = options.get("strides", [1] * rank), options.get("pads", [0] * 2 * rank)
    reach = [
        (k - 1) * d + 1 for k, d in zip(kernel, options.get("dilations", strides), strict=True)
    ]
    for i in range(rank):
        both = pads[i] + pads[rank + i]
        if transposed:
            lengths[i] = max(-(-lengths[i] // strides[i]), 1 - (reach[i] - both - 1) // strides[i])
        elif "SAME" not in options.get("auto_pad", ""):
            lengths[i] = max(lengths[i], reach[i] - both)
    if transposed:
        spacings = map(max, strides, options.get("dilations", strides))
        options["output_padding"] = extras = [int(rng.integers(most)) for most in spacings]
        if rng.random() < 0.25:
            tops = [
                s * n + e + r for s, n, e, r in zip(strides, lengths, extras, reach, strict=True)
            ]
            options["output_shape"] = [int(rng.integers(max(1, top - 9), top)) for top in tops]

    group = options["group"] = int(pick(rng, [1, 1, 1, 2, 3, 11]))
    channels, filters = each([1, 1, 2, 3, 5, 8, 16, 16, 19] if group < 11 else [1, 1, 2, 9], 2)
    w = (group * channels, filters) if transposed else (group * filters, channels)
    return (int(pick(rng, [1, 2, 3, 5])), group * channels, *lengths), (*w, *kernel), options


def random_problem(rng, op):
    transposed = op == "conv_transpose"
    x_shape, w_shape, options = geometry(rng, transposed)
    if rng.random() < 0.4:
        x_shape, options["channels_last"] = (x_shape[0], *x_shape[2:], x_shape[1]), True
    filters = w_shape[1] * options["group"] if transposed else w_shape[0]

    if op == "conv_integer":
        x, w = (random(rng, shape, pick(rng, ["i1", "u1"])) for shape in (x_shape, w_shape))
        shapes = pick(rng, [None, (), ()]), pick(rng, [None, (), (filters,), (filters,)])
        points = [
            None if shape is None else random(rng, shape, owner.dtype)
            for shape, owner in zip(shapes, (x, w), strict=True)
        ]
        centred = [
            wide(owner) - (0 if point is None else point.reshape(-1, *[1] * (w.ndim - 1)))
            for owner, point in zip((x, w), points, strict=True)
        ]
        return Problem(op, [x, w, *points], options, np.dtype("i4"), loops(*centred, **options), 0)

    family = pick(rng, [FLOATS[:3], FLOATS[:3], FLOATS, INTEGERS, FLOATS + INTEGERS[:1]])
    types = [pick(rng, family)] * 3 if rng.random() < 0.8 else [pick(rng, family) for _ in "xwb"]
    operands = [random(rng, *pair) for pair in zip((x_shape, w_shape, filters), types, strict=True)]
    operands = operands[: 2 + (rng.random() < 0.5)]
    dtype = promote(*(operand.dtype for operand in operands))
    if dtype.kind not in "iu":  # keep the sums in range
        operands = [a >> (4 * a.itemsize + 1) if a.dtype.kind in "iu" else a for a in operands]
    wider = {"out_dtype": promote(dtype, np.dtype("i4" if dtype.kind in "iu" else "f4"))}
    wider = wider if rng.random() < 0.15 else {}
    dtype = wider.get("out_dtype", dtype)
    widened = [wide(operand, dtype) for operand in operands]
    exact = loops(*widened, transposed=transposed, **options)
    size = loops(*map(abs, widened), transposed=transposed, **options)
    return Problem(op, operands, options | wider, dtype, exact, size)


def half_problem(rng, op="conv"):
    """A 16-bit convolution with channels and filters on both sides of the tensor cores' blocks."""
    x_shape, w_shape, options = geometry(rng, op == "conv_transpose")
    options["group"] = int(pick(rng, [1, 1, 1, 2, 3]))
    channels = int(pick(rng, [3, 8, 13, 16, 64, 72, 100] + [300] * int(np.prod(x_shape[2:]) < 200)))
    filters = int(pick(rng, [5, 8, 20, 62, 64, 65, 128, 136, 260]))
    options["channels_last"] = bool(rng.random() < 0.5)
    return problem_of(rng, op, x_shape, channels, filters, w_shape[2:], options)


def sliding_problem(rng):
    """A channels-last one whose channels nearly fill slices of 64, in small images."""
    rank = int(pick(rng, [1, 2, 2, 2, 3]))
    kernel = [int(pick(rng, [1, 2, 3, 3, 5 if rank < 3 else 3])) for _ in range(rank)]
    lengths = [int(rng.integers(2 * taps - 1, (300, 20, 8)[rank - 1])) for taps in kernel]
    dilation = int(pick(rng, [1, 1, 1, 2]))
    reaches = [(taps - 1) * dilation for taps in kernel]
    before = [int(rng.integers(reach + 1)) for reach in reaches]
    after = [int(pick(rng, [0, 1, 1]) * (r - n)) for r, n in zip(reaches, before, strict=True)]
    options = {"pads": before + after, "dilations": dilation, "channels_last": True}
    options |= {"group": int(pick(rng, [1, 1, 2])), "strides": int(pick(rng, [1] * 7 + [2]))}
    channels = int(pick(rng, [49, 58, 60, 63, 64, 64, 125, 128]))
    filters = int(pick(rng, [5, 8, 61, 62, 64, 65, 128, 251, 256, 260]))
    x_shape = (int(pick(rng, [1, 3, 5])), 0, *lengths)
    return problem_of(rng, "conv", x_shape, channels, filters, kernel, options)


def depthwise_problem(rng, op):
    """One with a channel in each group, whose rows and channels fill words of every size."""
    x_shape, w_shape, options = geometry(rng, op == "conv_transpose")
    while len(x_shape) > 4:
        x_shape, w_shape, options = geometry(rng, op == "conv_transpose")
    if rng.random() < 0.5:
        taps, stride = int(pick(rng, [3, 3, 4, 5, 7])), int(pick(rng, [1, 1, 2]))
        x_shape = (2, 0, int(rng.integers(4, 20)), int(pick(rng, [8, 12, 14, 16, 17])))
        w_shape, options = (0, 0, taps, taps), {"strides": stride, "pads": (taps - 1) // 2}
    options["group"] = int(pick(rng, [1, 3, 6, 8, 12]))
    options["channels_last"] = bool(rng.random() < 0.5)
    filters, dtype = int(pick(rng, [1, 1, 1, 2, 3])), pick(rng, FLOATS[:3])
    return problem_of(rng, op, x_shape, 1, filters, w_shape[2:], options, dtype)


def problem_of(rng, op, x_shape, channels, filters, kernel, options, dtype=None):
    """Fill in the values and types. The channels and filters are those of one group."""
    group, transposed = options["group"], op == "conv_transpose"
    w_shape = (group * channels, filters) if transposed else (group * filters, channels)
    x_shape = [x_shape[0], *x_shape[2:]]
    x_shape.insert(len(x_shape) if options["channels_last"] else 1, group * channels)
    dtype = pick(rng, [np.dtype("f2"), bfloat16]) if dtype is None else dtype
    operands = [random(rng, x, dtype) for x in (tuple(x_shape), (*w_shape, *kernel))]
    if rng.random() < 0.5:
        operands.append(random(rng, group * filters, pick(rng, [dtype, dtype, "f4"])))
    exact, size = (
        loops(*map(each, operands), transposed=transposed, **options)
        for each in (wide, lambda x: abs(wide(x)))
    )
    result = np.dtype(pick(rng, [dtype, dtype, dtype, "f4", "f2"]))
    return Problem(op, operands, options | {"out_dtype": result}, result, exact, size)
