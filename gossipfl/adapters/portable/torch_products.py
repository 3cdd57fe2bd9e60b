"""Products of torch tensors with thin matrices, on each tensor's own device.

Each is written with `out=` or in place, which autocast leaves at full precision.
"""

from typing import Dict, Iterable, Mapping, Tuple

from gossipfl.adapters.portable.model import Array, Arrays
from gossipfl.adapters.portable.torch_arrays import Tensor, fetched, from_array, moved, torch


def beside(arrays: Arrays, tensors: Mapping[str, Tensor]) -> Dict[str, Tensor]:
    """Each array on the device of the tensor of its name, if there is one."""
    return dict(
        moved((name, from_array(arrays[name]), tensors[name].device) for name in arrays if name in tensors)
    )


def as_arrays(tensors: Iterable[Tuple[str, Tensor]]) -> Dict[str, Array]:
    """The arrays may share the tensors' memory."""
    return {name: tensor.numpy() for name, tensor in fetched(tensors)}


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], -1).float()


def product(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out=a.new_empty((a.shape[0], b.shape[1])))


def add_product(tensor: Tensor, left: Tensor, right: Tensor) -> None:
    if tensor.dtype == torch.float32 and tensor.is_contiguous():
        tensor.view(tensor.shape[0], -1).addmm_(left.t(), right)
    else:
        tensor.add_(product(left.t(), right).view(tensor.shape))
