"""Finds, builds and pushes the container image that a run is pinned to."""

from __future__ import annotations

import sys
from dataclasses import replace

from runner.errors import UserError
from runner.launch.context import BuildContext, linked_folders
from runner.launch.docker import DockerError, Unreachable, docker, local_image, registry_digest, repository_of
from runner.plugin import Image
from runner.plugin.config.launch import Launch


def wanted_image(launch: Launch) -> Image:
    """Return the name of the image that these settings call for, without contacting an engine or a registry."""
    if launch.image:
        return Image(launch.image, digest=launch.image if "@" in launch.image else None)
    return Image(f"{_repository(launch)}:{BuildContext.of(launch).tag()}")


def in_engine(launch: Launch, pinned: Image | None = None) -> Image:
    """Make sure that this machine's Docker engine has the image, by reusing, pulling or building it, and return it.

    `pinned` is the image of the run's earlier attempts. It is never rebuilt.
    """
    image = pinned or wanted_image(launch)
    exact_names = [name for name in (image.id, image.digest) if name]
    found = next(filter(None, map(local_image, exact_names or _local_names(image, launch))), None)
    if not found and not pinned and not launch.image:
        image = replace(image, digest=launch.registry and registry_digest(image.name, launch.build.platform))
        if not image.digest:
            _build(launch, image.name)
            found = local_image(image.name)
    if not found:
        if image.id and not image.digest:
            raise _missing_image_error(image)
        _print_progress(f"Pulling {image.for_pods}")
        try:
            docker("pull", image.for_pods, show=True)
        except DockerError as error:
            raise UserError(f"The image {image.for_pods} is not on this machine, and cannot be pulled.") from error
        found = local_image(image.for_pods)
    assert found
    return replace(image, id=found["Id"])


def in_registry(launch: Launch, pinned: Image | None = None) -> Image:
    """Make sure that pods can pull the image, building and pushing it if the registry lacks it, and return it."""
    image = pinned or wanted_image(launch)
    if image.digest:
        return image
    if launch.image and not image.id:
        try:
            digest = registry_digest(image.name, launch.build.platform)
        except Unreachable:
            digest = None
        if not digest:
            _print_progress(
                f"Note: no registry returned the digest of {image.name}, so the run is pinned only to that name."
            )
        return replace(image, digest=digest)
    if not pinned and (digest := registry_digest(image.name, launch.build.platform)):
        return replace(image, digest=digest)

    image = in_engine(launch, pinned)
    # Tag a pinned image by its id, because the registry may hold a different build of the same inputs.
    tag = (image.id or "").removeprefix("sha256:")[:16] if pinned else image.name.rpartition(":")[2]
    name = f"{_repository(launch) if launch.registry else repository_of(image.name)}:{tag}"
    if pinned and (digest := registry_digest(name, launch.build.platform)):
        return replace(image, digest=digest)
    _print_progress(f"Pushing {name}")
    docker("tag", image.for_engine, name)
    try:
        docker("push", name, show=True)
    except DockerError as error:
        raise UserError(f"{name} could not be pushed. Check launch.registry, and docker login.") from error
    return replace(image, digest=registry_digest(name, launch.build.platform) or name)


def _repository(launch: Launch) -> str:
    return f"{launch.registry.rstrip('/')}/runner" if launch.registry else "runner"


def _local_names(image: Image, launch: Launch) -> list[str]:
    """Return the names to look for. A build made without a registry, or for another registry, is the same image."""
    return [image.name] if launch.image else [image.name, f"runner:{image.name.rpartition(':')[2]}"]


def _build(launch: Launch, name: str) -> None:
    context = BuildContext.of(launch)
    options = [f"--build-arg={key}={value}" for key, value in context.arguments.items()]
    options += [f"--tag={tag}" for tag in dict.fromkeys((name, f"runner:{context.tag()}"))]
    options += [f"--{key}={value}" for key in ("network", "platform") if (value := getattr(launch.build, key))]
    for link in linked_folders(launch):
        _print_progress(f"Note: {link} is a link to a folder, so the image leaves it out. Copy it if it is needed.")
    _print_progress(f"Building {name} on {launch.base_image}. Its dependencies take minutes, but only the first time.")
    try:
        docker("build", "--force-rm", *options, "-", stdin=context.tar(), show=True)
    except DockerError as error:
        hint = "Behind a proxy, see launch.build.network, .ca_bundle and .index_url."
        raise UserError(f"The image could not be built; docker's reason is above. {hint}") from error


def _missing_image_error(image: Image) -> UserError:
    return UserError(
        f"The run's image, {image.name}, is not on this machine and was never pushed. "
        "Resume where it was built, or with --upgrade to continue in a new image."
    )


def _print_progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
