"""Fits a line with plain PyTorch and DDP. It saves on SIGTERM, and resumes exactly."""

import argparse
import json
import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--save_every", type=int, default=50)
    args = parser.parse_args()

    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, checkpoint = dist.get_rank(), Path(os.environ["RUNNER_OUTPUT_DIR"], "checkpoint.pt")

    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    optimizer, step = torch.optim.Adam(model.parameters(), lr=args.lr), 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    if rank == 0:
        print(f"Attempt {os.environ['RUNNER_ATTEMPT']} starts at step {step}.")

    while step < args.steps:
        # The batch depends only on the step and the rank, so there is no loader state to save.
        generator = torch.Generator().manual_seed(step * dist.get_world_size() + rank)
        inputs = torch.randn(32, 8, generator=generator).to(device)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1

        # The ranks get SIGTERM at slightly different times, and must stop at the same step.
        stopping = torch.tensor(int(terminated.is_set()), device=device)
        dist.all_reduce(stopping)
        if rank == 0 and (stopping or step % args.save_every == 0 or step == args.steps):
            # Renaming keeps the last checkpoint intact if the process dies while it saves.
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
            print(f"Saved step {step}, with loss {loss.item():.4g}.")
            with open(os.environ["RUNNER_METRICS_FILE"], "a") as metrics:
                print(json.dumps({"step": step, "steps": args.steps, "loss": loss.item()}), file=metrics)
        if stopping:
            break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
