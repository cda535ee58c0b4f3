"""Checks each family's adapter against its real pipeline, from prompt strings to latents, on tiny random networks.

The pipeline runs a first-order deterministic sampler. The same sampler is built here from nothing but what training
uses: the cached features, the forward process and `predict`. Both must hand the VAE's decoder the same latents.
"""

import inspect
import io
from types import SimpleNamespace
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from diffusers_runs import CASES, FRAMES, HEIGHT, WIDTH, manifest_for, photo, small_references
from PIL import Image
from pipelines import load_pipeline

from runner.hub.revisions import PinnedRevisions
from runner.media.video import read_video, write_video
from runner.plugin import Draws, LoadedFile, MicroBatch, as_tensor, read_tensors
from runner.recipes.diffusers.data import TrainingSample, grouped, numbered
from runner.recipes.diffusers.model import denoisers_of

CPU = torch.device("cpu")
PROMPT, OTHER_PROMPT = "a photo of a dog", "cat"
STEPS, TOLERANCE = 3, 1e-4
MIN_BUG_ERROR = 1e-3
"""The relative error that each injected bug must cause, which shows that the comparison would catch it."""


class ReachedDecoder(Exception):
    """Stops a pipeline at its VAE, and carries the latents."""


def as_file(image):
    image.save(data := io.BytesIO(), "PNG")
    return LoadedFile("a.png", data.getvalue(), 2)


class Comparison:
    """One family's training code, and the real pipeline beside it."""

    def __init__(self, name, folder):
        self.case, self.manifest = CASES[name], manifest_for(name, folder)
        model = self.manifest.model
        self.module = model.data_module(self.manifest.data, {}, CPU)
        self.family, self.objective = self.module.family, self.manifest.objective.build(self.manifest)
        self.network, weights = model.build().eval(), model.pretrained_weights(PinnedRevisions({}))
        self.network.load_state_dict(read_tensors(weights, weights.meta_tensors))
        self.pipeline = load_pipeline(self.case.pipeline)
        if model.pipeline:
            settings = {"expand_timesteps": True} if self.case.pipeline.startswith("wan") else {}
            self.pipeline = getattr(diffusers, model.pipeline)(**self.pipeline.components, **settings)
            self.pipeline.set_progress_bar_config(disable=True)
        self.size = self.family.fixed_size or (WIDTH, HEIGHT)
        self.media, self.images = self.media_file(0), [photo(n + 1, 96, 80) for n in range(self.case.references)]
        if self.family.takes_first_frame:
            self.images = [Image.fromarray(read_video(self.media, 1).frames[0].permute(1, 2, 0).numpy())]

    def media_file(self, seed):
        if self.family.frames == 1:
            return as_file(photo(seed, *self.size))
        frames = torch.stack([as_tensor(photo(seed + n, *self.size)) for n in range(FRAMES)])
        return LoadedFile("a.mp4", write_video(frames, 16), 2)

    def sample(self, prompt, seed=0):
        """Encode a row as the cache would. Another seed gives other images."""
        controls = [as_file(photo(seed + n + 1, 96, 80)) for n in range(self.case.references)]
        row = {"media": self.media_file(seed), "text": prompt, "control": controls}
        features = {name: encoder.encode(row)[0] for name, encoder in self.module.encoders.items()}
        prompts = [grouped(features["text"])["0"] if "text" in features else {}]
        views = [numbered(resolution) for resolution in numbered(features["latents"])]
        return TrainingSample(views, prompts, {}, list(features.get("references", {}).values()))

    def prepare(self, *samples):
        micro_batch = MicroBatch(0, 1, 0, range(len(samples)))
        return self.objective.prepare(samples, micro_batch, Draws(0, micro_batch)).inputs

    def arguments(self):
        arguments = {"num_inference_steps": STEPS, "output_type": "np"}
        if self.family.takes_text:
            arguments |= {"prompt": PROMPT, "width": WIDTH, "height": HEIGHT}
        if self.family.frames > 1:
            arguments["num_frames"] = FRAMES
        return arguments | ({"image": self.images if len(self.images) > 1 else self.images[0]} if self.images else {})

    def run_pipeline(self):
        """Return the latents that the pipeline decodes, and the noise levels that it went through."""
        pipeline, config = self.pipeline, self.pipeline.scheduler.config
        if is_ddpm := "beta_schedule" in config and not config.get("use_flow_sigmas"):
            scheduler = diffusers.DDIMScheduler.from_config(config, clip_sample=False, set_alpha_to_one=True)
        elif config.get("use_flow_sigmas"):
            scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=config["flow_shift"])
        else:
            scheduler = pipeline.scheduler
        steps = []

        def step(*arguments, step=scheduler.step, **options):
            steps.append(step(*arguments, **options))
            return steps[-1]

        def decode(latents, **_):
            raise ReachedDecoder(latents)

        vae = getattr(pipeline, "vae", SimpleNamespace(decode=None))
        with (
            mock.patch.object(pipeline, "scheduler", scheduler),
            mock.patch.object(scheduler, "step", step),
            mock.patch.object(vae, "decode", decode),
        ):
            try:
                pipeline(**self.arguments(), **self.case.unguided, generator=torch.Generator().manual_seed(1))
                latents = steps[-1][0]
            except ReachedDecoder as stopped:
                (latents,) = stopped.args
        levels = (scheduler.timesteps + 0.5) / 1000 if is_ddpm else scheduler.sigmas[:-1]
        return latents, levels.tolist()

    def normalized(self, latents):
        """Return what training would make of an image that the VAE encodes to these latents."""
        if not self.family.vae:
            return latents
        vision = self.module.components.vision
        with mock.patch.object(
            vision.vae, "encode", lambda _: SimpleNamespace(latent_dist=SimpleNamespace(mode=lambda: latents))
        ):
            return self.family.encode_pixels(vision, torch.zeros(1, 3, 1, 1, 1))

    def denoise(self, sample, levels, predict=None):
        """Sample by solving the forward process for the clean latents and the noise, and then noising them less."""
        inputs, process, one, zero = self.prepare(sample), self.family.process(), torch.ones(1), torch.zeros(1)
        x = torch.randn(inputs.noised.x.shape, generator=torch.Generator().manual_seed(1))
        denoisers = list(denoisers_of(self.network, self.family.layout).values())
        for level, next_level in zip(levels, [*levels[1:], None], strict=True):
            (a, time, p), (b, _, q) = (process(*basis, level * one) for basis in ((one, zero), (zero, one)))
            denoiser = denoisers[level < (self.family.layout.index.get("boundary_ratio") or 0)]
            target = (predict or self.family.predict)(denoiser, x, time, inputs.conditioning[0])
            clean, noise = (q * x - b * target) / (a * q - b * p), (a * target - p * x) / (a * q - b * p)
            x = clean if next_level is None else process(clean, noise, next_level * one).x
        return x

    def relative_error(self, ours, theirs):
        return float(self.family.scored((ours - theirs).abs()).max() / theirs.abs().max())


