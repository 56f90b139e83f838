"""The memory layouts that the native scan and its Python caller must agree on.

The *context* is an array of 64-bit words that ``Scanner`` fills and passes to the scan. The constants here index it.
"""

from __future__ import annotations

from dataclasses import dataclass

# Pointers to six arrays. The first five have a word for each tensor, in the order of ``TensorOrder``:
#   ADDRESSES, FINGERPRINTS, PLACEMENTS: the results, which ``Scanner`` describes.
#   DIGESTS: a hash of the tensor's C++ objects at the last scan, or 0 if the getters must be called again.
#   OBJECTS: the Python object. For a gradient it is the parameter, or null if only Python may read its ``grad``.
# STATE_DICTS has ``optimizer.state[param]`` for each parameter.
ADDRESSES, FINGERPRINTS, DIGESTS, PLACEMENTS, OBJECTS, STATE_DICTS = range(6)
# Four Python objects, two counts, and the ``TensorImpl`` that torch stores in place of a missing gradient.
PYTHON_NONE, TENSOR_CLASS, PARAMETER_CLASS, DICT_CLASS, PARAM_COUNT, TENSOR_COUNT, UNDEFINED_TENSOR = range(6, 13)
# The ``DTensor`` class, or null if no parameter is one. Then the words of an instance that hold its shard and its spec.
DTENSOR_CLASS, LOCAL_TENSOR_WORD, PLACEMENT_WORD = range(13, 16)


@dataclass(frozen=True)
class Offsets:
    """The byte offsets of the fields that the scan reads, in this build of Python and torch."""

    #: In any Python object: its type.
    type: int
    #: In a Python tensor: the pointer to its ``TensorImpl``. The getters take the address of this field as a *handle*.
    handle: int
    #: In a ``TensorImpl``: the pointer to its ``StorageImpl``, and its dispatch keys. The digest covers both, and all
    #: that lies between them.
    storage: int
    dispatch_keys: int
    #: In a ``StorageImpl``: the address of the data, and, further on, its size. The digest covers this range too.
    data_ptr: int
    nbytes: int
    #: In a ``TensorImpl``: the pointer to its ``AutogradMeta``.
    autograd_meta: int
    #: In an ``AutogradMeta``: the pointer to the gradient's ``TensorImpl``.
    grad: int
    #: In a ``TensorImpl``: the pointer to its Python object.
    pyobject: int
