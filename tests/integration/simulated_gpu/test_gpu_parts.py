"""The simulator itself, and the parts that behave differently on a GPU."""

import contextlib
import copy
import io
from functools import partial
from unittest import mock

import pytest
from helpers import SHORT, STAGE1, column, few_clips, log_of, resume, train
from simulated import on_gpu, simulated_workers

from runner.errors import Exit, UserError

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture
def brief(tmp_path):
    return (*SHORT, "model.blocks=1", "unset=sample", "unset=eval", f"data.uri={few_clips(tmp_path / 'data', 8)}")


@contextlib.contextmanager
def injecting(bug):
    import torch

    from runner.recipes.tts import losses

    squared_error = losses.squared_error

    def faulty(prediction, *rest):
        if bug == "host tensor":
            prediction = prediction + torch.zeros(prediction.shape[-1])
        else:
            prediction.sum().item()
        return squared_error(prediction, *rest)

    with mock.patch.object(losses, "squared_error", faulty):
        yield


def test_an_injected_host_tensor_fails_only_on_the_simulator(store, brief):
    around = partial(injecting, "host tensor")
    train(store, STAGE1, *brief, around=around)
    with simulated_workers():
        run = train(store, STAGE1, *brief, around=around, expect=Exit.FAILED)
    assert "Expected all tensors to be on the same device" in run.status()["message"]


def test_an_injected_host_sync_is_counted_at_its_line(store, brief):
    with simulated_workers() as observed:
        train(store, STAGE1, *brief, around=partial(injecting, "host sync"))
    ((place, count),) = observed.waits.items()
    assert place.startswith("tests/integration/simulated_gpu/test_gpu_parts.py:") and count == observed.steps == 2


def all_reduce_on_the_host():
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1, device="cuda"))
    dist.all_reduce(torch.ones(1))


def test_nccl_refuses_a_host_tensor():
    with pytest.raises(RuntimeError, match="NCCL got a host tensor"):
        on_gpu(all_reduce_on_the_host)


def chosen(wanted):
    from runner.distributed.devices import choose_device

    return str(choose_device(wanted))


def test_a_driver_that_is_too_old_is_an_error_and_never_a_cpu_run(store, brief):
    with simulated_workers(driver_version=12040):
        run = train(store, STAGE1, *brief, expect=Exit.BAD_INPUT)
    assert "driver on your system is too old" in log_of(run) and "needs driver 580" in log_of(run)
    assert on_gpu(chosen, "cpu", driver_version=12040) == on_gpu(chosen, "auto", device_count=0) == "cpu"
    assert on_gpu(chosen, "auto") == "cuda:0"
    with pytest.raises(UserError, match="finds no GPU"):
        on_gpu(chosen, "cuda", device_count=0)


def eight_bit_steps():
    """Compare the GPU's optimizer with the CPU's, through a skipped step, a missing gradient and several chunks."""
    import torch

    from benchmarks.simulated_gpu import runtime
    from runner.distributed.shards import Shard
    from runner.train import adamw8bit_gpu
    from runner.train.adamw8bit import quantization_key
    from runner.train.config import AdamW8bit

    torch.manual_seed(0)
    on_host = [torch.randn(size) for size in (5000, 4096, 7, 9000, 4200)]
    on_device = [values.cuda() for values in on_host]
    spec = AdamW8bit.of("adamw8bit", lr=0.01)
    host, device = (spec.build([{"params": own, "lr": 0.01, "weight_decay": 0.1}]) for own in (on_host, on_device))
    with mock.patch.object(adamw8bit_gpu, "CHUNK_BLOCKS", 40):
        for step in range(5):
            for number, (values, twin) in enumerate(zip(on_host, on_device, strict=True)):
                values.grad = None if (number, step) == (1, 3) else torch.randn_like(values) - 1
                twin.grad = None if values.grad is None else 4 * values.grad.cuda() * (torch.inf if step == 2 else 1)
            device.grad_scale, device.found_inf = torch.tensor([4.0, step == 2]).cuda()
            before = copy.deepcopy([on_device, list(device.state.values())])
            with runtime.counting_waits() as waits:
                device.step()
            assert not waits
            if step == 2:
                torch.testing.assert_close([on_device, list(device.state.values())], before, atol=0, rtol=0)
            else:
                host.step()

    def moment(optimizer, values, key):
        state = optimizer.state[values]
        return Shard(state[key], values.shape, 0, state.get(quantization_key(key))).decoded().values.cpu()

    for values, twin in zip(on_host, on_device, strict=True):
        assert (twin.cpu() - values).abs().mean() < 1e-6 and device.state[twin]["step"] == host.state[values]["step"]
        for key in ("exp_avg", "exp_avg_sq"):
            assert torch.dist(moment(device, twin, key), expected := moment(host, values, key)) < 1e-3 * expected.norm()


def test_8_bit_adamw_on_a_gpu_matches_bitsandbytes_and_skips_without_a_host_sync():
    on_gpu(eight_bit_steps)


