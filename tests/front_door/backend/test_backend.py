"""What `torch.compile` gets from the backend, whatever the model."""

import copy
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from backend_harness import backend, compiled, kernels, left, place, torch, with_gradients
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tilefuse
from tilefuse import InputError
from tilefuse.backend import cleanup, partition, support, values
from tilefuse.scheduler.planner import Planner

F, close = torch.nn.functional, torch.testing.assert_close
ROOT = Path(__file__).parents[3]


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(shape, device=place(device), **options)


def test_the_entry_point_is_all_that_a_user_needs(tmp_path):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (metadata := tmp_path / "tilefuse-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: tilefuse\nVersion: 0\n")
    target = declared["torch_dynamo_backends"]["tilefuse"]
    (metadata / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ntilefuse = {target}\n")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import torch
f = torch.compile(lambda x: x * 2 + 1, backend="tilefuse", options={{"device": "sim"}})
print(f(torch.arange(3)).tolist(), "tilefuse.runtime.simulator" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "[1, 3, 5] True\n", done.stderr


def test_the_report_says_what_was_left_and_why(device, randn):
    def function(x):
        return torch.poisson(torch.lgamma(x + 1).exp()) + 1

    fast, report = compiled(function, device)
    assert "call the model" in str(report)
    fast(randn(1, 2, 8, 8).abs())
    assert left(report) == {"lgamma": "tilefuse has no such op", "poisson": "it draws random numbers"}
    assert "took 3 of 5 ops, in 3 region(s) and 3 kernel(s)\n  took 2 add, 1 exp\n" in str(report)


def test_an_overload_with_other_arguments_is_left_with_the_cause():
    trace = make_fx(lambda x: torch.addmm(x, x, x, out_dtype=torch.float32), tracing_mode="fake")
    (node,) = trace(torch.ones(4, 4).half()).graph.find_nodes(
        op="call_function", target=torch.ops.aten.addmm.dtype
    )
    assert "addmm() takes 3 positional arguments" in support.obstacle(node, "cpu")


def test_a_gradient_with_its_output_s_strides_is_not_copied(device, randn):
    images = [randn(2, 4, 3, 3).to(memory_format=torch.channels_last).requires_grad_() for _ in range(2)]
    with torch._functorch.config.patch(guess_tangent_strides_as_outputs=False):  # PyTorch 2.11's default
        stacked = compiled(lambda *xs: torch.stack(xs), device)[0](*images)
    gradient = torch.randn_like(stacked)
    parts = torch.autograd.grad(stacked, images, gradient)
    assert not gradient.is_contiguous()
    assert [part.data_ptr() for part in parts] == [part.data_ptr() for part in gradient]


def test_results_have_the_strides_and_aliases_of_eager_mode(device, randn):
    def function(x, total):
        y = x.t() * 2
        total.add_(y.sum())
        return y, y[1:], y.t().view(-1), y.contiguous(), x[0], x.clone(), y.clone()

    x, totals = randn(4, 6), [randn().zero_(), randn().zero_()]
    got, expected = compiled(function, device)[0](x, totals[0]), function(x, totals[1])
    close((got, totals[0]), (expected, totals[1]), check_stride=True)

    def sharing(results):
        addresses = [y.untyped_storage().data_ptr() for y in (x, *results)]
        return [addresses.index(address) for address in addresses]

    assert sharing(got) == sharing(expected)


def test_a_backward_pass_that_overwrites_a_buffer_reads_it_first(device, randn):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor, following):
            ctx.save_for_backward(factor, following)
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            factor, following = ctx.saved_tensors
            scaled = g * factor
            factor.copy_(following)
            return scaled, None, None

    x, factor, following = randn(5, requires_grad=True), randn(5), randn(5)
    old = factor.clone()
    compiled(lambda *args: Scale.apply(*args), device)[0](x, factor, following).sum().backward()
    close((x.grad, factor), (old, following))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_nothing_is_recomputed_from_an_input_that_was_overwritten(needs_gradient, device, randn):
    def step(x, average):
        y = x * (average + 1).exp()
        average.add_(x if needs_gradient else x.detach())
        return y

    def model(step):
        return lambda x: (step(x, average := x * 2 if needs_gradient else x.detach() * 2), average)

    x = randn(5)
    close(with_gradients(model(compiled(step, device)[0]), x), with_gradients(model(step), x))


def test_a_cpu_tensor_without_axes_joins_those_of_a_card(monkeypatch):
    with FakeTensorMode():
        graph = make_fx(torch.mul)(torch.empty(3, device="cuda"), torch.empty(())).graph
    assert support.obstacle(graph.output_node().all_input_nodes[0], "cuda") is None

    monkeypatch.setattr(partition, "is_host_scalar", lambda node, _: values.is_host_scalar(node, "cuda"))
    fast, report = compiled(lambda x, scale: x * scale, "sim")
    for scale in (0.3, -2.0):  # as a tensor, it makes the product float64
        inputs = torch.arange(3), torch.tensor(scale, dtype=torch.float64)
        close(fast(*inputs), torch.mul(*inputs), rtol=1e-15, atol=0)
    assert "in1[" not in report.graphs[0].programs[0].kernels[0].cuda_code


def test_a_number_that_is_assigned_leaves_no_work_on_the_cpu():
    def function(x):
        return torch.ops.aten.fill.Tensor(x, torch.tensor(7.0))

    with FakeTensorMode(allow_non_fake_inputs=True):
        module = make_fx(function)(torch.empty(3, device="cuda"))
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    assert [support.obstacle(node, "cuda") for node in calls] == ["a tensor is on the device cpu", None]
    cleanup.drop_host_copies(module, "cuda")
    assert [support.obstacle(node, "cuda") for node in module.graph.nodes if node in calls] == [None]


@pytest.mark.parametrize("is_training", [False, True])
def test_a_maximum_in_16_bits_equals_one_of_its_elements(is_training, device, randn):
    def function(x):
        y = (x * 1.37).abs()
        return y / y.amax(0) if is_training else y == y.amax(0)

    x, fast = randn(8 if is_training else 3000, 8).bfloat16(), compiled(function, device)[0]
    if is_training:
        close(with_gradients(fast, x), with_gradients(function, x), atol=0.03, rtol=0.02)
    else:
        close(fast(x), function(x))


def test_a_gradient_does_not_depend_on_the_sizes_that_came_first(device, randn):
    def function(x, w):
        return torch.nn.functional.layer_norm(x * x.sigmoid(), x.shape[-1:]) @ w.T

    usual, other = (
        [randn(rows, k).bfloat16() for rows in (m, n)] for m, k, n in ((40, 56, 24), (300, 4, 130))
    )
    found = []
    for calls in ([usual], [other, usual]):
        torch.compiler.reset()
        fast = torch.compile(function, backend="tilefuse", options={"device": device}, dynamic=True)
        found.append([with_gradients(fast, *inputs) for inputs in calls][-1])
    close(*found, atol=0, rtol=0)


def test_the_gradient_of_a_sharp_logsumexp_is_eager_modes(device, randn):
    def function(x, scale):
        return (x * scale).logsumexp(1)

    x, scale = randn(16, 8).bfloat16(), (randn(1) + 100).bfloat16()
    got, wanted = (with_gradients(f, x, scale) for f in (compiled(function, device)[0], function))
    close(got[:2], wanted[:2], atol=0.05, rtol=0.02)


def test_a_bound_in_float32_ties_with_16_bit_values(device):
    def function(x, top):
        return x.clamp(max=top), torch.minimum(x, top), x >= top

    x, top = torch.tensor([0.05, 0.1, 0.3]).to(place(device)).bfloat16(), torch.tensor(0.1).to(place(device))
    got, wanted = (with_gradients(f, x, top) for f in (compiled(function, device)[0], function))
    close(got, wanted, atol=0.02, rtol=0)


@pytest.mark.parametrize("after", [torch.sgn, torch._neg_view, lambda y: (y * 1j).conj().imag])
def test_a_gradient_may_be_a_lazy_zero_or_negation(after, device, randn):
    def function(x):
        return (x @ x).tanh()

    x, fast = randn(4, 4), compiled(function, device)[0]
    close(with_gradients(lambda x: after(fast(x)), x), with_gradients(lambda x: after(function(x)), x))


def test_comparisons_see_the_values_of_eager_mode(device, randn):
    def function(x):
        y = x * 1000
        return y.nan_to_num(), y.isfinite(), x + 0.01 > 100, F.hardtanh(x, -0.1, 0.1) == 0.1

    x = torch.tensor([100, 1, -100], dtype=torch.half, device=place(device))
    close(compiled(function, device)[0](x), function(x), atol=0, rtol=0)


def test_saved_logits_agree_with_their_saved_maximum(device, randn):
    def function(x, w):
        return F.log_softmax((x @ w).float(), -1)[:, 0].sum()

    x, w = (randn(8, 16) * 3000).bfloat16(), randn(16, 24).bfloat16()
    got, wanted = (with_gradients(f, x, w) for f in (compiled(function, device)[0], function))
    close(got, wanted, atol=0.05, rtol=0.02)


def asserting(x, index, *message):
    torch._assert_async((index < 4).all(), *message)
    return x * 2


@pytest.mark.parametrize(
    "name, function",
    [
        ("nll_loss", lambda x, i: F.cross_entropy(x, i)),
        ("embedding", lambda x, i: F.embedding(i, x)),
        ("index", lambda x, i: x[:, i]),
        ("scatter", lambda x, i: x.scatter(1, i[:, None], 1.0)),
        ("index_put", lambda x, i: x.index_put((i,), x, accumulate=True)),
        ("_assert_async", lambda x, i: asserting(x, i, "too large")),
        ("_assert_async", asserting),
        ("binary_cross_entropy", lambda x, i: F.binary_cross_entropy(i / 3.5, x[0].sigmoid())),
        ("binary_cross_entropy", lambda x, i: F.binary_cross_entropy(x[0].sigmoid(), i / 3)),
    ],
)
def test_an_index_out_of_range_fails_with_the_op_and_the_line(name, function):
    (fast, report), x = compiled(function, "sim"), torch.randn(4, 4, requires_grad=True)
    good = torch.tensor([0, 3, 1, 2])
    torch.testing.assert_close(fast(x, good), function(x, good))
    assert not left(report)
    with pytest.raises(InputError, match=rf"test_backend.py:\d+: {name}: "):
        fast(x, good + 1)


def test_a_scatter_may_leave_out_rows_at_a_later_size(device, randn):
    def function(x, new):
        index = new.abs().long() % 5
        return x.scatter(1, index, new), x.scatter(1, index, 1.0)

    fast, report = compiled(function, device)
    for rows, given in ((4, 3), (6, 6), (7, 4)):
        x, new = randn(rows, 5), randn(given, 1) * 9
        close(fast(x, new), function(x, new))
    assert not left(report)


def test_integers_are_divided_in_the_default_dtype(device, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    x = torch.arange(3, device=place(device))
    close(compiled(lambda x: x / 3, device)[0](x), x / 3, rtol=1e-15, atol=0)


@pytest.mark.parametrize("dtype, number", [(torch.float64, 2**24 + 1), (torch.bfloat16, 256)])
def test_integers_are_compared_in_the_default_dtype(dtype, number, device, request):
    def function(x):
        return x == float(number), x > float(number), x == number

    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    x = torch.arange(number - 1, number + 2, device=place(device))
    close(compiled(function, device)[0](x), function(x))


def test_dynamic_sizes_may_shape_a_window(device, randn):
    def function(x, w):
        y = F.conv1d(x, w, stride=w.shape[2], groups=x.shape[1])
        return F.adaptive_avg_pool1d(y, x.shape[0])

    fast, report = compiled(lambda *args: function(*args), device, dynamic=True)
    for inputs in (randn(2, 5, 12), randn(5, 1, 3)), (randn(2, 3, 20), randn(3, 1, 4)):
        close(fast(*inputs), function(*inputs))
    assert not left(report)


def test_a_pool_saves_narrow_indices(device, randn):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype) or x, lambda x: x):
        compiled(lambda x: F.max_pool2d(x, 2), device)[0](randn(1, 2, 4, 4, requires_grad=True))
    assert torch.int16 in saved and torch.int64 not in saved


