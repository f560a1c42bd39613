"""A loopback stand-in for W&B's server that answers the calls its client makes, and a reader of offline runs."""

import base64
import gzip
import json
import re
import struct
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

KEY = "k" * 40
SHARE_TOKEN = "a-secret-share-token"
ENTITY, MISSING_ENTITY = "a-team", "nobody"


class WandbServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.reports, self.uploads, self.artifacts = {}, {}, {}, []
        self.history, self.summaries = defaultdict(dict), {}
        self.received, self.calls, self.unknown_calls = [], [], []
        self.trouble = {}
        """By call: what to do in place of the next answers, each an HTTP status or 'drop'."""
        self.is_down = False
        self.refused_uploads = None
        """A part of their names."""
        self.deleted = {}
        """By run id: the HTTP status that refuses it from then on."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that was killed mid-call is no error of this server's."""

    def rows(self, run_id):
        return [row for _, row in sorted(self.history[run_id].items())]

    def delete(self, run_id, status=409):
        """W&B has answered a deleted id with 409, which the client tries again, and with 410."""
        for kept in (self.runs, self.history, self.summaries):
            kept.pop(run_id, None)
        self.deleted[run_id] = status

    def stream(self, run_id, files):
        if history := files.get("wandb-history.jsonl"):
            self.history[run_id] |= dict(enumerate(map(json.loads, history["content"]), history["offset"]))
        if summary := files.get("wandb-summary.json"):
            self.summaries[run_id] = json.loads(summary["content"][-1])
        return {}

    def answer(self, call, given):
        entity = given.get("entity") or given.get("entityName") or ENTITY
        project = {"id": "p", "name": "klrepro", "entityName": entity, "entity": {"id": "e", "name": entity}}
        match call:
            case "Viewer" | "GetDefaultEntity":
                return {"viewer": {"id": "u", "entity": ENTITY, "username": "a-user", "teams": {"edges": []}}}
            case "ServerFeaturesQuery":
                return {"serverInfo": {"features": []}}
            case "RunState" | "RunStoppedStatus" | "ProjectAcceptsSummaryDelta":
                return {"project": {"run": {"stopped": False}, "acceptsSummaryDelta": False}}
            case "XXHashDigestsEnabled" | "OrganizationCoreWeaveOrganizationID":
                return {"entity": None}
            case "RunResumeStatus":
                return {"model": project | {"bucket": self._resumed(given["name"])}}
            case "UpsertBucket":
                id = given.get("name") or given["id"]
                self.runs[id] = self.runs.get(id, {}) | {key: value for key, value in given.items() if value}
                bucket = {"id": id, "name": id, "displayName": self.runs[id].get("displayName"), "project": project}
                return {"upsertBucket": {"bucket": bucket, "inserted": True}}
            case "CreateRunFiles":
                files = [
                    {"name": name, "uploadUrl": f"{self.url}/upload/{given['run']}/{name}"} for name in given["files"]
                ]
                return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
            case "CreateArtifact":
                self.artifacts.append(given["input"]["artifactCollectionName"])
                artifact = {"id": f"a{len(self.artifacts)}", "state": "PENDING", "artifactSequence": {}}
                return {"createArtifact": {"artifact": artifact}}
            case "CreateArtifactManifest":
                file = {
                    "id": "f",
                    "uploadUrl": f"{self.url}/upload/{given['artifactID']}/manifest",
                    "uploadHeaders": [],
                }
                return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": file}}}
            case "CreateArtifactFiles":
                nodes = [
                    {
                        "uploadUrl": f"{self.url}/upload/{file['artifactID']}/{file['name']}",
                        "artifact": {"id": file["artifactID"]},
                    }
                    for file in given["input"]["artifactFiles"]
                ]
                return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}
            case "CommitArtifact":
                return {"commitArtifact": {"artifact": {"id": given["artifactID"], "digest": "d"}}}
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "ArtifactByID":
                collection = {"name": self.artifacts[-1], "project": project | {"internalId": "p"}}
                return {"artifact": _COMMITTED | {"id": given["id"], "artifactSequence": collection}}
            case "GetProjects":
                node = project | {
                    "__typename": "Project",
                    "createdAt": "2026-01-01T00:00:00",
                    "isBenchmark": False,
                    "user": None,
                }
                return {"models": {"pageInfo": _LAST_PAGE, "edges": [{"node": node}]}}
            case "ProjectViews":
                edges = [{"node": view, "cursor": id} for id, view in self.reports.items()]
                return {"project": {"allViews": {"edges": edges, "pageInfo": _LAST_PAGE}}}
            case "upsertView":
                id = given["id"] or f"report{len(self.reports)}"
                self.reports[id] = {key: given[key] for key in ("name", "displayName", "description", "spec")} | {
                    "id": id
                }
                return {"upsertView": {"view": self.reports[id] | {"project": project}, "inserted": not given["id"]}}
            case "ViewAccessTokens":
                return {"view": {"accessTokens": []}}
            case "createAccessToken":
                return {"createAccessToken": {"accessToken": {"token": SHARE_TOKEN, "type": "PUBLIC"}}}
        self.unknown_calls.append(call)
        return {}

    def _resumed(self, id):
        if id not in self.runs:
            return None
        rows = self.rows(id)
        return {
            "id": id,
            "name": id,
            "config": self.runs[id].get("config", "{}"),
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": json.dumps(self.summaries.get(id, {})),
            "historyLineCount": len(rows),
            "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            "eventsTail": "[]",
            "logLineCount": 0,
            "eventsLineCount": 0,
        }


