"""Fits a line with accelerate's `Accelerator`. It saves on SIGTERM, and resumes from its latest checkpoint."""

import argparse
import signal
import threading
from pathlib import Path

import torch
from accelerate import Accelerator


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--save_every", type=int, default=50)
    args = parser.parse_args()

    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    # Without cpu=True, processes that have no GPU would each train alone.
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=args.lr))

    saved = [int(mark.parent.name.removeprefix("step-")) for mark in args.output_dir.glob("step-*/complete")]
    if step := max(saved, default=0):
        accelerator.load_state(str(args.output_dir / f"step-{step}"), map_location="cpu")
    accelerator.print(f"{accelerator.num_processes} processes start at step {step}.")

    while step < args.steps:
        generator = torch.Generator().manual_seed(step * accelerator.num_processes + accelerator.process_index)
        inputs = torch.randn(32, 8, generator=generator).to(accelerator.device)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        step += 1

        # The ranks get SIGTERM at slightly different times, and must stop at the same step.
        if terminated.is_set():
            accelerator.set_trigger()
        if (stopping := accelerator.check_trigger()) or step % args.save_every == 0 or step == args.steps:
            accelerator.save_state(str(folder := args.output_dir / f"step-{step}"))
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                (folder / "complete").touch()
            accelerator.print(f"Saved step {step}, with loss {loss.item():.4g}.")
        if stopping:
            break
    accelerator.end_training()


if __name__ == "__main__":
    main()
