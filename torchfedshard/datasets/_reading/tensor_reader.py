"""The reader of torch's ``TensorDataset``."""

import torch
from torch.utils.data import TensorDataset

from torchfedshard.datasets._arrays.indices import Rows, rows_within
from torchfedshard.datasets._arrays.tree import Batch
from torchfedshard.datasets._reading.readers import Reader, reads

_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_DTYPES = frozenset([*_INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64])


@reads(TensorDataset)
class TensorReader(Reader):
    """Gathers each batch only when it is due, since a loop may change the tensors in mid-epoch."""

    in_arrays = True
    dataset: TensorDataset

    def batch(self, rows: Rows) -> Batch | None:
        tensors = tuple(self.dataset.tensors)
        if len(rows) == 0 or not all(map(_is_plain, tensors)):
            return None
        index = torch.tensor(rows_within(rows, len(tensors[0])), device="cpu")
        return tuple(tensor.index_select(0, index) for tensor in tensors)

    def draws(self) -> bool:
        return False


def _is_plain(column: object) -> bool:
    """Return whether ``index_select`` gives the rows that indexing would.

    It does not take every dtype, and a subclass of ``Tensor`` may index in its own way.
    """
    return (
        type(column) is torch.Tensor
        and column.is_cpu
        and column.layout == torch.strided
        and not column.is_nested
        and column.dtype in _DTYPES
    )
