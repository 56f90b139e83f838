"""A stand-in for a device that has no float64, such as Apple's GPUs. Its tensors really live on the CPU."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("mps", 0)
_WIDE = (torch.float64, torch.complex128)
_KINDS = ("cpu", "mps")


class WithoutFloat64(TorchFunctionMode):
    """Inside this context ``DEVICE`` works, and is as strict as a real one about dtypes and about mixing devices."""

    def __init__(self):
        super().__init__()
        self._storages = {}  # kept alive, so that no other tensor gets one's address

    def holds(self, value):
        is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided
        return is_plain and value.untyped_storage()._cdata in self._storages

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, leaves = getattr(func, "__name__", ""), tree_leaves((args, kwargs))
        attribute = getattr(func.__self__, "__name__", None) if name == "__get__" else None
        if attribute in ("device", "is_cpu") and self.holds(args[0]):
            return DEVICE if attribute == "device" else False
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        targets = [
            torch.device(leaf) for leaf in leaves if isinstance(leaf, torch.device | str) and str(leaf)[:3] in _KINDS
        ]
        from_device = any(map(self.holds, tensors))
        if name in ("__get__", "__set__") or not (from_device or any(target.type == "mps" for target in targets)):
            return func(*args, **kwargs or {})

        to_device = targets[0].type == "mps" if targets else name != "cpu"
        if name in ("copy_", "__setitem__"):
            assert args[0].dtype not in _WIDE, "MPS would silently write nothing"
            return func(*args, **kwargs or {})
        if name == "to" and len(tensors) == 2:
            to_device = self.holds(tensors[1])
        elif from_device and name != "__getitem__":
            assert all(self.holds(tensor) or not tensor.ndim for tensor in tensors), f"{name} mixes devices"
        assert name != "__getitem__" or self.holds(args[0]), "an index on the device cannot be used on the CPU"
        args, kwargs = tree_map(_on_cpu, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if name in ("to", "cpu") and to_device != self.holds(args[0]):
            result = result.clone()
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            assert tensor.dtype not in _WIDE, f"{name} needs float64 on the device"
            if to_device:
                self._storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return result


def _on_cpu(value):
    return "cpu" if isinstance(value, torch.device | str) and str(value).startswith("mps") else value
