"""Finds, builds and pushes the image that a run pins."""

from __future__ import annotations

import sys
from dataclasses import replace

from runner.errors import UserError
from runner.launch.context import BuildContext
from runner.launch.docker import Refused, Unreachable, docker, local_image, registry_digest, repository_of
from runner.plugin import Image
from runner.plugin.config.launch import Launch


def wanted_image(launch: Launch) -> Image:
    """By name alone. This asks no engine or registry."""
    if launch.image:
        return Image(launch.image, digest=launch.image if "@" in launch.image else None)
    return Image(f"{_repository(launch)}:{BuildContext.of(launch).tag()}")


def in_engine(launch: Launch, kept: Image | None = None) -> Image:
    """The image, present in this machine's engine: reused, else pulled, else built. `kept` is the run's own."""
    image = kept or wanted_image(launch)
    pinned = [name for name in (image.id, image.digest) if name]
    found = next(filter(None, map(local_image, pinned or _local_names(image, launch))), None)
    if not found and not kept and not launch.image:
        image = replace(image, digest=launch.registry and registry_digest(image.name, launch.build.platform))
        if not image.digest:
            _build(launch, image.name)
            found = local_image(image.name)
    if not found:
        if image.id and not image.digest:
            raise _gone(image)
        _say(f"Pulling {image.for_pods}")
        try:
            docker("pull", image.for_pods, show=True)
        except Refused as error:
            raise UserError(f"The image {image.for_pods} is not on this machine, and cannot be pulled.") from error
        found = local_image(image.for_pods)
    assert found
    return replace(image, id=found["Id"])


def in_registry(launch: Launch, kept: Image | None = None) -> Image:
    """The image, where pods can pull it: reused, else pushed, and built first if need be."""
    image = kept or wanted_image(launch)
    if image.digest:
        return image
    if launch.image and not image.id:
        try:
            digest = registry_digest(image.name, launch.build.platform)
        except Unreachable:
            digest = None
        if not digest:
            _say(f"Note: no registry gave the digest of {image.name}, so the run is pinned only to that name.")
        return replace(image, digest=digest)
    if not kept and (digest := registry_digest(image.name, launch.build.platform)):
        return replace(image, digest=digest)

    image = in_engine(launch, kept)
    # A kept image gets a tag of its own: the registry may hold another build of the same inputs.
    tag = (image.id or "").removeprefix("sha256:")[:16] if kept else image.name.rpartition(":")[2]
    name = f"{_repository(launch) if launch.registry else repository_of(image.name)}:{tag}"
    if kept and (digest := registry_digest(name, launch.build.platform)):
        return replace(image, digest=digest)
    _say(f"Pushing {name}")
    docker("tag", image.for_engine, name)
    try:
        docker("push", name, show=True)
    except Refused as error:
        raise UserError(f"{name} could not be pushed. Check launch.registry, and docker login.") from error
    return replace(image, digest=registry_digest(name, launch.build.platform) or name)


def _repository(launch: Launch) -> str:
    return f"{launch.registry.rstrip('/')}/runner" if launch.registry else "runner"


def _local_names(image: Image, launch: Launch) -> list[str]:
    """A build made before there was a registry, or for another, is the same image."""
    return [image.name] if launch.image else [image.name, f"runner:{image.name.rpartition(':')[2]}"]


def _build(launch: Launch, name: str) -> None:
    context = BuildContext.of(launch)
    options = [f"--build-arg={key}={value}" for key, value in context.arguments.items()]
    options += [f"--tag={tag}" for tag in dict.fromkeys((name, f"runner:{context.tag()}"))]
    options += [f"--{key}={value}" for key in ("network", "platform") if (value := getattr(launch.build, key))]
    _say(f"Building {name} on {launch.base_image}. Its dependencies take minutes, but only the first time.")
    try:
        docker("build", "--force-rm", *options, "-", stdin=context.tar(), show=True)
    except Refused as error:
        hint = "Behind a proxy, see launch.build.network, .ca_bundle and .index_url."
        raise UserError(f"The image could not be built; docker's reason is above. {hint}") from error


def _gone(image: Image) -> UserError:
    return UserError(
        f"The run's image, {image.name}, is not on this machine and was never pushed. "
        "Resume where it was built, or with --upgrade to go on in a new one."
    )


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
