"""A tuned plain loop for the LoRA of ddpm_lora.toml: torchrun -m benchmarks.baselines.tuned_ddpm

It uses diffusers and peft, with its images in memory and fused AdamW. It does not save checkpoints, skip bad steps or
resume.
"""

import itertools
import os

import diffusers
import peft
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

_MODEL, _BATCH = "google/ddpm-cifar10-32", 2


def adapted_unet() -> nn.Module:
    """Return the published UNet with adapters on the layers that runner adapts."""
    unet = diffusers.UNet2DModel.from_pretrained(_MODEL)
    layers = [name for name, module in unet.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    targets = [name for name in layers if ".resnets." in name or ".attentions." in name]
    return peft.inject_adapter_in_model(peft.LoraConfig(r=32, lora_alpha=32, target_modules=targets), unet).train()


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(rank)
    model, scheduler = adapted_unet(), diffusers.DDPMScheduler.from_pretrained(_MODEL)
    images, trained = 2 * torch.rand(8, 3, 32, 32) - 1, [p for p in model.parameters() if p.requires_grad]
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(trained, 4e-3, (0.9, 0.99), weight_decay=0, fused=True)
    for step in itertools.count(1):
        clean, timesteps = images[torch.randperm(len(images))[:_BATCH]], torch.randint(1000, (_BATCH,))
        noise = torch.randn_like(clean)
        loss = F.mse_loss(model(scheduler.add_noise(clean, noise, timesteps), timesteps).sample, noise)
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 0.01, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
