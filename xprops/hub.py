"""Upload of an export to a Hugging Face hub repository."""

import json
import logging
import re
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, validate_repo_id

from xprops.errors import XPropsError, format_list
from xprops.export import MANIFEST_FILENAME, WEIGHTS_FILENAME, ModelExport, list_training_texts
from xprops.model_card import MODEL_CARD_FILENAME, build_model_card

log = logging.getLogger(__name__)

LOAD_CALL_PATTERN = re.compile(r'(?<=^model = xprops\.load\(")[^"]*', re.MULTILINE)
PLACEHOLDER_SOURCE = "path or repository of this export"  # in the cards of xprops 0.3.0, which have no metrics
NEW_REPOSITORY_FILENAMES = {".gitattributes", MODEL_CARD_FILENAME}


def push_export(
    export: ModelExport,
    repository: str,
    *,
    private: bool = True,
    token: str | None = None,
    confirm: Callable[[], None] | None = None,
) -> str:
    """Upload an export's tensors, manifest and model card in one commit, after logging the text that it contains.

    Args:
        export: The result of `read_export`.
        repository: OWNER/REPOSITORY. It is created if it does not exist. Its visibility is never changed.
        private: Create a private repository, and reject an existing public repository.
        token: A hub token with write access. By default, that of `hf auth login` or $HF_TOKEN.
        confirm: Called before the first request if the export contains training text. It raises to cancel.

    Returns:
        The repository's URL.
    """
    _validate_repository_name(repository)
    files = _collect_files(export, repository)
    _log_contents(export)
    training_texts = list_training_texts(export.config)
    for description, text in training_texts:
        log.warning("The upload contains training text, %s: %r", description, text)
    if training_texts and confirm:
        confirm()

    api = HfApi(token=token)
    try:
        url = api.create_repo(repository, private=private, exist_ok=True)
        _validate_destination(api, repository, private=private)
        operations = [CommitOperationAdd(filename, content) for filename, content in files.items()]
        api.create_commit(repository, operations, commit_message="Upload an xprops export")
    except XPropsError:
        raise
    except (HfHubHTTPError, OfflineModeIsEnabled, httpx.TransportError, ValueError) as error:
        raise _build_upload_error(repository, error) from error
    return str(url)


def _validate_repository_name(repository: str) -> None:
    message = f"repository must be OWNER/REPOSITORY, such as acme/support-voice, got {repository!r}."
    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        raise XPropsError(message) from error
    if "/" not in repository:
        raise XPropsError(message)


def _collect_files(export: ModelExport, repository: str) -> dict[str, bytes | Path]:
    """Return the content or path of each file to upload, by file name."""
    assert export.directory is not None
    manifest = json.loads((export.directory / MANIFEST_FILENAME).read_bytes())
    backbone_path = Path(manifest["backbone"]["name"])
    if backbone_path.is_absolute():  # xprops 0.3.0 stored the absolute path of a local backbone
        manifest["backbone"]["name"] = f"./{backbone_path.name}"

    card_path = export.directory / MODEL_CARD_FILENAME
    try:
        model_card = card_path.read_text(encoding="utf-8-sig") if card_path.is_file() else ""
    except UnicodeError as error:
        raise XPropsError(f"{card_path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    if not model_card or PLACEHOLDER_SOURCE in model_card:
        parameter_count = sum(tensor.numel() for tensor in export.tensors.values())
        model_card = build_model_card(manifest, parameter_count, _read_run_metrics(export.directory))
    return {
        WEIGHTS_FILENAME: export.directory / WEIGHTS_FILENAME,
        MANIFEST_FILENAME: (json.dumps(manifest, indent=2, ensure_ascii=False) + "\n").encode(),
        MODEL_CARD_FILENAME: LOAD_CALL_PATTERN.sub(repository, model_card, count=1).encode(),
    }


def _read_run_metrics(export_directory: Path) -> dict[str, float]:
    """Return the metrics of the run that contains `export_directory`, or {} if it is in no run."""
    export_directory = export_directory.resolve()
    metrics_path = export_directory.with_name("metrics.json")
    if export_directory.name != "export" or not metrics_path.is_file():
        return {}
    try:
        metrics = json.loads(metrics_path.read_bytes())
    except ValueError as error:
        raise XPropsError(f"{metrics_path} is corrupt ({error}). Restore it, or delete it.") from error
    return {name: value for name, value in metrics.items() if value is not None}


def _log_contents(export: ModelExport) -> None:
    names_by_label = {
        "authors": [word["author"] for word in export.config.get("words", [])],
        "tasks": [task["name"] for task in export.config.get("tasks", [])],
    }
    for label, names in names_by_label.items():
        if names:
            log.info("The upload names these %s: %s.", label, format_list(map(repr, names), len(names)))
    backbone_name = export.backbone["name"]
    if backbone_name.startswith(("./", "/")):
        log.warning("The local backbone %s is not uploaded. Users must pass a copy as --backbone.", backbone_name)


def _validate_destination(api: HfApi, repository: str, *, private: bool) -> None:
    """Raise `XPropsError` if `repository` is public although `private` is set, or has files but no manifest."""
    model_info = api.model_info(repository)
    if private and not model_info.private:
        raise XPropsError(
            f"{repository} exists and is public, so nothing was uploaded."
            " Use another repository, or pass --public (private=False in Python) to publish the export."
        )
    filenames = {file.rfilename for file in model_info.siblings or []}
    other_filenames = sorted(filenames - NEW_REPOSITORY_FILENAMES)
    if other_filenames and MANIFEST_FILENAME not in filenames:
        raise XPropsError(
            f"{repository} contains files that are not an export ({format_list(other_filenames, 3)}), and the upload"
            " would replace its model card. Use another repository."
        )
    if model_info.private and not private:
        log.warning("%s exists and stays private. Change its visibility in its settings on the hub.", repository)


def _build_upload_error(repository: str, error: Exception) -> XPropsError:
    status_code = error.response.status_code if isinstance(error, HfHubHTTPError) else None
    if status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return XPropsError(
            f"The hub denied write access to {repository} (HTTP {status_code})."
            " Check the owner's name, and run `hf auth login` or set HF_TOKEN to a token with write access."
        )
    reason = " ".join(str(error).split()).rstrip(".")
    return XPropsError(f"Cannot upload to {repository}: {reason}. Fix the cause, and push again.")