def test_interpolation_is_not_traced_as_gathers(device, randn):
    def function(x):
        return F.interpolate(x, scale_factor=(2, 3)), F.interpolate(x, (5, 4), mode="bilinear")

    x = randn(2, 3, 2, 3).to(memory_format=torch.channels_last)
    fast, report = compiled(function, device)
    got, expected = with_gradients(fast, x), with_gradients(function, x)
    close(got, expected, check_stride=True)
    assert not left(report)
    fast, report = compiled(lambda x: F.interpolate(x, scale_factor=2), device, dynamic=True)
    close(fast(x), F.interpolate(x, scale_factor=2))
    assert not left(report)


@pytest.mark.parametrize("dynamic", [False, True])
def test_interpolation_chooses_the_pixels_that_eager_mode_does(dynamic, device, randn):
    def function(x):
        return (
            F.interpolate(x, scale_factor=1.2),
            F.interpolate(x, scale_factor=(1.2, 1.7), mode="bilinear"),
            F.interpolate(x[0], scale_factor=41),
            torch.ops.aten.upsample_nearest2d(x, None, [1.2, 1.2]),
        )

    fast, _ = compiled(function, device, dynamic=dynamic)
    for x in [randn(1, 3, 2, 2), randn(1, 3, 7, 7)][: 1 + dynamic]:
        close(with_gradients(fast, x), with_gradients(function, x))


