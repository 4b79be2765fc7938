"""One branch of a model repository, and all that is asked of `huggingface_hub` about it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from zero2hf.core.results import Push
from zero2hf.errors import Error, OutputError
from zero2hf.filesystems.base import is_local
from zero2hf.filesystems.files import opened, require_unchanged
from zero2hf.push.privacy import without_credentials
from zero2hf.tensors import SourceFile
from zero2hf.text import some

MAIN = "main"
Content = bytes | SourceFile

_LOG_IN = "Run `hf auth login` with a token that may write, or set HF_TOKEN."
_AGAIN = "Run again: what was uploaded is not sent twice."
_ADVICE = {
    401: _LOG_IN,
    403: f"Check the name and your role there. {_LOG_IN}",
    404: "Check the name.",
    412: f"Someone else committed meanwhile. {_AGAIN}",
}


class HubError(OutputError):
    """The Hub refused, or could not be reached."""


@contextmanager
def _asking(failure: str, retry: str = "Check the connection and HF_ENDPOINT, and run again.") -> Iterator[None]:
    """The library's messages run over many lines, and may hold signed URLs."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        text = getattr(cause, "server_message", None) or str(cause) or type(cause).__name__
        reason = re.sub(r"\?\S+", "", without_credentials(" ".join(text.split())))[:300].rstrip(".")
        advice = _ADVICE.get(status or 0, retry)
        raise HubError(f"{failure}: {reason}{f' (HTTP {status})' if status else ''}. {advice}") from error


@contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    from huggingface_hub import utils

    hides = not shown and not utils.are_progress_bars_disabled()
    if hides:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            utils.enable_progress_bars()


def _is_stored(addition: Any, entry: Any) -> bool:
    """Whether a file of the repository's tree has the content of `addition`."""
    if entry is None or entry.size != addition.upload_info.size:
        return False
    if entry.lfs:
        return bool(entry.lfs.sha256 == addition.upload_info.sha256.hex())
    with addition.as_file() as file:
        blob = b"blob %d\0" % entry.size + file.read()
    return entry.blob_id in (hashlib.sha1(blob).hexdigest(), hashlib.sha256(blob).hexdigest())


class Account:
    """Whoever is logged in. The endpoint and the token come from `huggingface_hub`'s own settings."""

    def __init__(self) -> None:
        from huggingface_hub import HfApi, get_token

        if not get_token():
            raise HubError(f"--push-to-hub needs a token, and there is none. {_LOG_IN}")
        self.api = HfApi()
        with _asking("The token could not be checked with the Hub"):
            self._user = self.api.whoami()

    def has_model(self, name: str) -> bool:
        with _asking(f"The Hub could not be asked for the base model {name}"):
            return bool(self.api.repo_exists(name))

    def open(self, name: str, revision: str, public: bool, dry_run: bool) -> Branch:
        """Make sure that this account may commit there. That creates the repository: nothing else would tell."""
        from huggingface_hub import CommitOperationAdd

        name = name if "/" in name else f"{self._user['name']}/{name}"
        with _asking(f"{self._user['name']} cannot push to {name}"):
            if not self.api.repo_exists(name):
                if dry_run:
                    self._require_role(name)
                    return Branch(self.api, name, revision, not public)
                self.api.create_repo(name, private=not public, exist_ok=True)
            # The Hub answers this only to those who may write. It uploads nothing.
            self.api.preupload_lfs_files(name, [CommitOperationAdd("README.md", b"")])
            if revision in (tag.name for tag in self.api.list_repo_refs(name).tags):
                raise HubError(f"{revision} is a tag of {name}, and takes no commit. Give --revision a branch.")
            return Branch(self.api, name, revision, bool(self.api.repo_info(name).private))

    def _require_role(self, name: str) -> None:
        owners = [self._user["name"], *(each["name"] for each in self._user.get("orgs", ()))]
        reads_only = self._user.get("auth", {}).get("accessToken", {}).get("role") == "read"
        if reads_only or name.partition("/")[0].lower() not in map(str.lower, owners):
            raise HubError(f"{self._user['name']} cannot create {name} with this token. {_ADVICE[403]}")


@dataclass
class Branch:
    """As it was when it was first read. A commit fails if it has moved since."""

    api: Any
    repository: str
    name: str
    private: bool

    def _failing(self) -> Any:
        return _asking(f"The push to {self.repository} failed", _AGAIN)

    def result(self, status: Any, commit: str | None = None) -> Push:
        url = commit and f"{self.api.endpoint}/{self.repository}/commit/{commit}"
        return Push(status, self.repository, self.name, self.private, commit, url and without_credentials(url))

    @cached_property
    def _tip(self) -> str | None:
        with self._failing():
            branches = self.api.list_repo_refs(self.repository).branches
        return next((str(each.target_commit) for each in branches if each.name == self.name), None)

    @cached_property
    def _parent(self) -> str:
        """A new branch starts at the first commit, so that it never shows `main`'s model under its own name."""
        with self._failing():
            return self._tip or str(self.api.list_repo_commits(self.repository)[-1].commit_id)

    def _tree(self, commit: str) -> dict[str, Any]:
        with self._failing():
            entries = self.api.list_repo_tree(self.repository, recursive=True, revision=commit)
            return {entry.path: entry for entry in entries if hasattr(entry, "blob_id")}

    @cached_property
    def files(self) -> dict[str, Any]:
        return self._tree(self._parent)

    def read(self, name: str) -> bytes | None:
        """A small file, without leaving it in the user's cache."""
        from huggingface_hub import get_session, hf_hub_url, utils

        if name not in self.files:
            return None
        with self._failing():
            url = hf_hub_url(self.repository, name, revision=self._parent, endpoint=self.api.endpoint)
            response = get_session().get(url, headers=utils.build_hf_headers(), timeout=60)
            utils.hf_raise_for_status(response)
            return bytes(response.content)

    def commit(self, files: Mapping[str, Content], stale: Collection[str], message: str, progress: bool) -> Push:
        """Add `files` and delete `stale`, all or nothing, and then check what the branch holds."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        def readable(content: Content) -> Path | Any:
            if isinstance(content, bytes):
                return content
            return content.path if is_local(content.path) else streams.enter_context(opened(content.path))[1]

        def lacking(tree: Mapping[str, Any]) -> Iterator[str]:
            return (each.path_in_repo for each in additions if not _is_stored(each, tree.get(each.path_in_repo)))

        with ExitStack() as streams, _progress_bars(progress), self._failing():
            additions = [CommitOperationAdd(name, readable(content)) for name, content in files.items()]
            additions.sort(key=lambda each: each.upload_info.size)  # a small file that differs spares hashing the rest
            is_there = not stale and not any(lacking(self.files))
            if not self._tip:
                self.api.create_branch(self.repository, branch=self.name, revision=self._parent, exist_ok=True)
            if is_there:
                return self.result("already pushed", self._parent)
            # Whatever the repository's .gitignore lists would be left out in silence.
            self.api.preupload_lfs_files(
                self.repository, additions, revision=self.name, free_memory=False, gitignore_content="\n"
            )
            for content in files.values():
                if isinstance(content, SourceFile):
                    require_unchanged(content)
            operations = [*additions, *map(CommitOperationDelete, stale)]
            commit = self.api.create_commit(
                self.repository, operations, commit_message=message, revision=self.name, parent_commit=self._parent
            ).oid
            if absent := list(lacking(self._tree(commit))):
                raise HubError(f"{self.repository} lacks {some(absent)} after the commit. Push again.")
        return self.result("pushed", commit)
