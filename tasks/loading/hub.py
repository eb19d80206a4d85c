"""Models on the Hugging Face hub, pinned to a commit."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator import File, FileOrFolder, InputError, JobError, Params, locate, remember
from tasks.data.downloads import passing_trouble, trouble_of, with_retries

DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.tiktoken"]
WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]
"""By preference. The second kind is read by torch's restricted loader, which runs no code."""
TIMEOUT_SECONDS = 20


class HubModel(Params):
    name: str
    commit: str

    def folder(self, *, weights: bool = True) -> Path:
        """Its files in the hub's cache, downloaded if they are not there."""
        from huggingface_hub import snapshot_download

        for pattern in WEIGHTS if weights else ["config.json"]:
            wanted: Any = {
                "revision": self.commit,
                "allow_patterns": [*DESCRIPTIONS, pattern],
                "ignore_patterns": "*/*",
            }
            try:
                folder = Path(with_retries(partial(snapshot_download, self.name, **wanted)))
            except Exception as error:  # Those of its HTTP and Xet clients have no common base.
                raise JobError(
                    f"cannot download {self.name} ({trouble_of(error)}); "
                    "run again, run `orchestrator fetch` where there is internet, or give a folder."
                ) from error
            if any(folder.glob(pattern)):
                return folder
        raise InputError(
            f"the weights of {self.name} are neither cached nor on the hub; check the name and the connection."
        )


def _commit(name: str, revision: str) -> str:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision, etag_timeout=TIMEOUT_SECONDS)).parent.name
    except GatedRepoError:
        raise InputError(f"the model {name} is gated; accept its terms on the hub and set HF_TOKEN.") from None
    except RevisionNotFoundError:
        raise InputError(f"the model {name} has no revision '{revision}'; name a branch, tag or commit.") from None
    except Exception as error:
        if trouble := passing_trouble(error):
            raise JobError(
                f"cannot look up the model {name} on the hub ({trouble}); try again, or give a folder."
            ) from None
        at = "" if revision == "main" else f" at revision '{revision}'"
        raise InputError(
            f"unknown model '{name}'{at}: it is not a folder, not cached, and the hub does not give it; "
            "check the name and the connection."
        ) from None


def find_model(given: Any, revision: str | None) -> HubModel | FileOrFolder:
    """A folder, if there is one of that name; or else a hub model at the commit that this workspace first saw."""
    if isinstance(given, HubModel | FileOrFolder):
        return given
    if not isinstance(given, str | Path):
        raise InputError("expected a model's name on the hub, or a folder.")
    if isinstance(given, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", given) and not File.is_there(given):
        commit = remember(f"commit of {given} at {revision or 'main'}", lambda: _commit(str(given), revision or "main"))
        return HubModel(name=str(given), commit=commit)
    if locate(given).exists() and not (locate(given) / "config.json").is_file():
        raise InputError(f"{locate(given)} has no config.json; name a folder written by `save_pretrained`.")
    if revision:
        raise InputError("`revision` is for hub models, and this is a folder; remove it.")
    return FileOrFolder.of(given)


def config_of(model: HubModel | FileOrFolder) -> dict[str, Any] | None:
    """Its config.json. None where that cannot be read on this machine."""
    try:
        config: dict[str, Any] = json.loads(_config_file(model).read_bytes())
    except (OSError, ValueError):
        return None
    return config | (config.get("text_config") or {})


def _config_file(model: HubModel | FileOrFolder) -> Path:
    from huggingface_hub import hf_hub_download

    if isinstance(model, HubModel):
        return Path(hf_hub_download(model.name, "config.json", revision=model.commit))
    return model.path / "config.json"


def folder_of(model: HubModel | FileOrFolder, *, weights: bool = True) -> Path:
    return model.folder(weights=weights) if isinstance(model, HubModel) else model.path