def test_the_report_lists_the_ops_inside_higher_order_ops(device, randn):
    def function(x):
        return torch.utils.checkpoint.checkpoint(lambda x: F.dropout(x).cos(), x, use_reentrant=False)

    fast, report = compiled(function, device)
    with torch._inductor.config.patch(fallback_random=True):
        with_gradients(fast, randn(4, 4))
    assert [[*graph.left] for graph in report.graphs] == [
        [("aten.native_dropout", "it draws random numbers")]
    ] * 2
    fast, report = compiled(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: -x, [x]), device)
    fast(randn(4))
    assert left(report).items() >= {"sin": "it is inside cond", "neg": "it is inside cond"}.items()


def test_a_size_that_pytorch_needs_does_not_end_a_region(device, randn):
    def block():
        return torch.nn.Conv2d(4, 4, 2, 2), torch.nn.BatchNorm2d(4), torch.nn.ReLU()

    model = torch.nn.Sequential(*block(), *block()).to(place(device))
    eager = copy.deepcopy(model)
    fast, report = compiled(model, device, dynamic=True)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for x in (randn(3, 4, 9, 9), randn(5, 4, 13, 13)):
            close(fast(x), eager(x))
    close(model.state_dict(), eager.state_dict())
    assert [len(graph.regions) for graph in report.graphs] == [1]