@pytest.fixture(scope="module", params=CASES)
def comparison(request, tmp_path_factory):
    with small_references(), torch.no_grad():
        yield Comparison(request.param, tmp_path_factory.mktemp("manifest"))


def test_training_calls_the_denoiser_as_the_pipeline_does_and_injected_bugs_are_caught(comparison):
    raw, levels = comparison.run_pipeline()
    expected, sample, predict = comparison.normalized(raw), comparison.sample(PROMPT), comparison.family.predict
    assert sample.views[0][0]["latents"].shape == comparison.family.latent_shape(
        *comparison.size, FRAMES if comparison.family.frames > 1 else 1
    )
    assert comparison.relative_error(comparison.denoise(sample, levels), expected) < TOLERANCE

    is_flow = comparison.family.density == "logit_normal"
    bugs = {
        "sign": comparison.denoise(sample, levels, lambda *arguments: -predict(*arguments)),
        "time scale": comparison.denoise(sample, levels, lambda net, x, t, given: predict(net, x, t / 1000, given)),
        "reversed time": comparison.denoise(
            sample, levels, lambda net, x, t, given: predict(net, x, (1 if is_flow else 999) - t, given)
        ),
    }
    if comparison.family.vae:
        bugs["not normalized"] = torch.nn.functional.pixel_unshuffle(raw, 2) if raw.shape != expected.shape else raw
    if comparison.family.takes_text:
        bugs["another prompt"] = comparison.denoise(comparison.sample(OTHER_PROMPT), levels)
    if comparison.images:
        bugs["another image"] = comparison.denoise(comparison.sample(PROMPT, seed=7), levels)
    if comparison.case.pipeline.startswith("wan"):
        short = {"prompt_embeds": sample.prompts[0]["prompt_embeds"][:226]}
        bugs["encode_prompt's own length"] = comparison.denoise(sample._replace(prompts=[short]), levels)
    errors = {name: comparison.relative_error(latents, expected) for name, latents in bugs.items()}
    assert min(errors.values()) > MIN_BUG_ERROR, errors


def test_the_vae_is_given_the_pixels_that_the_pipeline_would_give_it(comparison):
    if not comparison.family.vae or comparison.family.frames > 1:
        pytest.skip("The test above compares a video's first frame, and a DDPM has no VAE.")
    vae = comparison.module.components.vision.vae
    with mock.patch.object(vae, "encode", wraps=vae.encode) as encode:
        comparison.module.encoders["latents"].encode({"media": comparison.media})
    expected = comparison.pipeline.image_processor.preprocess(photo(0, WIDTH, HEIGHT))
    torch.testing.assert_close(encode.call_args.args[0].reshape(expected.shape), expected)


