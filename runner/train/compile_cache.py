"""Keeps what torch.compile builds in the run store, so that a start on a new machine need not build it again.

`compiled/PLATFORM/RANK-SHA256.zip` holds what local rank RANK of node 0 compiled in one step. The same local rank of
every node loads it, because torch's cache keys include the index of the GPU. A file never changes, and has two kinds of
members:

- `artifacts`, from `torch.compiler.save_cache_artifacts`: the graphs, Triton's kernels and the results of autotuning;
- the shared libraries in torch's cache folder, which that function leaves out. On a CPU they are the kernels.

The cache only saves time, so no failure in this module is raised.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import platform
import re
import shutil
import subprocess
import zipfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path

import torch
from torch._dynamo.utils import counters
from torch._inductor import codecache
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.compiler._cache import CacheArtifact, CacheArtifactManager

from runner.distributed.world import World
from runner.runs.attempt import Attempt, package_versions
from runner.runs.run import Run
from runner.storage import Location, digest

MAX_BYTES = 256 << 20
"""How much one local rank stores for one platform. What it compiles after that is not kept."""
_CLOSING_SECONDS = 10
_ARTIFACTS = "artifacts"
_LIBRARY = re.compile(r"(\w[\w-]*/)+\w[\w.-]*\.so(\.load_ok)?")


class CompileCache:
    """One rank's use of the run's compile cache: `load` before anything is compiled, and `update` after each step."""

    def __init__(self, attempt: Attempt, world: World) -> None:
        self._attempt, self._device, self._prefix = attempt, world.device, f"{world.local_rank}-"
        self._is_writer = world.rank < world.local_size
        self._stored: set[CacheArtifact | str] = set()
        """The artifacts and the libraries that the run store has."""
        self._stored_bytes, self._graphs = 0, counters["stats"]["unique_graphs"]
        self._thread = ThreadPoolExecutor(1, "compile-cache")
        self._uploads: list[Future[None]] = []
        self._during_first_step = contextlib.ExitStack()

    def load(self) -> None:
        """Copy this rank's files into torch's cache folder."""
        CacheArtifactManager.clear()
        try:
            for name in self._folder.names():
                if name.startswith(self._prefix):
                    self._load_file(self._folder / name)
            if self._stored:
                self._during_first_step.enter_context(_without_precompiled_headers())
        except Exception as error:
            self._say(f"The compile cache cannot be loaded, so this start compiles again: {error}")

    def update(self) -> None:
        """Start storing what was compiled since the last call, if anything was."""
        self._during_first_step.close()
        graphs = counters["stats"]["unique_graphs"]
        if graphs == self._graphs and not CacheArtifactManager.need_serialize():
            return
        self._graphs = graphs
        saved = torch.compiler.save_cache_artifacts() if self._is_writer else None
        # Start afresh: of the artifacts that several calls have piled up, torch loads only the last call's.
        CacheArtifactManager.clear()
        if self._is_writer:
            self._uploads.append(self._thread.submit(self._store, saved[0] if saved else b""))

    def close(self) -> None:
        """Give the uploads a few seconds to finish."""
        self._during_first_step.close()
        wait(self._uploads, _CLOSING_SECONDS)
        self._thread.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _folder(self) -> Location:
        return Run(self._attempt.run_folder).compiled / _platform_key(self._device)

    def _load_file(self, file: Location) -> None:
        data = file.read()
        if file.name != self._name_for(data):
            self._say(f"Skipping {file}, which is corrupt. Its kernels are compiled again.")
            if self._is_writer:
                file.remove()
            return
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                if name == _ARTIFACTS:
                    torch.compiler.load_cache_artifacts(serialized := archive.read(name))
                    self._stored |= _artifacts_in(serialized)
                elif _LIBRARY.fullmatch(name):
                    if not (library := Location.of(cache_dir()) / name).exists():
                        library.write(archive.read(name))
                    self._stored.add(name)
        self._stored_bytes += len(data)

    def _store(self, serialized: bytes) -> None:
        try:
            # torch also records the artifacts that it found in its cache.
            artifacts, libraries = _artifacts_in(serialized) - self._stored, _libraries_in_use() - self._stored
            if self._stored_bytes > MAX_BYTES or not (artifacts or libraries):
                return
            with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
                if artifacts:
                    archive.writestr(_ARTIFACTS, serialized)
                for name in sorted(libraries):
                    archive.writestr(name, Path(cache_dir(), name).read_bytes())
            self._stored_bytes += len(data := buffer.getvalue())
            if self._stored_bytes > MAX_BYTES:
                self._say(f"The compile cache has reached {MAX_BYTES >> 20} MiB, so further kernels are not stored.")
            elif self._attempt.owns_run():
                (self._folder / self._name_for(data)).write(data)
                self._stored |= artifacts | libraries
        except Exception as error:
            self._say(f"The compile cache cannot be stored, so a resume may compile again: {error}")

    def _name_for(self, data: bytes) -> str:
        return f"{self._prefix}{hashlib.sha256(data).hexdigest()}.zip"

    def _say(self, text: str) -> None:
        if self._is_writer:
            print(text)


@contextlib.contextmanager
def _without_precompiled_headers() -> Iterator[None]:
    """Keep torch from spending seconds on a C++ header before it looks whether it has the kernel already.

    torch's own option for this is part of its cache keys, so with it nothing would be found.
    """
    precompile = codecache._precompile_header
    vars(codecache)["_precompile_header"] = lambda *_, **__: None
    try:
        yield
    finally:
        codecache._precompile_header = precompile


def _artifacts_in(serialized: bytes) -> set[CacheArtifact]:
    by_type = CacheArtifactManager.deserialize(serialized) if serialized else None
    return {artifact for artifacts in (by_type or {}).values() for artifact in artifacts}


def _libraries_in_use() -> set[str]:
    """Return the libraries in torch's cache folder that this process needs, by relative path.

    Other processes share the folder. A library that is loaded, or marked as loadable, is not still being written.
    """
    folder = Path(cache_dir()).resolve()
    loaded = re.findall(rf" {re.escape(str(folder))}/(.+\.so)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    # To find out which vector instructions work, torch builds a library for each set and loads it in a subprocess.
    marks = [str(mark.relative_to(folder)) for mark in folder.glob("*/*.so.load_ok")]
    return {*loaded, *marks, *(mark.removesuffix(".load_ok") for mark in marks)}


def _platform_key(device: torch.device) -> str:
    """Return a hash of what kernels depend on but torch's cache keys may lack: it builds them with -march=native."""
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    cpu = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:(.*)", first_core, re.MULTILINE)
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    version = compiler and subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
    return digest([package_versions(), platform.libc_ver(), cpu, version, processor])[:16]
