import os
from functools import cache
from pathlib import Path

import pytest

os.environ["WANDB_MODE"] = "offline"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # the tests run in parallel, and their models are tiny

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
# Every test under these paths is marked `slow`: they train, start processes, or cover many models.
SLOW_PATHS = (
    "backbone/test_fast_paths.py",
    "backbone/test_loading.py",
    "formats",
    "launch/test_runs.py",
    "launch/test_supervision.py",
    "props/test_methods.py",
    "report/test_fitted_runs.py",
    "runs",
    "server/test_http.py",
    "sweeps/test_cluster.py",
    "sweeps/test_local.py",
    "sweeps/test_sweep_config.py",
    "test_benchmarks.py",
    "test_install.py",
)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="make the GPUs visible to tests/gpu")


def pytest_configure(config):
    if not config.getoption("--gpu"):  # the other tests expect CPU results
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow_paths = [Path(__file__).parent / path for path in SLOW_PATHS]
    for item in items:
        if "shared_data" in item.fixturenames or any(map(item.path.is_relative_to, slow_paths)):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real corpora are not installed")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["XPROPS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def disable_retry_delays():
    from xprops import downloads

    downloads.RETRY_DELAYS_SECONDS = (0, 0)


@pytest.fixture(scope="session")
def tiny_model_path(tmp_path_factory):
    """Return a function that maps `family` to the directory of a tiny, randomly initialized model."""
    from tests.helpers.tiny_models import save_tiny_model

    return cache(lambda family, seed=0: save_tiny_model(family, tmp_path_factory.mktemp(family), seed))


@pytest.fixture(scope="session")
def make_backbone(tiny_model_path):
    import torch

    from xprops.backbone.config import BackboneConfig
    from xprops.backbone.loading import load_backbone

    def load_tiny_backbone(family, seed=0, **options):
        config = BackboneConfig(tiny_model_path(family, seed), **{"dtype": "float32"} | options)
        return load_backbone(config, torch.device("cpu"))

    return load_tiny_backbone


@pytest.fixture(scope="session")
def load_reference_model(tiny_model_path):
    """Return a function that loads a tiny model with unmodified transformers, as an independent reference."""
    import transformers

    def load_transformers_model(family):
        is_encoder_decoder = transformers.AutoConfig.from_pretrained(tiny_model_path(family)).is_encoder_decoder
        auto_class = transformers.AutoModelForSeq2SeqLM if is_encoder_decoder else transformers.AutoModelForCausalLM
        model = auto_class.from_pretrained(tiny_model_path(family), attn_implementation="eager")
        return model.requires_grad_(False).eval()

    return load_transformers_model
