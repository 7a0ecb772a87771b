"""`download`: cache every model and dataset that a config requires, so that other commands can run offline."""

import logging
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from huggingface_hub import is_offline_mode
lazy import nltk

from commands.cli.config_arguments import PACKAGE_ROOT
from commands.cli.lightning_cli import XPropsCLI
from datamodules.downloads import Download, list_data_downloads
from lightning_modules import TransferModule
from xprops.backbone.loading import download_backbone
from xprops.downloads import DOWNLOAD_HINT, NotCachedError, run_download
from xprops.errors import XPropsError
from xprops.export import read_export
from xprops.metrics.meteor import WORDNET_INSTALL_HINT, has_wordnet
from xprops.metrics.style import download_classifier

log = logging.getLogger(__name__)


def run_download_command(arguments: Sequence[str]) -> None:
    experiment = XPropsCLI("download", arguments)
    check_offline_cache(experiment)
    downloads = _list_downloads(experiment)
    # WordNet is not part of the offline check, because a run without it only omits METEOR.
    if "meteor" in experiment.config.model.init_args.get("metrics", ()) and not is_offline_mode():
        downloads.append(_download_wordnet)

    error_messages = []
    for download_resource in downloads:
        try:
            download_resource()
        except XPropsError as error:
            error_messages.append(str(error))
    if error_messages:
        raise XPropsError(f"{len(error_messages)} of {len(downloads)} downloads failed. {' '.join(error_messages)}")
    log.info("All downloads are cached. With HF_HUB_OFFLINE=1, this config runs without a network.")


def check_offline_cache(experiment: XPropsCLI) -> None:
    """In offline mode, raise one `XPropsError` that lists every resource of `experiment` that is not cached."""
    if not is_offline_mode():
        return
    missing_resources = []
    for download_resource in _list_downloads(experiment):
        try:
            download_resource()
        except NotCachedError as error:
            missing_resources.append(error.resource)
    if not missing_resources:
        return

    config_options = " ".join(f"--config {shlex.quote(str(path))}" for path in experiment.config_files)
    message = (
        f"HF_HUB_OFFLINE is set, and the cache lacks {', '.join(missing_resources)}. "
        f"{DOWNLOAD_HINT} `python run.py download {config_options}` with the same overrides."
    )
    overlay_path = f"configs/small/{experiment.name}.yaml"
    has_overlay = any(path.parent.name == "small" for path in experiment.config_files)
    if (PACKAGE_ROOT / overlay_path).is_file() and not has_overlay:
        message += f" For a smaller model and run, add --config {overlay_path} to both commands."
    raise XPropsError(message)


def _list_downloads(experiment: XPropsCLI) -> list[Download]:
    module = experiment.model
    downloads: list[Download] = [
        partial(download_backbone, module.backbone_config),
        *list_data_downloads(experiment.datamodule),
    ]
    if isinstance(module, TransferModule) and module.classifier:
        downloads.append(partial(download_classifier, module.classifier))
    for source in module.start_from:
        if not Path(source).expanduser().exists():
            downloads.append(partial(read_export, source))
    return downloads


def _download_wordnet() -> None:
    def download_corpus() -> None:
        if not has_wordnet():
            nltk.download("wordnet", quiet=True, raise_on_error=True)

    try:
        run_download("WordNet", download_corpus)
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise XPropsError(f"Could not download WordNet ({reason}). For METEOR, {WORDNET_INSTALL_HINT}.") from error
