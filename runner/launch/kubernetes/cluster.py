"""A minimal Kubernetes API client that uses plain JSON, and turns each failure into a one-sentence error."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.errors import UserError
from runner.launch.docker import Unreachable

_TIMEOUTS = (5, 30)
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Cluster:
    """A connection to one namespace. For arguments that are None, the kubeconfig's defaults apply."""

    def __init__(self, context: str | None, namespace: str | None) -> None:
        from kubernetes import client, config

        # urllib3 would log every retry of a failed connection, which is reported once below.
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        settings = client.Configuration()
        file = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not any(map(os.path.exists, file.split(os.pathsep))):
                config.load_incluster_config(settings)
                self.context, default_namespace = None, _OWN_NAMESPACE.read_text().strip()
            else:
                config.load_kube_config(file, context, settings, persist_config=False)
                contexts, current = config.list_kube_config_contexts(file)
                chosen = next(entry for entry in contexts if entry["name"] == (context or current["name"]))
                self.context, default_namespace = chosen["name"], chosen["context"].get("namespace", "default")
        except config.ConfigException as error:
            raise Unreachable(f"There is no usable Kubernetes context in {file}: {str(error).rstrip('.')}.") from None
        self.namespace, self.server = namespace or default_namespace, settings.host
        settings.retries = 1
        self._api = client.ApiClient(settings)

    def create(self, body: dict[str, Any], *, dry_run: bool = False) -> dict[str, Any]:
        query = {"fieldValidation": "Strict", **({"dryRun": "All"} if dry_run else {})}
        created = self._call("create", body["kind"].lower(), query=query, body=body)
        if created is None:
            raise UserError(f'The cluster has no namespace "{self.namespace}".')
        return created

    def job(self, name: str) -> dict[str, Any] | None:
        return self._call("get", "job", name)

    def delete_job(self, name: str) -> None:
        self._call("delete", "job", name, query={"propagationPolicy": "Background"})

    def pods(self, selector: str) -> list[dict[str, Any]]:
        return (self._call("list", "pod", query={"labelSelector": selector}) or {}).get("items", [])

    def last_warning(self, name: str) -> str:
        """Return the message of the newest warning event for this object, or an empty string."""
        events = self._call("list", "event", query={"fieldSelector": f"involvedObject.name={name},type=Warning"}) or {}
        ordered = sorted(events.get("items", []), key=lambda event: event.get("lastTimestamp") or "")
        return ordered[-1].get("message", "") if ordered else ""

    def _call(
        self, verb: str, kind: str, name: str = "", query: Mapping[str, str] = {}, body: Any = None
    ) -> dict[str, Any] | None:
        """Make one API request, and return its JSON response, or None if the object does not exist."""
        from urllib3.exceptions import HTTPError

        # The client's typed methods are slow to import, and would drop fields of `pod_patch` that they do not know.
        path = f"{'/apis/batch/v1' if kind == 'job' else '/api/v1'}/namespaces/{self.namespace}/{kind}s/{name}"
        request = self._api.param_serialize(
            {"create": "POST", "delete": "DELETE"}.get(verb, "GET"),
            path.rstrip("/"),
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = self._api.call_api(*request, _request_timeout=_TIMEOUTS)
            data = response.read()
        except (HTTPError, OSError) as error:
            reason = type(getattr(error, "reason", None) or error).__name__
            raise Unreachable(f"The cluster at {self.server} does not answer ({reason}).") from None
        if response.status < 300:
            return json.loads(data)
        if response.status == 404:
            return None
        if response.status == 401:
            raise Unreachable(f"The cluster at {self.server} does not accept these credentials: log in again.")
        if response.status >= 500 or response.status == 429 or not data.startswith(b"{"):
            raise Unreachable(f"The cluster at {self.server} answers with error {response.status}.")
        message = json.loads(data).get("message", "")
        if response.status == 403 and " cannot " in message:
            raise Unreachable(
                f'You may not {verb} {kind}s in the namespace "{self.namespace}": k8s/rbac.yaml has what is needed.'
            )
        raise UserError(f"The cluster refuses the {kind}: {message}")
