"""A digest of all that an object holds, its tensors included, which is the same in every process."""

import hashlib
import os
import pickle
import types
from typing import Any

import numpy as np
import torch

from distrain.installed import is_users_file
from distrain.trees import has_plain_storage


def content_digest(value: Any) -> str:
    """Equal objects may now and then get different ones. Code and open files count only by their names."""
    digest = hashlib.sha256()
    _Digester(types.SimpleNamespace(write=digest.update), protocol=5).dump(value)
    return digest.hexdigest()


class _Digester(pickle.Pickler):
    """Its output is only hashed, and could not be loaded."""

    def reducer_override(self, part: Any) -> Any:
        kind = type(part)
        if part is tuple:  # by which all the others are "rebuilt"
            return NotImplemented
        if issubclass(kind, torch.Tensor) and has_plain_storage(part):  # torch's own pickle holds an address
            content = part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return tuple, ((str(part.dtype), tuple(part.shape), hashlib.sha256(content.data).digest()),)
        if issubclass(kind, np.memmap) and part.filename and part.nbytes > 1 << 30:
            ends = np.array(part[:16]), np.array(part[-16:])
            return tuple, ((os.path.basename(part.filename), part.shape, *ends),)
        if kind is types.FunctionType and is_users_file(part.__code__.co_filename):
            captured = [cell.cell_contents for cell in part.__closure__ or () if cell != types.CellType()]
            return tuple, ((part.__qualname__,),), captured
        if issubclass(kind, type | types.FunctionType | types.ModuleType):
            return tuple, ((getattr(part, "__qualname__", part.__name__),),)
        try:
            reduced = part.__reduce_ex__(5)
        except Exception:
            return tuple, ((kind.__qualname__,),)
        if isinstance(reduced, str):
            return tuple, ((reduced,),)
        return tuple, ((reduced[0], *reduced[1]),), *reduced[2:5]
