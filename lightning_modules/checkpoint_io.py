"""Atomic checkpoint writes, and verified reads that execute no pickled code."""

import io
import pickle
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from xprops.errors import XPropsError
from xprops.export import ModelExport
from xprops.storage import atomic_write

LOAD_ERRORS = (RuntimeError, EOFError, OSError, LookupError, ValueError, BadZipFile, pickle.UnpicklingError)


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes through a temporary file, and reads with `weights_only=True`."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | PathLike[str], storage_options: Any = None
    ) -> None:
        checkpoint_buffer = io.BytesIO()  # given a file, torch.save reports a full disk as a RuntimeError without errno
        torch.save(checkpoint, checkpoint_buffer)
        with atomic_write(Path(path)) as temporary_path:
            temporary_path.write_bytes(checkpoint_buffer.getvalue())

    def load_checkpoint(self, path: str | PathLike[str], *args: Any, **kwargs: Any) -> dict[str, Any]:
        with Path(path).open("rb") as file:
            try:
                if ZipFile(file).testzip():  # torch.load does not verify the archive's checksums
                    raise BadZipFile("checksum mismatch")
                file.seek(0)
                checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            except LOAD_ERRORS as error:
                raise XPropsError(
                    f"The checkpoint {path} is corrupt, or contains objects other than tensors. Restore or remove it."
                ) from error
        if not (isinstance(checkpoint, dict) and "xprops" in checkpoint):
            raise XPropsError(f"The checkpoint {path} was not written by xprops. Pass a run's best.ckpt or last.ckpt.")
        return checkpoint


def extract_export(checkpoint: dict[str, Any], path: object) -> ModelExport:
    """Return the checkpoint's manifest and trained tensors as an export. `path` names it in error messages."""
    return ModelExport.from_manifest(checkpoint["xprops"], checkpoint["state_dict"], f"The checkpoint {path}")
