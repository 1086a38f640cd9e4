"""Models that others wrote, against eager PyTorch: tiny on the simulator, and at full size on a card."""

import copy
import importlib
import sys

import pytest
from backend_harness import compiled, left, place, require, torch

with pytest.MonkeyPatch.context() as patch:
    patch.setitem(
        sys.modules, "kernels", None
    )  # it would take tests/support/kernels.py for a package of that name
    require("transformers")
    require("transformers.modeling_utils")
model_zoo = importlib.import_module("benchmarks.model_zoo")


def build(name, device):
    with torch.device(place(device)):
        return model_zoo.build(name, tiny=device == "sim")


def run(model, inputs, dtype):
    """The logits and the loss, and for a model that trains, its gradients and buffers."""
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    with torch.set_grad_enabled(model.training):
        results = model(**inputs)
    found = {"logits": results.logits, "loss": results.loss}
    if model.training:
        results.loss.backward()
        found |= {
            name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        found |= dict(model.named_buffers())
    return {name.removeprefix("_orig_mod."): x.detach().double() for name, x in found.items()}


def check(model, inputs, device, dtype):
    """Each result is about as near to float64's as eager's own is."""
    model = model.to(dtype)
    wide = copy.deepcopy(model).double()
    if hasattr(wide, "config"):
        wide.config._experts_implementation = "eager"  # the grouped product has no float64
    exact = run(wide, inputs, torch.float64)
    eager = run(copy.deepcopy(model), inputs, dtype)
    fast, report = compiled(model, device)
    got = run(fast, inputs, dtype)
    assert got.keys() == exact.keys()
    for name, value in exact.items():
        allowed = 3 * (eager[name] - value).norm() + 4 * torch.finfo(dtype).eps * value.norm()
        assert (got[name] - value).norm() <= allowed + 1e-7, name
    assert not left(report), str(report)
    return report


@pytest.mark.parametrize("name", model_zoo.MODELS)
def test_outputs_and_gradients(name, device):
    model, inputs = build(name, device)
    # In 16 bits, a deep network of batch norms has no digits left to compare.
    dtype = torch.float32 if name == "resnet" else torch.bfloat16
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        report = check(model.train(), inputs, device, dtype)
    kinds = [graph.kind for graph in report.graphs]
    # In some versions of `transformers`, Whisper branches on a random number, which breaks its graph.
    assert kinds == ["forward", "backward"] or (name == "whisper" and "backward" in kinds)
    assert all(graph.programs for graph in report.graphs)


@pytest.mark.gpu
def test_dropout_everywhere_leaves_one_region_in_each_pass():
    model, inputs = build("t5", "cuda")
    model.config.dropout_rate = 0.1
    fast, report = compiled(type(model)(model.config).to("cuda", torch.bfloat16), "cuda")
    assert all(x.isfinite().all() for x in run(fast, inputs, torch.bfloat16).values())
    assert not left(report) and [len(graph.regions) for graph in report.graphs] == [1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "bert", "vit", "llama"])
def test_inference(name):
    model, inputs = build(name, "cuda")
    check(model.eval(), inputs, "cuda", torch.bfloat16)


def test_batch_norm_is_folded_into_the_convolutions(device):
    model, inputs = build("resnet", device)
    inputs["pixel_values"] = inputs["pixel_values"].to(memory_format=torch.channels_last)
    report = check(model.eval().to(memory_format=torch.channels_last), inputs, device, torch.bfloat16)
    assert not left(report)
    programs = report.graphs[0].programs
    scaling = [k.name.split("_")[1] for p in programs for k in p.kernels if "rsqrt" in k.scheduled_ir]
    assert len(scaling) == sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())
    assert set(scaling) == {"conv", "gemm"}


def test_generate_with_a_static_cache_gives_eager_modes_tokens(device):
    model, inputs = build("qwen3", device)
    options = dict(max_new_tokens=4, do_sample=False, cache_implementation="static", disable_compile=True)
    prompt = inputs["input_ids"][:, :5]
    expected = model.eval().generate(prompt, use_cache=True, **options)
    model.forward, report = compiled(model.forward, device)
    assert torch.equal(model.generate(prompt, use_cache=True, **options), expected)
    assert all("attention" in name or "attention" in why for name, why in left(report).items()), str(report)
