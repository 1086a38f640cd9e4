"""Exports through DLPack that a call must refuse."""

import ctypes

import numpy as np
import pytest

import tilefuse
from tilefuse import InputError

VERSION_WORD, FLAGS_WORD = 0, 6  # the 32-bit words of a DLManagedTensorVersioned
IS_COPIED = 2

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exporter:
    """Exports an array, or a copy of it, under any major version."""

    def __init__(self, array, *, copies=False, major=1):
        self.array, self.copies, self.major = array, copies, major

    def __dlpack__(self, **options):
        capsule = (self.array.copy() if self.copies else self.array).__dlpack__(**options)
        words = (ctypes.c_uint32 * 8).from_address(capsule_pointer(capsule, b"dltensor_versioned"))
        words[VERSION_WORD] = self.major
        words[FLAGS_WORD] |= IS_COPIED * self.copies
        return capsule

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.fixture
def ones(device):
    library = np if device == "sim" else pytest.importorskip("cupy")
    return lambda: library.ones(8, np.float32)


def test_a_copy_is_read_but_never_written(device, ones):
    double, out = tilefuse.jit(lambda x: x * 2, device=device), ones()
    double(Exporter(ones(), copies=True), out=Exporter(out))
    assert out.tolist() == [2] * 8
    with pytest.raises(InputError, match="out exports a copy of itself"):
        double(Exporter(ones(), copies=True), out=Exporter(out, copies=True))


def test_a_newer_major_version_is_refused(device, ones):
    double = tilefuse.jit(lambda x: x * 2, device=device)
    double(Exporter(ones()))
    with pytest.raises(InputError, match=r"x was exported as DLPack 2\.\d+, and tilefuse reads version 1"):
        double(Exporter(ones(), major=2))
