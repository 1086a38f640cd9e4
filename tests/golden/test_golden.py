"""The plans and the CUDA of a few fusions are those on record. `make golden` records them again."""

import pytest
from golden import cases, record


@pytest.mark.parametrize("name", cases.GOLDEN)
def test_a_fusion_compiles_to_what_is_on_record(name):
    programs = cases.compiled(*cases.GOLDEN[name], arch="sm_90a")
    assert record.recording(programs) == (record.FOLDER / f"{name}.cu").read_text()
