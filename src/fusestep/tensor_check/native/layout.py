"""The memory layouts that the native scan and its Python caller must agree on.

The *context* is an array of 64-bit words that ``Scanner`` fills and passes to the scan. The constants here index it.
"""

from __future__ import annotations

from dataclasses import dataclass

# Pointers to five arrays. The first four have a word for each tensor, in the order of ``TensorOrder``:
#   ADDRESSES, FINGERPRINTS, PLACEMENTS: the results, which ``Scanner`` describes.
#   OBJECTS: the Python object. For a gradient it is the parameter, or null if only Python may read its ``grad``.
# STATE_DICTS has ``optimizer.state[param]`` for each parameter.
ADDRESSES, FINGERPRINTS, PLACEMENTS, OBJECTS, STATE_DICTS = range(5)
# Four Python objects, two counts, and the ``TensorImpl`` that torch stores in place of a missing gradient.
PYTHON_NONE, TENSOR_CLASS, PARAMETER_CLASS, DICT_CLASS, PARAM_COUNT, TENSOR_COUNT, UNDEFINED_TENSOR = range(5, 12)
# The ``DTensor`` class, or null if no parameter is one. Then the words of an instance that hold its shard and its spec.
DTENSOR_CLASS, LOCAL_TENSOR_WORD, PLACEMENT_WORD = range(12, 15)


@dataclass(frozen=True)
class Offsets:
    """The byte offsets of the fields that the scan reads, in this build of Python and torch."""

    #: In any Python object: its type.
    type: int
    #: In a Python tensor: the pointer to its ``TensorImpl``. The getters take the address of this field as a *handle*.
    handle: int
    #: In a ``TensorImpl``: the pointer to its ``StorageImpl``, and its dispatch keys.
    storage: int
    dispatch_keys: int
    #: In a ``TensorImpl``: the pointer to its ``AutogradMeta``.
    autograd_meta: int
    #: In an ``AutogradMeta``: the pointer to the gradient's ``TensorImpl``.
    grad: int
    #: In a ``TensorImpl``: the pointer to its Python object.
    pyobject: int
