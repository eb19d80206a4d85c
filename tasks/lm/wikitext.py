"""Finds WikiText's files (Merity et al. 2016, CC BY-SA 3.0), in a local folder or on the hub."""

from pathlib import Path

from orchestrator import InputError, JobError
from tasks.downloads import trouble_of, with_retries

REPOSITORY = "Salesforce/wikitext"
REVISION = "b08601e04326c79dfdd32d625aee71d232d685c3"


def files(source: str, split: str, folder: Path | None) -> list[Path]:
    name = "validation" if split == "valid" else split
    if folder is None:
        parts = 2 if source.startswith("wikitext-103") and split == "train" else 1
        return [_download(f"{source}-v1/{name}-{part:05d}-of-{parts:05d}.parquet") for part in range(parts)]
    for inside in (folder, folder / source, folder / f"{source}-v1"):
        for pattern in (f"wiki.{split}.*", f"{name}-*.parquet", f"{split}.txt*"):
            if found := sorted(inside.glob(pattern)):
                return found if "parquet" in pattern else found[:1]
    raise InputError(
        f"{folder} holds neither wiki.{split}.tokens nor {name}-*.parquet; name the folder with WikiText's files."
    )


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(with_retries(lambda: hf_hub_download(REPOSITORY, name, repo_type="dataset", revision=REVISION)))
    except Exception as error:  # Those of its HTTP and Xet clients have no common base.
        raise JobError(
            f"cannot download {name} from the data set {REPOSITORY} ({trouble_of(error)}); "
            "get WikiText another way and give its folder as `path`."
        ) from None