def test_one_graph_serves_every_batch_and_length(device, randn):
    def function(x, w, positions):
        batch, length, _ = x.shape
        y = F.linear(x + positions[:length], w).view(batch, length, 2, -1).transpose(1, 2)
        return y.cumsum(2).transpose(1, 2).reshape(batch * length, -1) / length + torch.arange(8).to(x)

    fast, report = compiled(lambda *args: function(*args), device, dynamic=True)
    w, positions = randn(8, 6), randn(16, 6)
    for batch, length in (3, 5), (2, 9), (7, 7):
        inputs = randn(batch, length, 6), w, positions
        close(with_gradients(fast, *inputs), with_gradients(function, *inputs), atol=1e-4, rtol=1e-4)
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    assert all(graph.taken["aten.mm"] for graph in report.graphs)


def test_sizes_that_depend_on_data_stay_with_pytorch(device, randn):
    def function(x):
        return (x * 2)[x > 0].exp().sum() * 3

    x = randn(20)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast, report = compiled(function, device)
        close(fast(x), function(x))
    assert left(report)["exp"] == "a size depends on data"


def test_autocast_reaches_the_tensor_cores(device, randn):
    def function(x, w):
        with torch.autocast(place(device), torch.bfloat16):
            return F.linear(x, w).relu()

    inputs = randn(16, 32), randn(24, 32)
    fast, report = compiled(function, device)
    close(with_gradients(fast, *inputs), with_gradients(function, *inputs), atol=0.05, rtol=0.02)
    assert sum("gemm_bf16" in name for name in kernels(report)) == 3
    assert not left(report)


