"""Reads back what the trackers' clients wrote, as {name: [(step, value), ...]}, and stands in for W&B's server."""

import gzip
import json
import math
import struct
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


def expected(run):
    points = defaultdict(list)
    for line in run.records:
        group = "train_epoch" if line.get("summary") else "/".join(filter(None, [line["phase"], line.get("set")]))
        for name, value in line["metrics"].items():
            points[f"{group}/{name}"].append((line["step"], math.nan if value is None else value))
    assert points
    return dict(points)


def assert_holds(found, wanted, rel=0):
    found = {name: points for name, points in found.items() if "time/" not in name and not name.endswith("epoch")}
    assert found.keys() == wanted.keys()
    for name, points in wanted.items():
        assert [step for step, _ in found[name]] == [step for step, _ in points], name
        values = [value for _, value in points]
        assert [value for _, value in found[name]] == pytest.approx(values, rel=rel, abs=0, nan_ok=True), name


def from_tensorboard(folder):
    """Every point in the files, with none of the purging that TensorBoard would do."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    points = defaultdict(list)
    for file in sorted(folder.glob("*/*tfevents*")):
        group = file.parent.name.replace("valid_", "valid/")
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                points[f"{group}/{value.tag}"].append((event.step, value.simple_value))
    return dict(points)


def mlflow_runs(uri, experiment="distrain"):
    import mlflow

    client = mlflow.MlflowClient(uri)
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id], order_by=["start_time"]) if found else []


def from_mlflow(uri, run):
    import mlflow

    history = mlflow.MlflowClient(uri).get_metric_history
    return {key: sorted((m.step, m.value) for m in history(run.info.run_id, key)) for key in run.data.metrics}


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, each of fragments with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % 32768) and room < 7:
            at += room
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def from_wandb_files(folder):
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for file in sorted(folder.glob("offline-run-*/*.wandb"))
        for record in wandb_records(file)
        if record.HasField("history")
    ]
    return from_wandb_rows(rows)


def from_wandb_rows(rows):
    points = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if "/" in name:
                points[name].append((row["step"], float(value)))
    return dict(points)


class WandbServer(ThreadingHTTPServer):
    """As much of the service as the real client needs to start a run, stream its history and resume it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WandbHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.history = {}, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def rows(self):
        return [json.loads(line) for line in self.history]

    def answer(self, query, variables):
        project = {"id": "p", "name": variables.get("project") or "p", "entity": {"id": "e", "name": "me"}}
        if "upsertBucket" in query:
            self.runs.setdefault(variables.get("name") or variables["id"], variables)
            bucket = {"id": variables.get("name") or variables["id"], "name": variables.get("name"), "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self.history)}, "inserted": True}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": []}}
        if "serverInfo" in query:
            return {"serverInfo": {"features": []}}
        if "historyTail" in query:
            counts = {"historyLineCount": len(self.history), "eventsLineCount": 0, "logLineCount": 0}
            tails = {"historyTail": json.dumps(self.history[-1:]), "eventsTail": "[]", "summaryMetrics": "{}"}
            bucket = {"id": variables["name"], "name": variables["name"], "config": "{}", "wandbConfig": '{"t": 1}'}
            return {"model": project | {"bucket": bucket | counts | tails if variables["name"] in self.runs else None}}
        return {"viewer": {"id": "u", "entity": "me", "username": "me", "teams": {"edges": []}}}


class _WandbHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content)
        if self.path.endswith("file_stream"):
            if part := body.get("files", {}).get("wandb-history.jsonl"):
                self.server.history[part["offset"] :] = part["content"]
            reply = {"exitcode": None, "limits": {}}
        else:
            reply = {"data": self.server.answer(body.get("query", ""), body.get("variables") or {})}
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