_COMMITTED = (
    {"state": "COMMITTED", "artifactType": {"name": "summary"}, "digest": "d", "createdAt": "2026-01-01T00:00:00"}
    | dict.fromkeys(("description", "metadata", "historyStep", "commitHash", "updatedAt"))
    | dict.fromkeys(("versionIndex", "ttlDurationSeconds", "ttlIsInherited", "size", "fileCount"), 0)
    | {"tags": [], "aliases": []}
)
_LAST_PAGE = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}


class _Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        name, body = unquote(self.path.removeprefix("/upload/")), self._body()
        if self.server.refused_uploads and self.server.refused_uploads in name:
            return self._send(400, {})
        self.server.calls.append("upload")
        self.server.uploads[name] = body
        self._send(200, {})

    def do_POST(self):
        server, request = self.server, json.loads(self._body())
        call = re.search(r"(?:query|mutation) (\w+)", request["query"])[1] if "query" in request else "file_stream"
        server.calls.append(call)
        trouble = server.trouble[call].pop(0) if server.trouble.get(call) else None
        if trouble == "drop" or server.is_down:
            self.close_connection = True
        elif self.headers["Authorization"] != "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode():
            self._send(401, {"errors": [{"message": "user is not logged in"}]})
        elif trouble:
            self._send(trouble, {"errors": [{"message": "not now"}]})
        elif call == "UpsertBucket" and request["variables"].get("entity") == MISSING_ENTITY:
            self._send(404, {"errors": [{"message": f"entity {MISSING_ENTITY} not found during upsertBucket"}]})
        elif call == "UpsertBucket" and (id := request["variables"].get("name")) in server.deleted:
            message = f"run {id} was previously created and deleted; try a new run id"
            self._send(server.deleted[id], {"errors": [{"message": message}]})
        elif call == "file_stream":
            self._send(200, server.stream(self.path.split("/")[-2], request.get("files", {})))
        else:
            try:
                self._send(200, {"data": server.answer(call, request.get("variables") or {})})
            except KeyError as error:  # the client would try a dropped call again for minutes
                self._send(400, {"errors": [{"message": f"the stand-in misread {call}: {error}"}]})

    def _body(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.received.append(f"{self.path}\n{self.headers}".encode() + body)
        return body

    def _send(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def read_offline_history(folder):
    """Of the newest offline run. Its file is a LevelDB log of the client's protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, pending, rows = max(folder.glob("wandb/offline-*/*.wandb")).read_bytes(), 7, b"", []
    while position + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        position += (room := -position % 32768) * (room < 7)
        if kind in (1, 4):  # a whole record, or the last part of one
            record, pending = Record.FromString(pending), b""
            if record.HasField("history"):
                rows.append(
                    {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
                )
    return rows