def test_equal_layers_share_their_kernels(device, randn):
    def function(x):
        for factor in (2, 2, 2.0):
            x = (x * factor).kthvalue(1, 1, keepdim=True).values
        return x

    fast, report = compiled(function, device)
    x = randn(5, 1).mul(9).long()
    close(fast(x), function(x))
    first, second, third = (program.kernels[0].cuda_code for program in report.graphs[0].programs)
    assert first is second and first != third


def test_cuts_and_pages_lead_back_to_the_models_lines(device, randn):
    layer = torch.nn.Linear(8, 8).to(place(device))

    def function(x):
        hidden = layer(x).sigmoid()
        return layer(hidden)

    fast, report = compiled(function, device, fuse="never")
    fast(randn(4, 8)).sum().backward()
    first = function.__code__.co_firstlineno
    lines = {f"test_backend.py:{first + n}" for n in (1, 2)}
    for graph in report.graphs:
        (program,) = graph.programs
        named = set(re.findall(r"\w+\.py:\d+", program.explain()))
        assert named and named <= lines
        assert "hidden = layer(x).sigmoid()" in program.view()._repr_html_()


def test_a_folded_batch_norm_follows_its_parameters(device, randn):
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8)).to(place(device)).eval()
    fast, x = compiled(model, device)[0], randn(2, 8, 3, 3)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(2):
            close(fast(x), model(x))
            model[1].running_mean.data += 1
            model[0].weight.data *= 2


def test_tensors_on_the_host_are_left_to_pytorch_with_a_warning():
    torch.compiler.reset()
    report = backend.Report()
    with pytest.warns(UserWarning, match="on the CPU.*'sim'"):
        y = torch.compile(lambda x: x + 1, backend=backend.compile_graph, options={"report": report})(
            torch.ones(2)
        )
    assert y.tolist() == [2, 2] and left(report) == {"add": "a tensor is on the device cpu"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "fast"}, "mode='fast' is unknown. Use one of 'default'"),
        ({"options": {"devise": "sim"}}, "'devise' is not an option of the backend. Use device"),
        ({"options": {"device": "cpu"}}, "Use 'cuda', 'cuda:N' or 'sim'"),
        ({"options": {"cuda_graphs": "no"}}, "must be True or False"),
        ({"options": {"report": True}}, "Pass a tilefuse.backend.Report"),
    ],
)
def test_wrong_options_are_named(arguments, message):
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="tilefuse", **arguments)(torch.ones(2))


