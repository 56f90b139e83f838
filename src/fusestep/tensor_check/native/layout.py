"""What the loop and its caller agree on."""

from __future__ import annotations

from dataclasses import dataclass

#: The words of the context: five arrays with a word for each tensor, one with a word for each parameter,
#: four Python objects, the two counts, and what torch stores in place of a missing gradient. Then comes the class
#: of a wrapper, or null, and the words of its objects that hold the tensor to look at and its placement.
#: The tensors are the gradients, the parameters, then the state.
#: A gradient's object is its parameter, or null if only Python may read that parameter's ``grad``.
ADDRESSES, FINGERPRINTS, DIGESTS, PLACEMENTS, OBJECTS, STATE_DICTS = range(6)
PYTHON_NONE, TENSOR_CLASS, PARAMETER_CLASS, DICT_CLASS, PARAM_COUNT, TENSOR_COUNT, UNDEFINED_TENSOR = range(6, 13)
DTENSOR_CLASS, LOCAL_TENSOR_WORD, PLACEMENT_WORD = range(13, 16)


@dataclass(frozen=True)
class Offsets:
    """Where things are in this build of Python and torch, in bytes."""

    #: In a Python object: its type. In a Python tensor: the pointer to its C++ object.
    type: int
    handle: int
    #: In that object: the first field (the pointer to its storage) and the last (its dispatch keys).
    storage: int
    dispatch_keys: int
    #: In the storage: the address of the data, and, further on, its size.
    data_ptr: int
    nbytes: int
    #: In a tensor's C++ object: its autograd record. In that: its gradient.
    autograd_meta: int
    grad: int
    #: In a tensor's C++ object: its Python object.
    pyobject: int
