"""A second device with no GPU: tensors that claim torch's meta device, and keep real values on the CPU.

As on CUDA, an operation that mixes it with the CPU fails, and NumPy cannot see its memory. Each
operation that would make the CPU wait for a GPU is counted.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        with torch.inference_mode(False):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, values.shape, values.stride(), dtype=values.dtype, device=DEVICE
            )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("used outside `with SimulatedGpu()`")


class SimulatedGpu(TorchDispatchMode):
    waits = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        given = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        there = [each for each in given if isinstance(each, OnDevice)]
        to_device = kwargs["device"] == DEVICE if kwargs.get("device") else bool(there)
        if operation is aten.copy_.default:
            self.waits += len(there) == 1
        elif operation is aten._to_copy.default:
            self.waits += bool(there) != to_device
        elif there:
            assert all(isinstance(each, OnDevice) or not each.dim() for each in given), f"{operation} mixes"
            self.waits += operation is aten._local_scalar_dense.default
        if kwargs.get("device") == DEVICE:
            kwargs["device"] = torch.device("cpu")
        plain_args, plain_kwargs = tree_map_only(OnDevice, lambda each: each.held, (args, kwargs))
        result = operation(*plain_args, **plain_kwargs)
        if "out" in kwargs:
            return kwargs["out"]
        if operation.overloadpacket.__name__.endswith("_"):  # in place
            return args[0]
        return tree_map_only(torch.Tensor, OnDevice, result) if to_device else result
