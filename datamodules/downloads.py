"""The downloads that each DataModule requires, determined from its options without reading the corpus."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from datamodules.base import CorpusDataModule
from datamodules.europarl import EuroparlDataModule
from datamodules.readers import cnndm, paraphrases
from datamodules.readers.bitexts import get_hub_config
from datamodules.readers.hub import is_hub_name, load_hub_dataset
from datamodules.readers.xsum import download_url_list
from datamodules.style import StyleDataModule
from datamodules.support_tasks import SupportTasksDataModule
from datamodules.tables import TableDataModule
from datamodules.topic_cnndm import TopicCnnDmDataModule
from datamodules.transfer import TransferDataModule
from datamodules.xsum import XSumDataModule

type Download = Callable[[], object]
"""Downloads one resource into the cache. In offline mode, it raises `NotCachedError` on a cache miss."""


def list_data_downloads(datamodule: CorpusDataModule[Any]) -> list[Download]:
    """Return the downloads of a built-in DataModule or its subclass. For other DataModules, return []."""
    match datamodule:
        case XSumDataModule():
            paths = [path for path in (datamodule.path, datamodule.test_path) if path]
            downloads = _list_dataset_downloads([(path, None) for path in paths])
            if datamodule.article_types and (downloads or datamodule.urls):
                downloads.append(partial(download_url_list, datamodule.urls))
            return downloads
        case SupportTasksDataModule():
            downloads = list_data_downloads(datamodule.target)
            if not datamodule.shots:
                path = datamodule.paraphrases
                downloads += _list_dataset_downloads([(path, paraphrases.HUB_CONFIGS.get(path))])
            return downloads
        case EuroparlDataModule():
            configs = [get_hub_config(*languages) for languages in datamodule.languages.values()]
            return _list_dataset_downloads([(datamodule.path, config) for config in configs])
        case TopicCnnDmDataModule():
            return _list_dataset_downloads([(datamodule.path, cnndm.HUB_CONFIG)])
        case TableDataModule():
            return _list_dataset_downloads([(task.path, task.hub_config) for task in datamodule.task_specs])
        case StyleDataModule() | TransferDataModule():
            return _list_dataset_downloads([(datamodule.path, None)])
    return []


def _list_dataset_downloads(sources: Sequence[tuple[object, str | None]]) -> list[Download]:
    """Return one download for each distinct (path, hub config) whose path is a hub data set."""
    return [
        partial(load_hub_dataset, path, config)
        for path, config in dict.fromkeys(sources)
        if isinstance(path, str) and is_hub_name(path)
    ]
