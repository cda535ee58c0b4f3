"""A manifest and data for the "gallery" test recipe, whose encoders log what they do."""

import gallery
import torch
from layouts import read_samples, write
from PIL import Image
from safetensors.torch import save_file

_MANIFEST = """
model = { type = "gallery", vae = "vae.safetensors", text = "text.safetensors" }
objective.type = "gallery"
data = { uri = "images", buckets.sizes = [[32, 32], [48, 16]] }
train = { steps = 6, global_batch = 4, micro_batch = 2 }
optimizer.lr = 0.1
log.every = 1
"""


def new_weights(file, seed):
    shape = (4, 3, 8, 8) if file.stem == "vae" else (256, 4)
    save_file({"weight": torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 10}, file)


def write_gallery(folder, real_data):
    """Write 12 captioned photographs, 3 of them wide, the encoders' weights and a manifest. Return the manifest."""
    write("folder", read_samples(real_data / "images", every=4), folder / "images")
    for name in ("cat_0", "brick_0", "grass_0"):
        Image.open(file := folder / f"images/{name}.jpg").crop((0, 0, 120, 40)).save(file)
    for name in ("vae", "text"):
        new_weights(folder / f"{name}.safetensors", 0)
    (folder / "gallery.toml").write_text(_MANIFEST)
    return folder / "gallery.toml"


def events(work):
    """Call `work`, and return what the encoders loaded and encoded meanwhile."""
    gallery.EVENTS.clear()
    work()
    return sorted(gallery.EVENTS)