def test_a_batch_of_different_captions_and_noise_levels_equals_its_rows(comparison):
    samples = [comparison.sample(PROMPT), comparison.sample(OTHER_PROMPT, seed=3)]
    inputs, denoiser = (
        comparison.prepare(*samples),
        next(iter(denoisers_of(comparison.network, comparison.family.layout).values())),
    )
    x, time, target = inputs.noised
    assert time[0] != time[1]
    rows = [
        comparison.family.predict(denoiser, x[n : n + 1], time[n : n + 1], comparison.prepare(sample).conditioning[0])
        for n, sample in enumerate(samples)
    ]
    expected = comparison.family.scored((torch.cat(rows) - target).square()).flatten(1).mean(1).sum()
    loss = comparison.objective.loss("main", {"model": comparison.network}, inputs._replace(expert=0), {})[
        "denoising"
    ].sum
    torch.testing.assert_close(loss, expected, rtol=2e-6, atol=0)


def test_the_estimate_has_the_names_and_no_smaller_shapes_than_real_features(comparison):
    real, largest = comparison.sample(PROMPT), comparison.manifest.model.largest_sample(comparison.manifest.data)
    for ours, bound in ((real.views[0][0], largest.views[0][0]), (real.prompts[0], largest.prompts[0])):
        assert ours.keys() == bound.keys()
        assert all(ours[key].shape[1:] == bound[key].shape[1:] and len(ours[key]) <= len(bound[key]) for key in ours)


def test_a_sample_is_what_the_pipeline_makes_of_the_prompt_string(comparison, tmp_path):
    files = [tmp_path / f"{n}.png" for n in range(len(comparison.images))]
    for image, file in zip(comparison.images, files, strict=True):
        image.save(file)
    inputs = {"image": str(files[0]), "more_references": [*map(str, files[1:])]} if files else {}
    if comparison.family.takes_text:
        inputs |= {"width": WIDTH, "height": HEIGHT}
    sampler = comparison.manifest.sample.model_copy(update=inputs | {"steps": STEPS}).build(
        comparison.manifest, {}, CPU
    )
    sampler.check(PROMPT)
    torch.manual_seed(5)
    with mock.patch("runner.recipes.diffusers.sampler.as_output", lambda pixels, fps: pixels):
        ours = sampler.generate(comparison.network, PROMPT, (0, 0))
    torch.manual_seed(5)
    generator = torch.Generator().manual_seed(int(torch.randint(2**31, ())))
    negative = {"negative_prompt": ""} if comparison.case.pipeline.startswith("qwen") else {}
    theirs = np.asarray(comparison.pipeline(**comparison.arguments(), **negative, generator=generator)[0][0])
    torch.testing.assert_close(
        ours.permute(1, 2, 3, 0).reshape(theirs.shape), 2 * torch.from_numpy(theirs) - 1, atol=1e-3, rtol=0
    )


def test_the_default_shift_is_the_one_that_the_pipeline_samples_with(comparison):
    if comparison.case.pipeline == "flux2_klein":
        pytest.skip("Its pipeline's shift depends on the number of steps, so training uses the scheduler's constants.")
    shift = comparison.family.shift(WIDTH * HEIGHT / comparison.family.size_multiple**2)
    scheduler = comparison.pipeline.scheduler
    if "shift" not in scheduler.config:
        assert shift == (scheduler.config.get("flow_shift") if scheduler.config.get("use_flow_sigmas") else 1)
        return
    with mock.patch.object(scheduler, "set_timesteps", wraps=scheduler.set_timesteps) as set_timesteps:
        set_timesteps.__signature__ = inspect.signature(type(scheduler).set_timesteps)
        comparison.run_pipeline()
    mu = set_timesteps.call_args.kwargs.get("mu")
    assert shift == pytest.approx(np.exp(mu) if scheduler.config.use_dynamic_shifting else scheduler.config.shift)


def test_a_caption_that_does_not_count_as_truncated_keeps_its_last_word(comparison):
    if not (comparison.family.takes_text and comparison.family.token_limits):
        pytest.skip("This pipeline truncates nothing.")
    encoder, limit = comparison.module.captions, next(iter(comparison.family.token_limits.values()))
    words = next(count for count in range(limit - 30, limit + 2) if encoder.exceeded_limit("a " * count + "dog") == 1)

    def last_word_matters(count):
        dog, cat = (encoder.embed("a " * count + word, [])["prompt_embeds"] for word in ("dog", "cat"))
        return not torch.equal(dog, cat)

    # A chat template's closing tokens are lost before the caption's own.
    assert last_word_matters(words - 1) and not last_word_matters(limit)
