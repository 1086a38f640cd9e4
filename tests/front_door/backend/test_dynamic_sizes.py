import pytest
from backend_harness import compiled, torch

from tilefuse import DataType, ops
from tilefuse.fusion.ir.fingerprint import fingerprint
from tilefuse.fusion.ir.graph import Fusion
from tilefuse.fusion.ir.rewrite import copy_fusion
from tilefuse.fusion.ir.tensor import Strided
from tilefuse.fusion.ops.context import building
from tilefuse.scheduler.passes.numbering import number_names


@pytest.mark.parametrize("axis, classes", [(0, 1), (1, 2)])
def test_only_the_rows_of_a_large_tensor_part_aligned_sizes_from_others(caplog, axis, classes):
    def function(x, labels):
        return x * 5, labels + 7

    fast, _ = compiled(function, "sim")
    with caplog.at_level("DEBUG", "tilefuse"):
        for length in (17, 24, 27, 32):
            x, labels = torch.randn([length, 64] if axis == 0 else [64, length]), torch.arange(length)
            torch._dynamo.mark_dynamic(x, axis)
            torch._dynamo.mark_dynamic(labels, 0)
            torch.testing.assert_close(fast(x, labels), function(x, labels))
    assert caplog.text.count("region: planning") + caplog.text.count("loaded a plan") == classes


def test_numbering_renames_a_size_that_is_known_to_be_aligned():
    """The second kernel of a long reduction is planned from a fusion with such sizes."""
    fusion = Fusion()
    size = fusion.sizes.symbol("length", 16)
    with building(fusion):
        x = fusion.add_input("x", (size,), DataType.Float, Strided.dense((size,)))
        fusion.add_output(ops.neg(x), Strided.dense((size,)), "out")
    aligned = copy_fusion(fusion, {size: size.refined(divisor=8)})
    copy, variables = number_names(aligned, fingerprint(aligned))
    assert (
        fingerprint(copy).variables == variables and fingerprint(copy).digest == fingerprint(aligned).digest
    )
