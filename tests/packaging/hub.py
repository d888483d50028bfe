"""A stand-in Hub on loopback: the routes that huggingface_hub and kernels call, for one repository."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO_ID = "stand-in/lanewise"


class Refusal(Exception):
    def __init__(self, status, code):
        self.status, self.code = status, code


class Hub:
    def __init__(self):
        self.url = None
        self.commits = {}  # By hash: every file's bytes.
        self.branches = {}  # By name: the hashes of its commits, oldest first.
        self.uploads = {}  # Large files, by SHA-256.
        self.requests = []
        self.hang_up_on = None  # A pattern: matching requests lose their connection halfway.
        self.before_commit = None

    def files(self, revision):
        return self.commits[self._resolve(revision)]

    def add_commit(self, branch, files):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.branches.setdefault(branch, []).append(commit)
        return commit

    def answer(self, request, body):
        """Returns a JSON value, or a file's bytes with its headers."""
        routes = {
            "POST /api/repos/create": self._create_repo,
            "POST /api/validate-yaml": lambda body: {},
            f"GET /api/kernels/{REPO_ID}/refs": self._refs,
            f"GET /api/kernels/{REPO_ID}/revision/([^/]+)": self._info,
            f"GET /api/kernels/{REPO_ID}/tree/([^/]+)/?(.*)": self._tree,
            f"(?:GET|HEAD) /kernels/{REPO_ID}/resolve/([^/]+)/(.+)": self._download,
            f"POST /api/kernels/{REPO_ID}/branch/(.+)": self._create_branch,
            f"POST /api/kernels/{REPO_ID}/preupload/(.+)": self._upload_modes,
            f"POST /kernels/{REPO_ID}.git/info/lfs/objects/batch": self._upload_addresses,
            "PUT /uploads/(.+)": self._upload,
            f"POST /api/kernels/{REPO_ID}/commit/(.+)": self._commit,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, request):
                if REPO_ID in request and not self.branches:
                    raise Refusal(404, "RepoNotFound")
                return route(body, *map(unquote, match.groups()))
        raise Refusal(404, "UnknownRoute")

    def _resolve(self, revision):
        if revision in self.branches:
            return self.branches[revision][-1]
        if revision in self.commits:
            return revision
        raise Refusal(404, "RevisionNotFound")

    def _create_repo(self, body):
        asked = json.loads(body)
        assert (f"{asked['organization']}/{asked['name']}", asked["type"]) == (REPO_ID, "kernel")
        if not self.branches:
            self.add_commit("main", {".gitattributes": b"*.so filter=lfs\n"})
        return {"url": f"{self.url}/kernels/{REPO_ID}"}

    def _refs(self, body):
        refs = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": history[-1]}
            for name, history in self.branches.items()
        ]
        return {"branches": refs, "tags": [], "converts": []}

    def _info(self, body, revision):
        siblings = [{"rfilename": name} for name in self.files(revision)]
        return {"id": REPO_ID, "sha": self._resolve(revision), "siblings": siblings}

    def _tree(self, body, revision, folder):
        """A folder's subfolders, or at the root every file, which are the two ways it is asked."""
        files = self.files(revision)
        if not folder:
            return [
                {"type": "file", "path": name, "size": len(data), "oid": _git_hash(data)}
                for name, data in files.items()
            ]
        inside = {match[0] for name in files if (match := re.match(rf"{folder}/[^/]+", name))}
        if not inside:
            raise Refusal(404, "EntryNotFound")
        return [{"type": "directory", "path": name, "oid": "0" * 40} for name in sorted(inside)]

    def _download(self, body, revision, name):
        if (data := self.files(revision).get(name)) is None:
            raise Refusal(404, "EntryNotFound")
        return data, {"ETag": f'"{_git_hash(data)}"', "X-Repo-Commit": self._resolve(revision)}

    def _create_branch(self, body, name):
        if name in self.branches:
            raise Refusal(409, "BranchExists")
        self.branches[name] = list(self.branches["main"])
        return {}

    def _upload_modes(self, body, revision):
        present = self.files(revision)
        modes = []
        for name in (file["path"] for file in json.loads(body)["files"]):
            is_large = name.endswith(".so")
            modes.append(
                {"path": name, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
            )
            if name in present:
                data = present[name]
                modes[-1]["oid"] = hashlib.sha256(data).hexdigest() if is_large else _git_hash(data)
        return {"files": modes}

    def _upload_addresses(self, body):
        objects = json.loads(body)["objects"]
        for each in objects:
            if each["oid"] not in self.uploads:
                each["actions"] = {"upload": {"href": f"{self.url}/uploads/{each['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def _upload(self, body, digest):
        assert hashlib.sha256(body).hexdigest() == digest
        self.uploads[digest] = body
        return {}

    def _commit(self, body, branch):
        if self.before_commit:
            self.before_commit()
        files = dict(self.files(branch))
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header":
                if value.get("parentCommit") not in (None, self._resolve(branch)):
                    raise Refusal(412, "BranchMoved")
            elif kind == "deletedFile":
                del files[value["path"]]
            else:
                is_large = kind == "lfsFile"
                files[value["path"]] = (
                    self.uploads[value["oid"]] if is_large else base64.b64decode(value["content"])
                )
        commit = self.add_commit(branch, files)
        return {"commitOid": commit, "commitUrl": f"{self.url}/kernels/{REPO_ID}/commit/{commit}"}


def _git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        hub, request = self.server.hub, f"{self.command} {urlsplit(self.path).path}"
        hub.requests.append(request)
        length = int(self.headers.get("Content-Length", 0))
        if hub.hang_up_on and re.search(hub.hang_up_on, request):
            self.rfile.read(length // 2)
            return
        try:
            status, answer = 200, hub.answer(request, self.rfile.read(length))
        except Refusal as refusal:
            status, answer = refusal.status, (refusal.code.encode(), {"X-Error-Code": refusal.code})
        data, headers = answer if isinstance(answer, tuple) else (json.dumps(answer).encode(), {})
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *arguments):
        pass


@contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub()
        server.hub.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05})
        thread.start()
        try:
            yield server.hub
        finally:
            server.shutdown()
            thread.join()
