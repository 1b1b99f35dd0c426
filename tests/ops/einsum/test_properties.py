"""Any subscripts, shapes, types, places and cuts give the result of `numpy.einsum`."""

import math

import hypothesis
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

import distgemm as dg
from distgemm.api.engine import session_of
from distgemm.api.request import make_request
from distgemm.core.dtypes import promote
from distgemm.core.locations import IN_MEMORY
from distgemm.monitor.report import ReportBuilder
from distgemm.ops.planner import plan_in_parts
from distgemm.planning.composite_plan import plan_stages
from distgemm.planning.plan import plan_from
from tests.support import FLOATS, INTEGERS, random, random_schedule, wide, within
from tests.support.places import Places, values_of

BOOL = np.dtype(bool)
LENGTHS = st.sampled_from([2, 3, 2, 3, 4, 5, 7, 1, 17, 259])  # rows of 256 and more are padded
MOST_TERMS = 50_000  # of all indices together, so that no sum overflows float16


@st.composite
def problems(draw):
    """Subscripts, and the shapes of their operands."""
    lengths = {}
    for letter in draw(st.permutations("abcZY"))[: draw(st.integers(1, 5))] + list("01"):
        length = draw(LENGTHS)
        lengths[letter] = length if length * math.prod(lengths.values()) <= MOST_TERMS else 1
    if draw(st.integers(0, 19)) == 19:
        lengths[draw(st.sampled_from(list(lengths)))] = 0
    letters, terms, shapes = list(lengths)[:-2], [], []
    with_ellipses = draw(st.integers(0, 3)) == 3
    for _ in range(draw(st.sampled_from([2, 1, 2, 3, 4, 5]))):
        repeats = draw(st.integers(0, 4)) == 4
        axes = draw(st.lists(st.sampled_from(letters), max_size=4, unique=not repeats))
        term, at = "".join(axes), draw(st.integers(0, len(axes)))
        if with_ellipses and draw(st.booleans()):
            term = f"{term[:at]}...{term[at:]}"
            axes[at:at] = "01"[draw(st.integers(0, 2)) :]
        own = {x: 1 if draw(st.integers(0, 9)) == 9 else lengths[x] for x in dict.fromkeys(axes)}
        terms.append(term)
        shapes.append(tuple(own[axis] for axis in axes))
    hypothesis.assume(max(map(math.prod, shapes)) <= 10 * MOST_TERMS)
    subscripts = ",".join(terms)
    if draw(st.integers(0, 4)) < 4:
        output = [x for x in letters if x in subscripts and draw(st.booleans())]
        output = draw(st.permutations(output + ["..."] * ("..." in subscripts)))
        subscripts += "->" + "".join(output)
    return subscripts, shapes


def draw_types(draw, count):
    """The operands' types, and `out_dtype`."""
    any_type = st.sampled_from([*FLOATS, *FLOATS, *INTEGERS, BOOL, BOOL])
    mixed = st.lists(any_type, min_size=count, max_size=count)
    types = draw(any_type.map(lambda dtype: [dtype] * count) | mixed, "types")
    natural = promote(*types)
    wider = [t for t in FLOATS if t.kind == "c" or natural.kind != "c"]
    wider += INTEGERS * (natural.kind in "iub")
    return types, draw(st.sampled_from([None] * 3 * len(wider) + wider), "out_dtype")


def values(rng, shape, dtype, result):
    """Integers of any size for an integer `result`, and otherwise small whole numbers."""
    if dtype == BOOL:
        return np.asarray(rng.random(shape) < 0.3)
    if result.kind in "iu":
        return random(rng, shape, dtype)
    real, imaginary = rng.integers(0 if dtype.kind == "u" else -1, 2, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def draw_call(draw):
    """Subscripts, operands, `out_dtype`, and a function that checks a result."""
    subscripts, shapes = draw(problems(), "subscripts and shapes")
    types, out_dtype = draw_types(draw, len(shapes))
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1), "seed"))
    result = promote(*types) if out_dtype is None else out_dtype
    operands = [values(rng, *pair, result) for pair in zip(shapes, types, strict=True)]
    widened = operands if result == BOOL else [wide(x, result) for x in operands]
    exact = np.asarray(np.einsum(subscripts, *widened))

    def check(got):
        assert (got.shape, got.dtype.newbyteorder("=")) == (exact.shape, result)
        if result.kind in "iub":
            np.testing.assert_array_equal(got, exact.astype(result))
            return
        # Each product is rounded once, but whole numbers below 256 are exact in every type.
        size = np.einsum(subscripts, *map(np.abs, widened))
        rounding = 2 * len(operands) * float(ml_dtypes.finfo(result).eps)
        assert np.all(abs(wide(got) - exact) <= rounding * size * (size > 256))

    return subscripts, operands, out_dtype, check, rng


