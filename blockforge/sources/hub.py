"""The Hugging Face Hub, through its own client, which caches and shows progress on a terminal."""

from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from blockforge.errors import BlockforgeError, UsageError


def list_files(repository: str) -> set[str]:
    """A repository's files; where the Hub can't be reached, those that are in the cache."""
    try:
        return set(list_repo_files(repository))
    except Exception as error:  # the client's failures have no common base
        if cached := _cached_files(repository):
            return cached
        raise UsageError(
            f"no file or folder {repository!r}, and as a Hub id it failed: {_cause(error)}"
        ) from None


def download(repository: str, name: str) -> Path:
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        raise BlockforgeError(f"cannot fetch {name} of {repository}: {_cause(error)}") from None


def _cached_files(repository: str) -> set[str]:
    try:
        folder = Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))
    except (OSError, ValueError):
        return set()
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _cause(error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return "the model is gated; accept its terms on the Hub, then run `hf auth login`"
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return "there is no such model, or it is private and needs `hf auth login`"
    return str(error).strip().partition("\n")[0] or type(error).__name__
