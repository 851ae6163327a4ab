"""A folder on the Hugging Face Hub, through the Hub's client, which caches and shows progress."""

import re
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    get_session,
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from blockforge.errors import BlockforgeError, UsageError, printable
from blockforge.sources.atomic import replacing
from blockforge.sources.folders import Folder, is_pipeline
from blockforge.sources.headers import Header, ReadBytes, parse_header

# With a copy in the cache, the Hub gets this many seconds to say whether there is a newer one.
SECONDS_IF_CACHED = 10
_FIRST_BYTES = 2**17  # enough for most headers, which then take one request

_ADVICE = {
    401: "check your token with `hf auth whoami`",
    403: "your token lacks the permission, or a proxy forbids it",
    429: "wait and try again; `hf auth login` raises the limit",
}


class HubFolder(Folder):
    """`owner/name[/folder or file][@revision]`. All its files come from one commit."""

    is_remote = True

    def __init__(self, hub_id: str) -> None:
        path, _, self._revision = hub_id.partition("@")
        parts = path.split("/")
        self._repository, inside = "/".join(parts[:2]), parts[2:]
        self._commit, files = self._resolve(hub_id)
        chosen = inside.pop() if "/".join(inside) in files else None
        if not inside and not chosen and is_pipeline(files.__contains__):
            inside = ["transformer"]
        self._start = "".join(f"{part}/" for part in inside)
        names = {file.removeprefix(self._start) for file in files if file.startswith(self._start)}
        if not names:
            raise BlockforgeError(
                f"{self._repository} on the Hub has no file or folder {'/'.join(inside)!r}"
                + self.why_incomplete
            )
        super().__init__(names, chosen)
        self._headers: dict[str, Header] = {}
        self._is_recorded = self._revision == self._commit

    def label_of(self, name: str | None) -> str:
        path = f"{self._repository}/{self._start}{name or ''}".rstrip("/")
        return f"{path}@{self._revision}" if self._revision else path

    def fetch(self, name: str) -> Path:
        file = self._start + name
        try:
            path = Path(hf_hub_download(self._repository, file, revision=self._commit))
        except Exception as error:  # the client's failures have no common base
            raise self._fetch_error(name, error) from None
        if not self._is_recorded:
            self._is_recorded = True
            self._record_revision(repository_cache=path.parents[file.count("/") + 2])
        return path

    def header(self, name: str) -> Header:
        if name not in self._headers:
            # The client's own parser doesn't tell the file's size, so it can't see truncation.
            self._headers[name] = (
                self.local_header(name)
                if self._is_cached(name)
                else parse_header(self.label_of(name), *self.peek(name))
            )
        return self._headers[name]

    def peek(self, name: str) -> tuple[int, ReadBytes]:
        if self._is_cached(name):
            return super().peek(name)
        first, size = self._read_range(name, 0, _FIRST_BYTES)

        def read(offset: int, count: int) -> bytes:
            start, end = max(offset, len(first)), min(offset + count, size)
            rest = self._read_range(name, start, end)[0] if start < end else b""
            return first[offset:end] + rest

        return size, read

    def _is_cached(self, name: str) -> bool:
        path = try_to_load_from_cache(self._repository, self._start + name, revision=self._commit)
        return isinstance(path, str)

    def _resolve(self, hub_id: str) -> tuple[str, set[str]]:
        """The revision's commit and files. If the Hub fails, those that are in the cache."""
        revision = self._revision or None
        cached = _cached_snapshot(self._repository, revision)
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        try:
            info = HfApi().model_info(
                self._repository,
                revision=revision,
                timeout=min(timeout, SECONDS_IF_CACHED) if cached else timeout,
            )
            if not (info.sha and re.fullmatch("[0-9a-f]{40}", info.sha)):
                raise ValueError("the server named no commit")
            return info.sha, {file.rfilename for file in info.siblings or ()}
        except Exception as error:
            if cached and not isinstance(error, RevisionNotFoundError):
                self.why_incomplete = f". Only cached files can be used: {_cause(error)}"
                return cached
            raise UsageError(
                f"no file or folder {hub_id!r}, and as a Hub id it failed: {_cause(error)}"
            ) from None

    def _record_revision(self, repository_cache: Path) -> None:
        """Write the revision's commit into the cache, where it is looked up offline.

        The client does this itself only for a file that is fetched by the revision's name.
        """
        ref = repository_cache / "refs" / (self._revision or constants.DEFAULT_REVISION)
        with suppress(OSError):  # the cache may be read-only
            if not ref.exists() or ref.read_bytes() != self._commit.encode():
                ref.parent.mkdir(parents=True, exist_ok=True)
                with replacing(ref) as file:
                    file.write(self._commit.encode())

    def _read_range(self, name: str, start: int, end: int) -> tuple[bytes, int]:
        """These bytes of a file, or those of them that it has, and the size of the whole file."""
        url = hf_hub_url(self._repository, self._start + name, revision=self._commit)
        asked = {"range": f"bytes={start}-{end - 1}", "accept-encoding": "identity"}
        headers, timeout = build_hf_headers(headers=asked), constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
                if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return b"", 0  # an empty file
                hf_raise_for_status(response)
                # A mirror may ignore the range and send the whole file. We stop reading early.
                is_part = response.status_code == HTTPStatus.PARTIAL_CONTENT
                stated = response.headers.get("content-range" if is_part else "content-length", "")
                if not (size := stated.rpartition("/")[2]).isdecimal():
                    raise ValueError("the server did not state the file's size")
                content, skipped = bytearray(), start if is_part else 0
                for chunk in response.iter_bytes():
                    content += chunk
                    if skipped + len(content) >= end:
                        break
                return bytes(content[start - skipped : end - skipped]), int(size)
        except Exception as error:
            raise self._fetch_error(name, error) from None

    def _fetch_error(self, name: str, error: Exception) -> BlockforgeError:
        return BlockforgeError(f"cannot fetch {printable(self.label_of(name))}: {_cause(error)}")


def _cached_snapshot(repository: str, revision: str | None) -> tuple[str, set[str]] | None:
    """The commit that the cache has for a revision, and the files that it has of that commit."""
    try:
        folder = Path(
            snapshot_download(
                repository, revision=revision, local_files_only=True, allow_patterns=[]
            )
        )
    except (OSError, ValueError):
        return None
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    return (folder.name, files) if files else None


def _cause(error: BaseException) -> str:
    # The client words every failed look-up of a file as a lost connection.
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, GatedRepoError):
        return "the model is gated; accept its terms on the Hub, then run `hf auth login`"
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return "there is no such model, or it is private and needs `hf auth login`"
    if isinstance(error, RevisionNotFoundError):
        return "there is no such revision; it comes last, as in owner/name/folder@revision"
    if isinstance(error, OfflineModeIsEnabled):
        return "offline mode is on (HF_HUB_OFFLINE)"
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        answer = f"the Hub answered {status} {error.response.reason_phrase}".rstrip()
        details = [answer, (error.server_message or "")[:200], _ADVICE.get(status)]
        return printable("; ".join(filter(None, details)))
    detail = str(error).strip().partition("\n")[0]
    return printable(f"{detail} ({type(error).__name__})".lstrip())