def ema_launches():
    import torch

    from benchmarks.simulated_gpu import runtime
    from runner.train.ema import _lerp

    averages, live = ([torch.randn(3, device="cuda") for _ in range(200)] for _ in range(2))
    expected = [average.lerp(values, 0.25) for average, values in zip(averages, live, strict=True)]
    weight, launches = torch.tensor(0.25, device="cuda"), runtime.variable("launches")
    before = launches.value
    _lerp(averages, live, weight)
    count = launches.value - before
    _lerp(averages, live, 0 * weight)
    torch.testing.assert_close(torch.stack(averages), torch.stack(expected))
    return count


def test_the_ema_takes_a_few_kernels_for_many_tensors():
    assert on_gpu(ema_launches) < 10


def attention_memory(blocks):
    """Return the bytes per block that are saved for the backward pass, when all blocks use one temporal mask."""
    import torch

    from runner.diffusion.attention import JointAttention, _attend, prepare_attention_mask

    text, video = (torch.zeros(1, length, 8, device="cuda") for length in (7, 1000))
    q = torch.randn(1, 1, 1007, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        mask = JointAttention().split(text, None, video, (video[0], video[0]), torch.arange(1000.0).cuda() // 100).mask
        mask = prepare_attention_mask(mask, None, None, 1000)
        before = torch.cuda.memory_allocated()
        kept = [_attend(q, q, q, mask) for _ in range(blocks)]
    return (torch.cuda.memory_allocated() - before) / len(kept)


def test_blocks_share_one_copy_of_the_temporal_mask():
    assert on_gpu(attention_memory, 4) < 0.1 * 1007**2


def encoded(folder):
    import torch
    import transformers

    from runner.hub.revisions import PretrainedFolder

    with contextlib.redirect_stdout(output := io.StringIO()):
        model = PretrainedFolder(folder, None).load_model(transformers.T5EncoderModel, torch.device("cuda", 0))
    states = model(torch.arange(12, device="cuda")[None]).last_hidden_state
    assert states.is_cuda
    return states.cpu().tolist(), torch.cuda.max_memory_allocated(), output.getvalue()


def test_an_encoder_that_does_not_fit_is_offloaded_and_gives_the_same_features(tmp_path):
    import transformers

    sizes = {"vocab_size": 16, "d_model": 512, "d_ff": 512, "num_layers": 24, "num_heads": 8}
    transformers.T5EncoderModel(transformers.T5Config(**sizes)).save_pretrained(tmp_path)
    whole, peak, output_text = on_gpu(encoded, str(tmp_path))
    assert peak > 140 << 20 and not output_text
    offloaded, peak, output_text = on_gpu(encoded, str(tmp_path), capacity=130 << 20)
    assert offloaded == whole and peak < 130 << 20 and "offloaded to host memory" in output_text


def test_auto_takes_the_largest_micro_batch_that_the_gpu_holds(store, tmp_path):
    import numpy as np

    np.save(tmp_path / "row.npy", np.random.default_rng(0).standard_normal((376, 16), dtype=np.float32))
    (tmp_path / "metadata.csv").write_text("latents,text\n" + "".join(f"row.npy,{n}{'x' * 29}\n" for n in range(8)))
    settings = (*SHORT, 'model.codec={type="precomputed", dim=16, frame_rate=12.5}', f"data.uri={tmp_path}")
    settings += ("unset=eval", "unset=sample", "train.steps=1", "train.global_batch=128", "model.text.max_tokens=32")
    settings += ("data.held_out=0",)
    with simulated_workers(capacity=700 << 20):
        run = train(store, STAGE1, *settings, "train.micro_batch=auto")
        size = run.status()["choices"]["micro_batch"]
        assert 1 < size < 128 and f"micro_batch {size}" in log_of(run)
        failed = train(store, STAGE1, *settings, f"train.micro_batch={2 * size}", expect=Exit.FAILED)
    assert "It ran out of memory" in log_of(failed)


@contextlib.contextmanager
def reporting_tf32():
    import torch

    yield
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


def test_tf32_and_the_attention_backend_follow_their_settings(store, brief):
    cudnn, efficient = (f"_scaled_dot_product_{kind}_attention" for kind in ("cudnn", "efficient"))
    with simulated_workers() as observed:
        run = train(store, STAGE1, *brief, "precision.compute=fp32", "precision.tf32=true", around=reporting_tf32)
        assert "tf32 true" in log_of(run)
        run = train(store, STAGE1, *brief, stop_after=2)
        assert observed.operators[efficient] and not observed.operators[cudnn]
    usual = train(store, STAGE1, *brief, "precision.compute=bf16")
    with simulated_workers() as observed:
        resume(run, "train.attention=cudnn", "train.activation_checkpointing=true")
    assert observed.operators[cudnn] and not observed.operators[efficient]
    assert "attention flash -> cudnn" in log_of(run)
    assert column(run, "loss") == pytest.approx(column(usual, "loss"), rel=0.01)
