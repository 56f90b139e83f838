"""NumPy values in the files of ``torch.save``."""

import numpy as np
import pytest
import torch
from harness import READS_OLD_PICKLES

import fusestep
from fusestep.checkpoint import formats

DTYPES = ["?", "i1", "u2", "i8", "f2", "f4", "f8", "c8", "c16", ">f4"]
GRID = np.arange(6).reshape(2, 3)


def read(path, value, zipped=True):
    torch.save({"value": value}, path, _use_new_zipfile_serialization=zipped)
    return formats.reader(path).unpickled()["value"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pt"


@pytest.mark.parametrize("zipped", [True, False][: 1 + READS_OLD_PICKLES])
def test_scalars_and_arrays_keep_their_types_and_values(zipped, path):
    values = [value for dtype in DTYPES for value in (GRID.astype(dtype), GRID.astype(dtype)[0, 1])]
    values += [np.asfortranarray(GRID), GRID[:, ::2], np.zeros((0, 2)), np.array(1.5)]
    for found, value in zip(read(path, values, zipped), values, strict=True):
        assert (type(found), found.dtype.name, found.tolist()) == (type(value), value.dtype.name, value.tolist())
        assert found.shape == value.shape


def test_strings_keys_and_dtypes_are_read(path):
    value = {np.int64(3): np.array(["cat", "é"]), np.str_("a"): (np.str_(""), np.bytes_(b"x"), np.dtype("f4"))}
    assert read(path, value) == {3: ["cat", "é"], "a": ("", b"x", "float32")}


@pytest.mark.skipif(not READS_OLD_PICKLES, reason="this torch refuses the format that the test edits")
@pytest.mark.parametrize("module", [b"numpy.core", b"numpy._core"])
def test_the_names_of_numpy_1_and_2_are_read(module, path):
    torch.save({"a": np.float32(2), "b": GRID}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core").replace(b"numpy.core", module))
    contents = formats.read(path)
    assert contents.extra == {"a": 2} and contents.objects["b"].tolist() == GRID.tolist()


def test_an_array_whose_bytes_do_not_fill_it_is_damage(path):
    class Short:
        def __reduce__(self):
            function, arguments, state = GRID.__reduce__()
            return function, arguments, (*state[:-1], state[-1][:8])

    with pytest.raises(fusestep.DamagedCheckpoint, match="reshape"):
        read(path, Short())


def test_a_list_that_contains_itself_is_refused(path):
    (loop := [GRID]).append(loop)
    with pytest.raises(fusestep.UnsupportedContent, match="contains itself"):
        read(path, loop)


def test_what_the_program_allows_is_neither_used_for_numpy_nor_changed(path):
    with torch.serialization.safe_globals([GRID.__reduce__()[0], np.ndarray, np.dtype, np.dtypes.ObjectDType]):
        before = set(torch.serialization.get_safe_globals())
        assert read(path, GRID).tolist() == GRID.tolist()
        with pytest.raises(fusestep.UnsupportedFormat, match="object dtype"):
            read(path, np.array([None]))
        assert set(torch.serialization.get_safe_globals()) == before
