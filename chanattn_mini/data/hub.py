"""Downloading mini-ImageNet from the Hugging Face Hub."""

import sys
from fnmatch import fnmatch
from pathlib import Path

from .._core.extras import import_extra
from .._core.memory import format_size
from .cache import cache_folder

REPOSITORY = "timm/mini-imagenet"
PARTS = {None: ["train", "validation"], "train": ["train"], "val": ["validation"], "test": ["test"]}


def download(split: str | None) -> Path:
    """The folder with the shards of ``split``, after fetching those that are not cached yet."""
    hub = import_extra("huggingface_hub", "data")
    import_extra("pyarrow", "data")  # better to miss it now than after 7 GB
    folder = cache_folder() / "hub"
    patterns = [f"data/{part}-*.parquet" for part in PARTS[split]]
    place = {"repo_id": REPOSITORY, "repo_type": "dataset", "cache_dir": folder}
    info = None
    try:
        info = hub.HfApi().dataset_info(REPOSITORY, files_metadata=True, timeout=10)
        missing = [
            file.size
            for file in info.siblings
            if any(fnmatch(file.rfilename, pattern) for pattern in patterns)
            and not hub.try_to_load_from_cache(filename=file.rfilename, revision=info.sha, **place)
        ]
        if missing:
            print(
                f"Downloading {format_size(sum(missing))} of {REPOSITORY} to {folder}. "
                "ImageNet's terms apply: non-commercial research and education only.",
                file=sys.stderr,
            )
        return Path(hub.snapshot_download(allow_patterns=patterns, **place))
    except Exception as error:  # the kinds depend on the HTTP library of the installed version
        for ref in folder.glob("datasets--*/refs/main"):  # offline, an earlier download serves
            earlier = ref.parents[1] / "snapshots" / ref.read_text().strip()
            if info is None and all(any(earlier.glob(pattern)) for pattern in patterns):
                return earlier
        raise OSError(
            f"cannot download {REPOSITORY}: {error}\nCall again to continue with the shards that "
            "are missing, or pass the path of a copy that you have."
        ) from error