def test_a_fault_of_the_compiler_gets_a_reproducer_and_a_second_try(monkeypatch):
    plan, broken = Planner.plan, {"auto"}

    def faulty(planner, *args):
        if planner._options.fuse in broken:
            raise tilefuse.ScheduleError("no room")
        return plan(planner, *args)

    monkeypatch.setattr(Planner, "plan", faulty)
    x = torch.rand(13)
    with pytest.warns(RuntimeWarning, match=r"compiled again.*no room") as caught:
        close(compiled(lambda x: x.atan(), "sim")[0](x), x.atan())
    text = str(caught.pop(RuntimeWarning).message).partition("repeat it:")[2]
    close(tilefuse.parse(text).execute([x], device="sim", fuse="never"), [x.atan()])
    broken.add("never")
    with pytest.warns(RuntimeWarning), pytest.raises(tilefuse.Error, match=r"bug in tilefuse.*no room"):
        compiled(lambda x: x.asin(), "sim")[0](x)


def mlp():
    layers = torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.LayerNorm(128), torch.nn.Linear(128, 8)
    return torch.nn.Sequential(*layers).cuda()


@pytest.mark.gpu
def test_a_compiled_model_can_be_captured():
    model, x = mlp(), torch.randn(32, 64, device="cuda")
    fast, graph = compiled(model, "cuda")[0], torch.cuda.CUDAGraph()
    with torch.no_grad():
        fast(x)
        with torch.cuda.graph(graph):
            y = fast(x)
        x.normal_()
        graph.replay()
        close(y, model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("is_training", [False, True])
def test_reduce_overhead_replays_cuda_graphs(is_training, monkeypatch):
    torch.compiler.reset()
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model = mlp()
    fast = torch.compile(model, backend="tilefuse", mode="reduce-overhead")

    def step(variant, x):
        model.zero_grad()
        with torch.set_grad_enabled(is_training):
            y = variant(x)
        if is_training:
            y.square().mean().backward()
        return [t.detach().clone() for t in (y, *(p.grad for p in model.parameters() if is_training))]

    for batch in (32, 32, 32, 48, 48, 48, 16, 16, 16, 48):
        replays.clear()
        x = torch.randn(batch, 64, device="cuda")
        close(step(fast, x), step(model, x), atol=1e-4, rtol=1e-4)
        model[0].weight.data.mul_(1.1)
    assert len(replays) == 1 + is_training


@pytest.mark.parametrize("is_returned", [False, True])
def test_odd_rows_are_padded_only_where_pytorch_does_not_see_them(is_returned, device, randn):
    def function(x, w):
        logits = x @ w.t()
        loss = F.cross_entropy(logits.view(2, 2, -1).float().view(4, -1), torch.arange(4, device=x.device))
        return (loss, logits) if is_returned else loss

    inputs, saved = (randn(4, 8).half(), randn(513, 8).half()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        got = with_gradients(compiled(function, device)[0], *inputs)
    close(got, with_gradients(function, *inputs), atol=0.02, rtol=0.01)
    assert {x.stride(0) for x in saved if x.shape == (4, 513)} == {513 if is_returned else 576}


@pytest.mark.gpu
def test_max_autotune_tunes_and_replays():
    torch.compiler.reset()
    layer = torch.nn.Linear(256, 256).cuda().half()
    fast = torch.compile(lambda x: layer(x).relu() / x.shape[0], backend="tilefuse", mode="max-autotune")
    with torch.inference_mode():
        for batch in (64, 64, 64, 72, 72, 72):
            x = torch.randn(batch, 256, device="cuda").half()
            close(fast(x), layer(x).relu() / batch, atol=1e-4, rtol=1e-2)


def test_convolutions_follow_cudnns_switch_for_tf32_when_it_changes(device):
    x, w = (torch.randn(shape).to(place(device)) for shape in [(1, 32, 6, 6), (32, 32, 3, 3)])
    fast, _ = compiled(lambda x, w: torch.conv2d(x, w), device)
    errors = []
    for is_allowed in (True, False, True):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=is_allowed):
            errors.append((fast(x, w) - torch.conv2d(x.double(), w.double())).abs().max() > 1e-3)
    assert errors == [True, False, True]
