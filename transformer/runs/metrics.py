"""`metrics.jsonl` and the same numbers as TensorBoard events."""

import contextlib
import io
import json
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from transformer.runs.folder import RunFolder


def read_metrics(folder: RunFolder) -> list[dict[str, Any]]:
    lines = []
    for line in folder.metrics.read_bytes().splitlines() if folder.metrics.exists() else []:
        with contextlib.suppress(ValueError):  # A kill can cut the last line short.
            lines.append(json.loads(line))
    return lines


class MetricsLog:
    """Goes on from `step`, and forgets what an earlier launch logged after it.

    TensorBoard's own writer is not used: it writes from a thread, which could not report a full disk.
    """

    def __init__(self, folder: RunFolder, step: int) -> None:
        self._folder = folder
        self._events = folder.tensorboard / f"events.out.tfevents.{time.time():.6f}"
        kept = "".join(json.dumps(line) + "\n" for line in read_metrics(folder) if line["step"] <= step).encode()
        start = _record(file_version="brain.Event:2")
        start += _record(step=step + 1, session_log=SessionLog(status=SessionLog.START))  # Drops later steps.
        self._files = {folder.metrics: io.BytesIO(kept), self._events: io.BytesIO(start)}
        self._write_whole()

    def add(self, line: dict[str, Any]) -> None:
        events = (
            _record(step=line["step"], summary={"value": [{"tag": name, "simple_value": line[name]}]})
            for name in line
            if name != "step"
        )
        for path, more in zip(self._files, (json.dumps(line).encode() + b"\n", b"".join(events)), strict=True):
            self._files[path].seek(0, io.SEEK_END)
            self._files[path].write(more)
            if self._folder.is_local:
                with open(path, "ab") as file:
                    file.write(more)

    def flush(self) -> None:
        """A bucket cannot append, so its files are written whole, at each checkpoint."""
        if not self._folder.is_local:
            self._write_whole()

    def _write_whole(self) -> None:
        for path, content in self._files.items():
            self._folder.write(path, content.getvalue())


def _record(**fields: Any) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return record.getvalue()
