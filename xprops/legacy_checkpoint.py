"""A reader for the non-zip checkpoint format of PyTorch before 1.6, which cannot execute code.

`torch.load(weights_only=True)` rejects this format, and `weights_only=False` executes any callable that a pickle names.
A file contains five pickles (magic number, protocol version, system information, state dict, storage keys), followed by
each storage as an int64 element count and its little-endian elements.
"""

import pickle
import tarfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
ZIP_SIGNATURE = b"PK\x03\x04"
STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _AllowListUnpickler(pickle.Unpickler):
    """Unpickles each tensor as the tuple (storage key, offset, shape, stride). It imports no module.

    Args:
        storage_dtypes: Receives the dtype of each storage key that the pickle refers to.
    """

    def __init__(self, file: BinaryIO, storage_dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storage_dtypes = storage_dtypes

    def find_class(self, module: str, name: str) -> Any:
        # The functions are created per call, because a pickle's BUILD opcode can set their attributes.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda key, offset, shape, stride, *_: (key, offset, shape, stride)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"it refers to {f'{module}.{name}'!r}, which is not a tensor class")

    def persistent_load(self, persistent_id: Any) -> str:
        match persistent_id:
            case ("storage", torch.dtype() as dtype, str(key), _, _, None):
                self.storage_dtypes[key] = dtype
                return key
        raise pickle.UnpicklingError("it contains an object other than a tensor storage")


def is_legacy_checkpoint(path: Path) -> bool:
    """Whether `path` is a `.bin` file that is not in the zip format of PyTorch 1.6 and later."""
    with path.open("rb") as file:
        return path.suffix == ".bin" and file.read(len(ZIP_SIGNATURE)) != ZIP_SIGNATURE


def read_legacy_checkpoint(path: Path, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """Read a state dict into CPU memory.

    Args:
        path: A checkpoint in the non-zip format.
        dtype: Floating-point storages are cast to it one at a time, so that memory holds one copy of the weights.

    Returns:
        The tensors by name. Tensors that share a storage in the file share it in memory.

    Raises:
        ValueError: The file is corrupt, is a tar archive, or contains non-tensor objects.
    """
    with path.open("rb") as file:
        if file.read(tarfile.BLOCKSIZE)[257:262] == b"ustar":
            raise ValueError(f"{path.name} is in PyTorch's tar format, which cannot be loaded safely")
        file.seek(0)
        try:
            return _read_state_dict(file, path.stat().st_size, dtype)
        except MemoryError, OSError:
            raise
        except Exception as error:  # pickle documents no closed set of exceptions for corrupt input.
            raise ValueError(f"{path.name} is not a valid tensor checkpoint: {error}") from error


def _read_state_dict(file: BinaryIO, file_size: int, dtype: torch.dtype | None) -> dict[str, Tensor]:
    storage_dtypes: dict[str, torch.dtype] = {}

    def read_pickle() -> Any:
        return _AllowListUnpickler(file, storage_dtypes).load()

    if read_pickle() != MAGIC_NUMBER:
        raise ValueError("its magic number is invalid")
    _protocol_version, _system_info, tensor_layouts, storage_keys = (read_pickle() for _ in range(4))

    storages = {}
    for key in storage_keys:
        element_count = int.from_bytes(file.read(8), "little")
        byte_count = element_count * storage_dtypes[key].itemsize
        if byte_count > file_size - file.tell():
            raise ValueError("it is truncated")
        storage = torch.empty(element_count, dtype=storage_dtypes[key], device="cpu")
        file.readinto(storage.view(torch.uint8).numpy())  # type: ignore[attr-defined]
        storages[key] = storage.to(dtype) if dtype and storage.is_floating_point() else storage

    return {
        name: storages[key].as_strided(shape, stride, offset)
        for name, (key, offset, shape, stride) in tensor_layouts.items()
    }
