"""Trackers for Weights & Biases and MLflow. Each library reads its server and API key from the environment."""

from __future__ import annotations

import html
import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from runner.manifest.changes import defining_settings
from runner.plugin import Manifest, StoredRun, TrackedSample, Tracker
from runner.runs.checkpoints import step_folder
from runner.storage import digest


def _identity(run: StoredRun) -> str:
    """Return the run's id in the tracking service.

    It is the same for all attempts and survives moving the store, but differs for a new run that reuses an old run id.
    """
    return digest([run.id, run.attempts()[0].record["created"]])[:16]


class WeightsAndBiases(Tracker):
    """Logs all attempts of a run to one Weights & Biases run."""

    library = "wandb"

    def __init__(self, run: StoredRun, manifest: Manifest) -> None:
        import wandb

        settings = wandb.Settings(console="off", silent=True, disable_git=True, x_disable_meta=True)
        names: dict[str, Any] = {"project": manifest.log.project, "id": _identity(run), "name": run.id}
        self._run = wandb.init(**names, resume="allow", reinit="create_new", settings=settings)
        self._run.config.update(defining_settings(manifest), allow_val_change=True)
        # Plot against our own step metric: wandb's step cannot decrease, but ours does on a resume after a crash.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def log_samples(self, step: int, samples: Sequence[TrackedSample]) -> None:
        import wandb

        media = {"audio": wandb.Audio, "image": wandb.Image, "video": partial(wandb.Video, format="mp4")}
        for sample in samples:
            if sample.kind == "text":
                page = f"<p>{html.escape(sample.prompt)}</p><pre>{html.escape(sample.text)}</pre>"
                self._run.log({"step": step, sample.name: wandb.Html(page)})
            elif sample.kind in media:
                with sample.as_file() as path:
                    self._run.log({"step": step, sample.name: media[sample.kind](path, caption=sample.prompt)})

    def close(self, state: str) -> None:
        self._run.finish(exit_code=int(state == "failed"))


class MLflow(Tracker):
    """Logs all attempts of a run to one MLflow run, in the experiment that `log.project` names."""

    library = "mlflow"

    def __init__(self, run: StoredRun, manifest: Manifest) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient, entities

        self._entities, self._pending = entities, list[Any]()
        self._client = client = MlflowClient()
        known = client.get_experiment_by_name(manifest.log.project)
        experiment = known.experiment_id if known else client.create_experiment(manifest.log.project)
        if earlier := client.search_runs([experiment], f"tags.runner = '{_identity(run)}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
        else:
            self._id = client.create_run(experiment, tags={"runner": _identity(run)}, run_name=run.id).info.run_id
            settings = [entities.Param(key, str(value)) for key, value in defining_settings(manifest).items()]
            client.log_batch(self._id, params=settings)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        now = round(1000 * time.time())
        # MLflow's file store turns metric names into paths, where "loss" cannot be both a file and a folder.
        named = {key.replace("/", "."): value for key, value in metrics.items()}
        self._pending += [self._entities.Metric(key, value, now, step) for key, value in named.items()]

    def log_samples(self, step: int, samples: Sequence[TrackedSample]) -> None:
        folder = f"samples/{step_folder(step)}"
        for sample in samples:
            with sample.as_file() as path:
                self._client.log_artifact(self._id, path, folder)
        self._client.log_dict(
            self._id, {sample.file_name: sample.prompt for sample in samples}, f"{folder}/prompts.json"
        )

    def flush(self) -> None:
        if self._pending:
            self._client.log_batch(self._id, self._pending)
            self._pending = []

    def close(self, state: str) -> None:
        self.flush()
        self._client.set_terminated(self._id, {"finished": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))
