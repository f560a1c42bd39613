"""Which files of a model's folder hold its weights."""

from pathlib import Path

from klrepro.util.errors import InputError
from klrepro.util.files import read_json

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers reads. Some repositories hold the weights once more, as consolidated.safetensors."""
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if not (folder / _INDEX).is_file():
        if others := sorted(path.name for path in folder.glob("*.safetensors")):
            raise InputError(f"The model folder {folder} has {others[0]}, but no {_INDEX}. Download it again.")
        return []
    by_weight = read_json(folder / _INDEX).get("weight_map")
    if not (by_weight and isinstance(by_weight, dict) and all(isinstance(name, str) for name in by_weight.values())):
        raise InputError(f"{folder / _INDEX} is damaged: it lists no shards. Download it again.")
    shards = [folder / name for name in sorted(set(by_weight.values()))]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise InputError(
            f"The model folder {folder} lacks {len(missing)} of the {len(shards)} shards in its index, such as "
            f"{missing[0]}. Download it again."
        )
    return shards
