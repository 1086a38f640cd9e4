"""Every legal set of parameters computes the same product."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from kernels import (
    ARCHS,
    BF16,
    F16,
    assert_compiles_cleanly,
    assert_exact,
    integers,
    normal,
    opcode_of,
    runnable,
    stored,
    wide,
)

import tilefuse
from tilefuse import DataType, MatmulParams, ScheduleError, TensorSpec, ops
from tilefuse.runtime.on_simulator import observe
from tilefuse.scheduler.matmul.naming import parse_kernel_name


@tilefuse.jit
def layer(x, w, bias):
    return ops.relu(x @ w.T + bias)


def check(params, device, arch, sizes=(264, 296, 200), orders=((0, 1), (0, 1)), dtype=BF16, seed=None):
    m, n, k = sizes
    x, w = stored(integers((m, k), dtype), orders[0]), stored(integers((n, k), dtype, seed=1), orders[1])
    bias = integers((n,), dtype)
    program = layer.compile(x, w, bias, device=device, arch=arch, params=params)
    with observe(seed=seed):
        for _ in range(1 + (device == "cuda")):  # the second run finds the first one's scratch
            assert_exact(program(x, w, bias), np.maximum(wide(x) @ wide(w).T + wide(bias), 0))
    (kernel,) = program.kernels[:1]
    assert kernel.params.given().items() >= params.given().items()
    assert parse_kernel_name(kernel.name) == kernel.params
    return program


def tile(m, n, k=64, **more):
    return MatmulParams(cta_tile=(m, n, k), **more)


HOPPER = [
    *(tile(128, n, schedule="cooperative", cluster=(2, 1), split_k=1) for n in (64, 160, 192, 208, 256)),
    *(tile(128, n, schedule="pingpong", cluster=(1, 2), split_k=1) for n in (128, 160, 192)),
    *(
        tile(128, 128, k, schedule="pipelined", stages=s, split_k=1)
        for k, s in [(16, 1), (32, 2), (64, 4), (128, 3)]
    ),
    tile(128, 128, schedule="pipelined", cluster=(2, 1), persistent=False, split_k=1),
    tile(128, 128, schedule="cooperative", cluster=(2, 2), raster=3, split_k=1),
    tile(64, 64, schedule="pingpong", cluster=(4, 1), stages=2, split_k=1),
    tile(64, 256, schedule="cooperative", warp_tile=(64, 128, 64), smem_epilogue=False, split_k=1),
    tile(192, 96, 32, schedule="cooperative", persistent=False, split_k=1),
    tile(16, 128, schedule="cooperative", split_k=1),
    tile(64, 64, warp_tile=(64, 64, 32), schedule="cooperative", split_k=1),
    tile(128, 128, schedule="cooperative", cluster=(2, 1), split_k=3),
    tile(64, 128, schedule="pingpong", split_k=9),
    tile(128, 128, schedule="cooperative", split_k_mode="stream"),
    tile(128, 64, schedule="pingpong", cluster=(1, 2), split_k=7, split_k_mode="parallel"),
    tile(64, 128, schedule="pingpong", cluster=(2, 1), split_k_mode="stream"),
    tile(128, 64, schedule="cooperative", split_k=4, split_k_mode="cluster"),
    tile(48, 64, schedule="cooperative", cluster=(1, 2), split_k=3, split_k_mode="cluster"),
]
AMPERE = [
    *(tile(128, 128, 32, stages=stages, split_k=1) for stages in (1, 2, 5)),
    tile(128, 256, 64, stages=3, persistent=True, split_k=1),
    tile(64, 96, 16, warp_tile=(32, 24, 16), smem_epilogue=False, split_k=1),
    tile(64, 64, warp_tile=(32, 32, 32), split_k=1),
    tile(128, 64, 32, split_k=4),
    tile(64, 64, 32, split_k=3, split_k_mode="parallel"),
    tile(64, 128, 32, split_k_mode="stream"),
]
CASES = [("sm_90a", p) for p in HOPPER] + [("sm_80", p) for p in AMPERE]


@pytest.mark.parametrize("orders", [((0, 1), (0, 1)), ((1, 0), (1, 0))], ids=["TN", "NT"])
@pytest.mark.parametrize(("arch", "params"), CASES, ids=lambda value: str(value).replace(" ", ""))
def test_parameters(device, arch, params, orders):
    assert_compiles_cleanly(check(params, device, arch, orders=orders).kernels[0])


def test_a_tile_in_steps_of_8_needs_operands_that_are_contiguous_along_k(device):
    params = tile(64, 40, schedule="cooperative", cluster=(1, 8), split_k=1)
    assert_compiles_cleanly(check(params, device, "sm_90a").kernels[0])
    with pytest.raises(tilefuse.ScheduleError, match="a multiple of 16, not 40"):
        check(params, device, "sm_90a", orders=((1, 0), (1, 0)))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("k_tiles", [1, 2, 3, 4])
def test_k_shorter_than_the_pipeline(device, arch, k_tiles):
    check(tile(64, 64, stages=3, split_k=1), device, arch, (200, 136, 64 * k_tiles - 8))


@st.composite
def parameters(draw, arch):
    def pick(*values):
        return draw(st.sampled_from(values))

    if arch == "sm_90a":
        warp = (pick(64, 128, 16, 24), pick(64, 32, 80, 128), pick(16, 32, 64))
        schedule, cluster = pick("pipelined", "cooperative", "pingpong"), pick((1, 1), (2, 1), (1, 2), (2, 2))
        counts = pick((1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2))
    elif opcode_of(arch) == "tcgen05.mma":
        warp, counts = (32, pick(16, 32, 48, 64), pick(16, 32, 64)), (4, pick(1, 2), 1)
        schedule, cluster = pick(("cooperative", (1, 1)), ("cooperative", (2, 2)), ("paired", (2, 1)))
        if draw(st.booleans()):
            warp, counts, cluster = ((n, m, *k) for m, n, *k in (warp, counts, cluster))
    else:
        warp = (pick(16, 32, 64, 8), pick(16, 32, 48, 64), pick(16, 32))
        schedule = "pipelined" if arch == "sm_80" else pick("cooperative", "pipelined")
        cluster, counts = (1, 1), (pick(1, 2), pick(1, 2, 3), pick(1, 2))
    mode, split = pick(
        ("serial", 1),
        ("serial", 2),
        ("serial", 7),
        ("parallel", 3),
        ("stream", 1),
        ("cluster" if arch == "sm_90a" and schedule != "pingpong" and counts[2] == 1 else "serial", 2),
    )
    return MatmulParams(
        cta_tile=tuple(side * count for side, count in zip(warp, counts, strict=True)),
        warp_tile=warp,
        stages=draw(st.integers(1, 5)),
        cluster=cluster,
        schedule=schedule,
        persistent=schedule == "pingpong" or mode == "stream" or (mode != "cluster" and draw(st.booleans())),
        raster=draw(st.integers(1, 5)),
        split_k=split,
        split_k_mode=mode,
        smem_epilogue=draw(st.booleans()),
    )


@pytest.mark.parametrize("arch", dict.fromkeys([*ARCHS, runnable("sm_100a"), runnable("sm_120")]))
@settings(max_examples=12)
@given(data=st.data())
def test_random_sizes_layouts_and_parameters(device, arch, data):
    params = data.draw(parameters(arch))
    sizes = data.draw(st.tuples(*[st.integers(2, 260)] * 3))
    orders = data.draw(st.tuples(*[st.sampled_from([(0, 1), (1, 0)])] * 2))
    try:
        check(
            params,
            device,
            arch,
            sizes,
            orders,
            data.draw(st.sampled_from([BF16, F16])),
            data.draw(st.integers(0, 9)),
        )
    except ScheduleError as refusal:
        assume(
            not any(
                word in str(refusal) for word in ("registers a thread", "multiple of", "threads, and", "KiB")
            )
        )
        raise


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("split", [{"split_k": 4}, {"split_k_mode": "stream"}], ids=str)
def test_shared_tiles_give_the_same_bits_in_any_order(device, arch, split):
    inputs = normal((64, 1024)), normal((256, 1024)), normal((256,), np.float32)
    program = layer.compile(*inputs, device=device, arch=arch, params=tile(64, 64, **split))
    results = []
    for seed in range(3):
        with observe(seed=seed):
            results.append(program(*inputs).tobytes())
    assert len(set(results)) == 1


def test_a_plain_matmul_is_short_and_clean():
    spec = TensorSpec((4096, 4096), DataType.BFloat16)
    (kernel,) = tilefuse.jit(lambda a, b: a @ b.T).compile(spec, spec, device="sim").kernels
    assert len(kernel.cuda_code.splitlines()) < 500
    assert "#include" not in kernel.cuda_code
    assert_compiles_cleanly(kernel)


@pytest.mark.parametrize(
    ("arch", "params", "message"),
    [
        (
            "sm_90a",
            tile(128, 256, stages=5),
            r"5 stages of a 128x256x64 tile need 240 KiB.*has 227\. Use stages=4",
        ),
        ("sm_86", tile(128, 128, stages=4), r"sm_86 has 99\. Use stages=2"),
        ("sm_90a", tile(256, 256, schedule="pingpong"), r"registers a thread.*Use a smaller cta_tile"),
        ("sm_90a", tile(128, 128, warp_tile=(64, 48, 64)), r"does not divide"),
        ("sm_90a", tile(100, 100), r"multiple of 64"),
        ("sm_90a", tile(64, 64, warp_tile=(64, 64, 32), split_k_mode="cluster"), "cannot follow slice-K"),
        ("sm_90a", tile(128, 128, 24), r"multiple of the instruction's 16"),
        ("sm_90a", tile(256, 192, 128, stages=4), r"KiB of shared memory"),
        ("sm_90a", MatmulParams(cluster=(4, 4)), r"16 blocks, and the limit is 8"),
        ("sm_90a", tile(128, 72, cluster=(2, 1)), r"cannot share out a tile side of 72"),
        ("sm_90a", MatmulParams(schedule="pingpong", persistent=False), r"Use persistent=True"),
        ("sm_90a", MatmulParams(split_k_mode="stream", split_k=2), r"Leave out split_k=2"),
        ("sm_80", MatmulParams(split_k_mode="cluster", split_k=2), r"needs wgmma on sm_90a"),
        ("sm_80", MatmulParams(schedule="cooperative"), r"needs sm_90a.*'pipelined'"),
        ("sm_80", MatmulParams(cluster=(2, 1)), r"needs sm_90a.*cluster=\(1, 1\)"),
    ],
)
def test_parameters_that_cannot_work(arch, params, message):
    x = TensorSpec((512, 512), DataType.Half)
    with pytest.raises(ScheduleError, match=message):
        layer.compile(x, x, TensorSpec((512,), DataType.Half), device="sim", arch=arch, params=params)


@pytest.mark.parametrize(
    "wrong",
    [{"stages": 0}, {"stages": 2.5}, {"cta_tile": (128, 128)}, {"cluster": 2}, {"schedule": "fast"}],
    ids=str,
)
def test_malformed_parameters(wrong):
    with pytest.raises(ScheduleError, match=rf"MatmulParams\({next(iter(wrong))}=.*is not valid. Give"):
        MatmulParams(**wrong)
