"""Class names from a Hugging Face repository's card. Older Parquet shards do not hold them."""

import contextlib
import json
import posixpath
import re
from typing import Any

lazy import yaml

from dfisher.errors import DfisherError
from dfisher.sources.class_labels import ClassNames, get_class_names
from dfisher.storage.filesystems import StorageOptions, is_web, read_text

_FRONT_MATTER = re.compile(r"(?ms)\A\s*---\s*$(.*?)^---")


def read_card_class_names(
    shard_url: str, columns: list[str], storage_options: StorageOptions
) -> ClassNames:
    """The class names that the repository of ``REPOSITORY/data/SHARD`` gives for its ``columns``.

    The result is empty unless the card describes exactly those columns, and in only one way.
    """
    if is_web(shard_url):  # A signed URL gives no access to the files around it.
        return {}
    repository = posixpath.dirname(posixpath.dirname(shard_url))
    for name, parse in (("README.md", _parse_readme), ("dataset_infos.json", _parse_infos)):
        url, text = f"{repository}/{name}", ""
        with contextlib.suppress(DfisherError):
            text = read_text(url, storage_options)
        try:
            configurations = parse(text) if text else []
        except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DfisherError(f"Cannot read {url} ({error}). Download it again.") from error
        matches = [each for each in configurations if set(each) == set(columns)]
        if matches and all(each == matches[0] for each in matches):
            return {column: names for column, names in matches[0].items() if names}
    return {}


def _parse_readme(text: str) -> list[dict[str, list[str] | None]]:
    """For each configuration, every column with its class names, if it has any."""
    if not (match := _FRONT_MATTER.match(text)) or "dataset_info:" not in match[1]:
        return []
    # BaseLoader keeps names such as 'no' and '007' as text.
    infos = yaml.load(match[1], yaml.BaseLoader)["dataset_info"]
    return [
        {feature["name"]: _get_card_names(feature) for feature in info.get("features", [])}
        for info in (infos if isinstance(infos, list) else [infos])
    ]


def _get_card_names(feature: dict[str, Any]) -> list[str] | None:
    for key in ("dtype", "sequence", "list"):
        if isinstance(feature.get(key), dict) and "class_label" in feature[key]:
            names = feature[key]["class_label"].get("names", [])
            return names if isinstance(names, list) else [names[str(i)] for i in range(len(names))]
    return None


def _parse_infos(text: str) -> list[dict[str, list[str] | None]]:
    return [
        {column: get_class_names(feature) for column, feature in info["features"].items()}
        for info in json.loads(text).values()
    ]
