"""cross_entropy gives PyTorch's values, and an error where PyTorch raises."""

import numpy as np
import pytest
from ops_harness import Trace, data, record, replay, run

import tilefuse
from tilefuse import DefinitionError, ops
from tilefuse.fusion.ir.nodes import Gather

torch = pytest.importorskip("torch")


def labels(shape, classes):
    return np.asarray(np.random.default_rng(0).integers(0, classes, shape))


@pytest.mark.parametrize("shape", [(7,), (5, 7), (1, 7), (5, 1), (3, 7, 2, 4), (0, 7)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2, "ignore_index": 0, "softcap": 1.5}])
def test_values(shape, reduction, options):
    def function(o, x, target):
        return o.cross_entropy(x, target, reduction=reduction, **options)

    dim = min(1, len(shape) - 1)
    x, target = data(*shape), labels(shape[:dim] + shape[dim + 1 :], shape[dim])
    theirs, logits = dict(options), torch.from_numpy(x)
    if cap := theirs.pop("softcap", None):
        logits = cap * torch.tanh(logits / cap)
    wanted = torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction=reduction, **theirs)
    for (result,) in (run(function, x, target), replay(record(function, [x, target]), x, target)):
        assert result.shape == wanted.shape and result.dtype == np.float32
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5)
    assert not Trace(function, [x, target]).defined_by(Gather)


def test_ignored_and_masked_targets(device):
    x = data(6, 40)
    x[0, 5:], x[1] = -np.inf, np.nan
    target = np.array([3, -100, -100, -100, -100, 39])
    losses = tilefuse.jit(lambda x, t: ops.cross_entropy(x, t, reduction="none"), device=device)(x, target)
    wanted = torch.nn.functional.cross_entropy(
        torch.tensor(x[[0, 5]]), torch.tensor([3, 39]), reduction="none"
    )
    np.testing.assert_allclose(losses, [wanted[0], 0, 0, 0, 0, wanted[1]], rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (data(5, 7), {}, "must hold class indices"),
        (labels(7, 7), {}, r"classes on axis 1, so the target must be \[5\], but it is \[7\]"),
        (labels(5, 7), {"reduction": "avg"}, "reduction must be"),
        (labels(5, 7), {"label_smoothing": 1.5}, "from 0 to 1"),
        (labels(5, 7), {"softcap": 0}, "positive and finite"),
        (labels(5, 7), {"ignore_index": 0.5}, "ignore_index must be an integer"),
    ],
)
def test_errors(target, options, message):
    with pytest.raises(DefinitionError, match=message):
        run(lambda o, x, t: o.cross_entropy(x, t, **options), data(5, 7), target)
