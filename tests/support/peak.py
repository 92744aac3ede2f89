"""The most memory that torch's operations hold at once, on any device."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(values):
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and not x.is_meta)
    return {id(storage := x.untyped_storage()): storage for x in tensors}


class Peak(TorchDispatchMode):
    """Counts what is allocated inside, in bytes. Mapped files and views are free."""

    now = most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given and not function.__name__.startswith("set_"):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.most = max(self.most, self.now)
