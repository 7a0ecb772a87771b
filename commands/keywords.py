"""`keywords`: run only X-Prompt's keyword stage, and print the path of the keyword file that `fit` reuses."""

from collections.abc import Sequence

from commands.cli.lightning_cli import XPropsCLI
from commands.download import check_offline_cache
from datamodules.voices import VoicesDataModule
from xprops.backbone.device_selection import resolve_device
from xprops.backbone.loading import load_causal_backbone
from xprops.errors import XPropsError


def run_keywords(arguments: Sequence[str]) -> None:
    experiment = XPropsCLI("keywords", arguments)
    datamodule = experiment.datamodule
    if not isinstance(datamodule, VoicesDataModule):
        raise XPropsError(
            "Only X-Prompt experiments have keywords. Pass a config such as --config configs/xprompt_demo.yaml."
        )
    check_offline_cache(experiment)
    datamodule.validate_corpus()
    device_name = "cpu" if experiment.config.trainer.accelerator == "cpu" else None
    device = resolve_device(device_name, "--trainer.accelerator=cpu")
    backbone = load_causal_backbone(experiment.model.backbone_config, device).to(device)
    _, keyword_path = datamodule.prepare_keywords(backbone)
    print(keyword_path)