def test_in_this_process(for_all):
    def example(draw):
        subscripts, operands, out_dtype, check, _ = draw_call(draw)
        check(np.asarray(dg.einsum(subscripts, *operands, out_dtype=out_dtype)))

    for_all(example, 100)


def under_any_cuts(rng, engine, request):
    """A plan in which each product has a random schedule, or a sum in parts."""
    hardware = session_of(engine).pool.hardware()

    def plan_of(op, _):
        if op.depth > 1 and op.output.nbytes and rng.random() < 0.3:
            return plan_in_parts(op, None, hardware, int(rng.integers(2, 5)))
        plan = plan_from(random_schedule(rng)(op, hardware), hardware, hardware.workers)
        return within(plan, rng.choice([1, 1, 0.5, 0.2]))

    return plan_stages(request.op, IN_MEMORY, plan_of)


@pytest.mark.filterwarnings("ignore:Do not use the `random` module")  # as the threads of Dask do
@pytest.mark.parametrize("cuts", ["planned", "any"])
def test_on_workers_from_and_to_every_place(for_all, engine, tmp_path_factory, cuts):
    def example(draw):
        subscripts, operands, out_dtype, check, rng = draw_call(draw)
        places = Places(rng, tmp_path_factory.mktemp("einsum"), engine)
        arguments = [subscripts, *map(places.operand, operands)]
        result = make_request("einsum", arguments, {"out_dtype": out_dtype}).op.output
        options = {"out_dtype": out_dtype, **places.result(result.shape, result.dtype)}
        options["verify"] = result.dtype != BOOL and draw(st.booleans(), "verify")
        session_of(engine).last_tally = ReportBuilder()
        if cuts == "planned":
            got = engine.einsum(*arguments, tasks=draw(st.integers(1, 5), "tasks"), **options)
        else:
            request = make_request("einsum", arguments, options)
            got = session_of(engine).run(request, under_any_cuts(rng, engine, request))
        # A check that was itself wrong would be overruled by the host, but not without this.
        assert engine.last_report is None or not engine.last_report.tiles_recomputed
        check(values_of(got, rng, engine))

    for_all(example, 10)


def test_the_interleaved_form_is_numpys(for_all):
    def example(draw):
        subscripts, shapes = draw(problems())
        labels = {"a": 30, "b": 2, "c": 51, "Z": 0, "Y": 7, "*": ...}
        terms = subscripts.replace("...", "*").replace("->", ",").split(",")
        arguments = []
        for term, shape in zip(terms, [*shapes, None], strict=False):
            arguments += [] if shape is None else [np.arange(math.prod(shape)).reshape(shape)]
            arguments.append([labels[letter] for letter in term])
        np.testing.assert_array_equal(dg.einsum(*arguments), np.einsum(*arguments), strict=True)

    for_all(example, 30)


def test_a_text_is_refused_exactly_if_numpy_refuses_it(for_all):
    tokens = st.sampled_from([*"iijjkK,, ", "...", "->", "->", ".", "-", ">", "1"])
    shapes = st.lists(st.sampled_from([2, 2, 2, 1, 3]), max_size=2).map(tuple)

    def example(draw):
        subscripts = "".join(draw(st.lists(tokens, max_size=7)))
        count = draw(st.sampled_from([subscripts.count(",") + 1] * 9 + [1]))
        operands = [np.ones(draw(shapes)) for _ in range(count)]
        try:
            expected = np.einsum(subscripts, *operands)
        except ValueError:
            with pytest.raises(dg.InvalidInput):
                dg.einsum(subscripts, *operands)
        else:
            np.testing.assert_array_equal(dg.einsum(subscripts, *operands), expected, strict=True)

    for_all(example, 100)
