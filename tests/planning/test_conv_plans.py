"""The planner on convolutions, for hardware that need not exist."""

import math

import numpy as np
import pytest

from distgemm import Spec
from distgemm.ops.conv.lowering import Direct
from distgemm.ops.conv.signatures import conv, conv_transpose
from distgemm.planning.plan import make_plan
from tests.ops.conv.reference import geometry
from tests.planning.test_plan import GiB, hardware

BACKENDS = ["cpu", "cuda"]


def plan_of(build, x, w, machine, tasks=1, dtype="f2", **options):
    return make_plan(build(Spec(x, dtype), Spec(w, dtype), **options), machine, tasks)


def scheme_of(plan):
    return plan.op.scheme(
        plan.schedule.capabilities, plan.schedule.grid.tile, plan.schedule.grid.step
    )


def test_the_plan_shows_the_gemm():
    plan = plan_of(conv, (8, 6, 32, 20), (10, 3, 3, 5), hardware(), group=2, strides=(2, 1))
    assert plan.to_dict()["gemm"] == {"batch": 2, "m": 8 * 15 * 16, "n": 5, "k": 45}
    assert "M=1920, N=5, K=45, in a batch of 2" in str(plan)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_transposed_convolution_multiplies_no_inserted_zeros(backend):
    """Its product has a row for each input position, whatever the stride."""
    for strides in (1, 4):
        x, w = (8, 64, 32, 32), (64, 16, 4, 4)
        plan = plan_of(conv_transpose, x, w, hardware(backend), strides=strides)
        assert plan.to_dict()["gemm"] == {"batch": 1, "m": 8 * 32 * 32, "n": 16 * 16, "k": 64}
        assert plan.to_dict()["flops"] == 2 * math.prod(x) * 16 * 16


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_1x1_convolution_is_a_plain_gemm(backend, channels_last):
    x, machine = (256, 64, 64, 64), hardware(backend)
    plan = plan_of(conv, x, (128, 64, 1, 1), machine, dtype="f4", channels_last=channels_last)
    assert scheme_of(plan).reads_in_place
    assert scheme_of(plan).writes_in_place
    assert plan.schedule.footprint.passed < 1024


@pytest.mark.parametrize("backend", BACKENDS)
def test_depthwise_takes_many_groups_at_once(backend):
    plan = plan_of(conv, (64, 2048, 28, 28), (2048, 1, 3, 3), hardware(backend), group=2048)
    assert plan.schedule.grid.tile[0] >= 256
    assert plan.schedule.grid.tiles * plan.schedule.grid.steps <= 256
    assert isinstance(scheme_of(plan), Direct) or not scheme_of(plan).by_image


@pytest.mark.parametrize(
    ("x", "w", "memory", "most"),
    [
        ((1, 16, 16384, 16384), (16, 16, 3, 3), 2 * GiB, 1.02),
        ((1, 3, 100_000, 100_000), (8, 3, 31, 31), GiB // 4, 1.15),
        ((1, 8, 1024, 1024, 1024), (8, 8, 5, 5, 5), GiB, 1.15),
    ],
)
def test_halos_add_little_to_a_huge_image(x, w, memory, most):
    plan = plan_of(conv, x, w, hardware(workers=8, memory=memory), auto_pad="SAME_UPPER")
    assert plan.workers == 8
    assert plan.workspace_bytes <= memory
    assert 1 < plan.traffic_bytes / plan.traffic_lower_bound_bytes < most


@pytest.mark.parametrize(
    ("x", "w", "group", "axis"),
    [
        ((1, 64, 1), (64, 1, 1), 64, 0),
        ((64, 1, 1), (1, 1, 1), 1, 1),
        ((1, 1, 66), (1, 1, 3), 1, 2),
        ((1, 1, 1), (64, 1, 1), 1, 3),
    ],
)
def test_groups_images_space_and_filters_can_each_be_cut(x, w, group, axis):
    plan = plan_of(conv, x, w, hardware(), tasks=8, group=group)
    assert plan.schedule.grid.counts[axis] >= plan.tasks >= 8


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("seed", range(100))
def test_random_plans_keep_their_limits(seed):
    rng = np.random.default_rng(seed)
    build = (conv, conv_transpose)[seed % 2]
    (images, channels, *lengths), w, options = geometry(rng, build is conv_transpose)
    options.pop("output_shape", None)
    grown = [n * int(2 ** rng.uniform(0, 18 / len(lengths))) for n in lengths]
    x = (images * int(2 ** rng.uniform(0, 8)), channels, *grown)
    if rng.random() < 0.5:
        x, options["channels_last"] = (x[0], *grown, channels), True
    memory, tasks = int(2 ** rng.uniform(20, 36)), int(2 ** rng.uniform(0, 8))
    machine = hardware(BACKENDS[seed // 2 % 2], int(rng.integers(1, 9)), memory)
    plan = plan_of(build, x, w, machine, tasks, rng.choice(["f2", "f4", "c16", "i1"]), **options)

    assert 0 < plan.workspace_bytes <= memory
    assert plan.tasks >= min(tasks, math.prod(plan.op.space))
    assert max(plan.schedule.footprint.buffers) < 2**31
    assert plan.traffic_bytes >= 0.99 * plan.traffic_lower_bound_bytes  # halos are sampled
    assert 0 < plan.predicted_seconds < math.inf
