"""The TensorBoard tracker."""

from __future__ import annotations

import html
import io
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.plugin import Manifest, StoredRun, TrackedSample, Tracker

_REMOTE_FLUSH_SECONDS = 60
"""The minimum time between writes to an object store, where each write creates a new event file."""


class TensorBoard(Tracker):
    """Writes event files to the run's `tensorboard/` folder."""

    library = "tensorboard"

    def __init__(self, run: StoredRun, manifest: Manifest) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._run, self._events, self._pending = run, event_pb2, io.BytesIO()
        self._writer, self._opened = RecordWriter(self._pending), time.time_ns()
        self._add(file_version="brain.Event:2")

    def restart(self, step: int) -> None:
        self._add(step=step + 1, session_log={"status": self._events.SessionLog.START})

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._add(step=step, summary={"value": [{"tag": key, "simple_value": value} for key, value in metrics.items()]})

    def log_samples(self, step: int, samples: Sequence[TrackedSample]) -> None:
        self._add(step=step, summary={"value": [_summary_value(sample) for sample in samples if sample.kind != "file"]})

    def flush(self) -> None:
        if self._run.folder.is_local or time.time_ns() - self._opened > _REMOTE_FLUSH_SECONDS * 1e9:
            self._write()

    def close(self, state: str) -> None:
        self._write()

    def _add(self, **fields: object) -> None:
        self._writer.write(self._events.Event(wall_time=time.time(), **fields).SerializeToString())

    def _write(self) -> None:
        if not ((data := self._pending.getvalue()) and self._run.attempts()):
            return
        file = self._run.folder / "tensorboard" / f"events.out.tfevents.{self._opened}"
        if file.is_local:
            Path(file.parent.uri).mkdir(exist_ok=True)
            with open(file.uri, "ab") as stream:
                stream.write(data)
        else:
            # Object stores cannot append, so the next write starts a new file.
            file.write(data)
            self._opened = time.time_ns()
        self._pending.seek(0)
        self._pending.truncate()


def _summary_value(sample: TrackedSample) -> dict[str, Any]:
    # TensorBoard renders descriptions and text as Markdown, so they have to be escaped.
    value: dict[str, Any] = {"tag": sample.name, "metadata": {"summary_description": _verbatim(sample.prompt)}}
    if sample.kind == "audio":
        return value | {"audio": {"encoded_audio_string": sample.contents, "content_type": "audio/wav"}}
    if sample.kind == "text":
        value["metadata"]["plugin_data"] = {"plugin_name": "text"}
        return value | {"tensor": {"dtype": "DT_STRING", "string_val": [_verbatim(sample.text).encode()]}}
    return value | {"image": {"encoded_image_string": sample.as_gif() if sample.kind == "video" else sample.contents}}


def _verbatim(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>"
