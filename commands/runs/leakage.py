"""Excludes a run's training records from later `test` commands that use other data or split options."""

import io
import json
import logging
from contextlib import suppress
from functools import partial

import numpy as np

from commands.cli.lightning_cli import XPropsCLI
from commands.runs.directory import CONFIG_FILENAME, PREDICTIONS_FILENAME, RunDirectory
from commands.runs.identity import normalize_settings
from datamodules.base import CorpusDataModule
from datamodules.text_hashes import hash_record, hash_sentences, hash_text, hash_training_split
from xprops.errors import XPropsError
from xprops.storage import atomic_write

log = logging.getLogger(__name__)

TRAINING_HASHES_FILENAME = "training_hashes.npy"
# The maximum fraction of a test chunk that may consist of training sentences. It is above 0 because common sentences,
# such as "Thanks.", occur in every split.
MAX_SENTENCE_OVERLAP = 0.25


def save_training_hashes(run: RunDirectory, datamodule: CorpusDataModule) -> None:
    """Store a hash of each training text or source, so that the check does not require the original files."""
    buffer = io.BytesIO()
    np.save(buffer, _get_training_hashes(datamodule))
    with atomic_write(run.path / TRAINING_HASHES_FILENAME) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def exclude_training_records(run: RunDirectory, datamodule: CorpusDataModule) -> None:
    """Remove from the test split the records whose text or source may be in the run's training split."""
    if datamodule.hashes["test"] == run.read_metadata()["hashes"]["test"]:
        return
    test_hashes = np.fromiter(map(hash_record, datamodule.splits["test"]), dtype="<u8")
    training_hashes = _load_training_hashes(run, datamodule)
    if training_hashes is None:
        reason = "that are not in the run's original test split, since its training data is unavailable"
        is_excluded = ~np.isin(test_hashes, _load_tested_hashes(run))
    else:
        reason = "that the run was trained on"
        is_excluded = np.isin(test_hashes, training_hashes)
        if datamodule.multiline:
            was_multiline = normalize_settings(run.read_metadata()["settings"]).get("data.multiline", False)
            is_excluded |= _find_training_documents(datamodule, set(training_hashes.tolist()), was_multiline)
    if is_excluded.all():
        raise XPropsError(f"No test record remains after excluding those {reason}. Pass another --data.path.")
    if is_excluded.any():
        log.info("Excluding %d of %d test records %s.", is_excluded.sum(), len(is_excluded), reason)
        datamodule.exclude_records("test", is_excluded.tolist(), "in the run's training split")


def _load_training_hashes(run: RunDirectory, datamodule: CorpusDataModule) -> np.ndarray | None:
    """Read the stored hashes, or else hash the run's training split again. Return None if the split has changed."""
    path = run.path / TRAINING_HASHES_FILENAME
    if path.is_file():
        return np.load(path, allow_pickle=False)
    expected_hash = run.read_metadata()["hashes"]["train"]
    if datamodule.hashes["train"] != expected_hash:
        datamodule = XPropsCLI("test", [f"--config={run.path / CONFIG_FILENAME}"]).datamodule
    with suppress(XPropsError):  # the original files no longer exist
        if datamodule.hashes["train"] == expected_hash:
            return _get_training_hashes(datamodule)
    return None


def _get_training_hashes(datamodule: CorpusDataModule) -> np.ndarray:
    """Return the hashes of `hash_training_split`, which are cached with a large corpus."""
    compute_hashes = partial(hash_training_split, datamodule.splits["train"], multiline=datamodule.multiline)
    return np.array(datamodule.cache.get_or_compute("training_hashes", compute_hashes), dtype="<u8")


def _find_training_documents(
    datamodule: CorpusDataModule, training_hashes: set[int], was_multiline: bool
) -> np.ndarray:
    """Flag each multiline test record whose document the run was trained on, regardless of the run's split options.

    Args:
        datamodule: The data to test on.
        training_hashes: The values of `hash_training_split` for the run.
        was_multiline: Whether the run was trained on documents, and not on their sentences.

    Returns:
        A boolean array with shape (test_record_count,).
    """
    # An author's only document is divided among all splits, so it is checked by sentence overlap, not by document_id.
    divided_document_ids = {record.document_id for record in datamodule.splits["train"]}
    exclusion_mask = []
    for record in datamodule.splits["test"]:
        if record.document_id is None and was_multiline:
            exclusion_mask.append(False)  # the caller has already compared the hash of the whole text
        elif record.document_id in training_hashes and record.document_id not in divided_document_ids:
            exclusion_mask.append(True)
        else:
            length_by_hash = hash_sentences(record.text)
            overlap_length = sum(
                length for sentence_hash, length in length_by_hash.items() if sentence_hash in training_hashes
            )
            exclusion_mask.append(overlap_length > MAX_SENTENCE_OVERLAP * sum(length_by_hash.values()))
    return np.array(exclusion_mask, dtype=bool)


def _load_tested_hashes(run: RunDirectory) -> np.ndarray:
    """Hash the texts or sources in the run's predictions. The text of a style-transfer row is its first reference."""
    rows = map(json.loads, (run.path / PREDICTIONS_FILENAME).read_bytes().splitlines()) if run.is_finished else ()
    texts = (row.get("text") or (row["source"] if "target" in row else row["references"][0]) for row in rows)
    return np.fromiter(map(hash_text, texts), dtype="<u8")
