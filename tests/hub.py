"""The Hub's commit API on the loopback interface, for the real `huggingface_hub` to talk to.

Each route follows the request that the client's source makes and the answer that it parses.
"""

import base64
import hashlib
import json
import re
import socket
import threading
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

WRITER, READER = "hf_" + "w" * 34, "hf_" + "r" * 34
USER, ORGANISATION = "tester", "org"
SIGNATURE = "presigned-secret"
_LARGE = (".safetensors", ".bin", ".model")
_PART_BYTES = 16_000  # above it, an upload goes in parts
_REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        self.status, self.message, self.code = status, message, code


@dataclass
class Commit:
    files: dict
    title: str
    parent: "Commit | None" = None

    @property
    def id(self):
        return hashlib.sha1(
            repr((sorted(self.files.items()), self.title, self.parent and self.parent.id)).encode()
        ).hexdigest()

    @property
    def history(self):
        return [self, *(self.parent.history if self.parent else ())]


@dataclass
class Repository:
    private: bool
    branches: dict = field(default_factory=lambda: {"main": Commit({".gitattributes": b""}, "initial commit")})
    tags: dict = field(default_factory=dict)

    def at(self, revision):
        commits = {commit.id: commit for tip in self.branches.values() for commit in tip.history}
        if (found := (commits | self.tags | self.branches).get(unquote(revision))) is None:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return found

    def commit(self, changes, title="by hand", branch="main"):
        """`None` deletes a file."""
        tip = self.branches[branch]
        files = {name: data for name, data in (tip.files | changes).items() if data is not None}
        self.branches[branch] = Commit(files, title, tip)

    def files(self, branch="main"):
        return {name: data for name, data in self.branches[branch].files.items() if name != ".gitattributes"}

    def titles(self, branch="main"):
        return [commit.title for commit in reversed(self.branches[branch].history[:-1])]

    def download(self, folder, branch="main"):
        for name, data in self.files(branch).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if name.endswith(_LARGE):
        entry |= {
            "oid": "0" * 40,
            "lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130},
        }
    return entry


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.objects, self.parts = {}, {}, {}
        self.received = []  # each request's route, and all its bytes but the headers
        self.before = {}  # by route: called first, and may raise a `Refusal`
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __getitem__(self, name):
        return self.repositories[name]

    def create(self, name, private=True):
        return self.repositories.setdefault(name, Repository(private))

    def refuse(self, route, status, message="refused"):
        def refusal():
            raise Refusal(status, message)

        self.before[route] = refusal

    @property
    def environment(self):
        switches = {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": WRITER, **switches}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    ROUTES = (
        ("GET", r"/api/whoami-v2", "whoami"),
        ("POST", r"/api/repos/create", "create"),
        ("POST", r"/api/validate-yaml", "validate"),
        ("GET", rf"/api/models/{_REPO}/refs", "refs"),
        ("GET", rf"/api/models/{_REPO}/commits/(?P<revision>[^/]+)", "commits"),
        ("GET", rf"/api/models/{_REPO}/tree/(?P<revision>[^/]+)(?P<folder>/.*)?", "tree"),
        ("POST", rf"/api/models/{_REPO}/branch/(?P<name>[^/]+)", "branch"),
        ("POST", rf"/api/models/{_REPO}/preupload/(?P<revision>[^/]+)", "preupload"),
        ("POST", rf"/api/models/{_REPO}/commit/(?P<revision>[^/]+)", "commit"),
        ("GET", rf"/api/models/{_REPO}(/revision/(?P<revision>[^/]+))?", "info"),
        ("POST", rf"/{_REPO}\.git/info/lfs/objects/batch", "batch"),
        ("PUT", r"/storage/(?P<oid>\w+)/(?P<part>\d+)", "upload"),
        ("POST", r"/storage/(?P<oid>\w+)/0", "complete"),
        ("GET HEAD", rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)", "resolve"),
    )

    def log_message(self, *_):
        pass

    def _read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            chunks.append(chunk)
        return b"".join(chunks)

    def _answer(self):
        self.body, self.extra, status = self._read_body(), {}, 200
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            matches = (
                (re.fullmatch(path, urlsplit(self.path).path), route)
                for verbs, path, route in self.ROUTES
                if self.command in verbs
            )
            match, route = next((each for each in matches if each[0]), (None, "unknown"))
            self.server.received.append((route, self.path.encode() + self.body))
            if not match:
                raise Refusal(404, "Repository not found", "RepoNotFound")
            self.server.before.get(route, lambda: None)()
            answer = getattr(self, route)(**{key: value for key, value in match.groupdict().items() if value})
        except Refusal as refusal:
            status, answer = refusal.status, {"error": refusal.message}
            self.extra = {"X-Error-Message": refusal.message} | ({"X-Error-Code": refusal.code} if refusal.code else {})
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **self.extra}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_POST = do_PUT = _answer

    def _require_writer(self, name):
        self.whoami()
        if self.token != WRITER or name.partition("/")[0] not in (USER, ORGANISATION):
            raise Refusal(403, "Forbidden: you must use a write token with rights there")

    def _repository(self, name, writes=False):
        found = self.server.repositories.get(name)
        if found is None or (found.private and self.token not in (WRITER, READER)):
            raise Refusal(404, "Repository not found", "RepoNotFound")
        if writes:
            self._require_writer(name)
        return found

    def whoami(self):
        if self.token not in (WRITER, READER):
            raise Refusal(401, "Invalid credentials in Authorization header")
        role = "write" if self.token == WRITER else "read"
        return {"name": USER, "orgs": [{"name": ORGANISATION}], "auth": {"accessToken": {"role": role}}}

    def create(self):
        request = json.loads(self.body)
        self._require_writer(name := f"{request['organization'] or USER}/{request['name']}")
        self.server.create(name, bool(request.get("private")) or request.get("visibility") == "private")
        return {"url": f"{self.server.url}/{name}"}

    def validate(self):
        return {}

    def info(self, repo, revision="main"):
        repository = self._repository(repo)
        commit = repository.at(revision)
        return {
            "id": repo,
            "private": repository.private,
            "sha": commit.id,
            "siblings": [{"rfilename": name} for name in commit.files],
        }

    def refs(self, repo):
        def listed(refs):
            return [{"name": name, "ref": f"refs/heads/{name}", "targetCommit": tip.id} for name, tip in refs.items()]

        repository = self._repository(repo)
        return {"branches": listed(repository.branches), "tags": listed(repository.tags), "converts": []}

    def commits(self, repo, revision):
        rest = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
        return [{"id": each.id, "title": each.title, **rest} for each in self._repository(repo).at(revision).history]

    def tree(self, repo, revision, folder="/"):
        files = self._repository(repo).at(revision).files
        folders = {name.rpartition("/")[0] for name in files} - {""}
        entries = [
            *(_entry(*file) for file in files.items()),
            *({"type": "directory", "path": name, "oid": "0" * 40} for name in folders),
        ]
        return [entry for entry in entries if entry["path"].startswith(unquote(folder)[1:])]

    def branch(self, repo, name):
        repository = self._repository(repo, writes=True)
        if unquote(name) in repository.branches:
            raise Refusal(409, "Reference already exists")
        repository.branches[unquote(name)] = repository.at(json.loads(self.body).get("startingPoint", "main"))
        return {}

    def preupload(self, repo, revision):
        files, request = self._repository(repo, writes=True).at(revision).files, json.loads(self.body)
        ignored = (request.get("gitIgnore") or files.get(".gitignore", b"").decode()).split()

        def verdict(name):
            entry = _entry(name, files[name]) if name in files else {}
            return {
                "path": name,
                "uploadMode": "lfs" if name.endswith(_LARGE) else "regular",
                "shouldIgnore": any(fnmatch(name, pattern) for pattern in ignored),
                "oid": entry.get("lfs", entry).get("oid"),
            }

        return {"files": [verdict(file["path"]) for file in request["files"]]}

    def batch(self, repo):
        self._repository(repo, writes=True)
        objects = json.loads(self.body)["objects"]
        for each in (each for each in objects if each["oid"] not in self.server.objects):
            urls = [
                f"{self.server.url}/storage/{each['oid']}/{part}?X-Amz-Signature={SIGNATURE}"
                for part in range(1 + -(-each["size"] // _PART_BYTES))
            ]
            parts = {"chunk_size": str(_PART_BYTES), **{str(part): url for part, url in enumerate(urls) if part}}
            each["actions"] = {"upload": {"href": urls[0], "header": parts if each["size"] > _PART_BYTES else {}}}
        return {"transfer": "basic", "objects": objects}

    def _store(self, oid, data):
        if hashlib.sha256(data).hexdigest() != oid:
            raise Refusal(400, "The content does not match its SHA-256")
        self.server.objects[oid] = data

    def upload(self, oid, part):
        self.server.parts[oid, int(part)], self.extra = self.body, {"ETag": part}
        if part == "0":
            self._store(oid, self.body)
        return b""

    def complete(self, oid):
        self._store(
            oid, b"".join(self.server.parts[oid, part["partNumber"]] for part in json.loads(self.body)["parts"])
        )
        return {}

    def commit(self, repo, revision):
        repository, changes = self._repository(repo, writes=True), {}
        header, *lines = map(json.loads, self.body.splitlines())
        tip = repository.at(revision)
        if header["value"].get("parentCommit", tip.id) != tip.id:
            raise Refusal(412, "A commit has happened since")
        for line in lines:
            name = line["value"]["path"]
            if line["key"] == "deletedFile" and name not in tip.files:
                raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
            changes[name] = {
                "file": lambda value: base64.b64decode(value["content"]),
                "lfsFile": lambda value: self.server.objects[value["oid"]],
                "deletedFile": lambda value: None,
            }[line["key"]](line["value"])
        repository.commit(changes, header["value"]["summary"], unquote(revision))
        commit = repository.at(revision).id
        return {"commitUrl": f"{self.server.url}/{repo}/commit/{commit}", "commitOid": commit}

    def resolve(self, repo, revision, name):
        commit = self._repository(repo).at(revision)
        if (data := commit.files.get(unquote(name))) is None:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        self.extra = {"X-Repo-Commit": commit.id, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        return data


def serve(monkeypatch, home):
    """A hub, with `huggingface_hub` turned to it. The library reads its settings once, when it is imported."""
    import huggingface_hub
    from huggingface_hub import constants, file_download
    from transformers.utils import hub as transformers_hub

    hub = Hub()
    for name, value in (hub.environment | {"HF_HOME": str(home)}).items():
        monkeypatch.setenv(name, value)
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    # Releases before 1.0 keep a copy of it.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", settings["HUGGINGFACE_CO_URL_TEMPLATE"], False)
    monkeypatch.setattr(transformers_hub, "_hf_api", None, False)  # its shared client keeps its first endpoint
    assert huggingface_hub.HfApi().endpoint == hub.url and huggingface_hub.hf_hub_url("a/b", "c").startswith(hub.url)
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"A test of the Hub was about to reach {host}.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    return hub
