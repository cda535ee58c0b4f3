"""What `runner launch --dry-run` would submit for the TTS demo."""

import yaml
from helpers import STAGE2, cli, options

KUBERNETES = ("launch.on=kubernetes", "launch.registry=example.org/team")
GPUS = ("parallel.device=cuda", "parallel.processes_per_node=4", "parallel.nodes=2")


def dry_run(*settings):
    return cli("launch", STAGE2, "--dry-run", *options("--set", settings))


def rendered(*settings):
    result = dry_run(*settings)
    assert result.code == 0, result.err
    return list(yaml.safe_load_all(result.out))


def kubernetes_with_a_volume(store):
    """Return the settings for pods that see the run store's parent folder on a persistent volume."""
    volume = f'{{path="{store.folder.parent}", source={{persistentVolumeClaim={{claimName="work"}}}}}}'
    return (*KUBERNETES, f"launch.kubernetes.volumes=[{volume}]")
