"""Codecs, speaker encoders and tokenizers. Pretrained models are tiny instances of the libraries' real classes."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from helpers import DEMO, SHORT, STAGE1, STAGE2, column, few_clips, log_of, resume, train
from judge import NearestClipClassifier

from runner.errors import Exit, UserError
from runner.hub.revisions import PinnedRevisions
from runner.manifest.resolve import resolve
from runner.recipes.tts.encoders.base import AudioClip
from runner.recipes.tts.encoders.config import CodecSpec, SpeakerEncoderSpec, TextEncoderSpec
from runner.recipes.tts.tokens import build_tokenizer
from runner.storage import Location

CPU = torch.device("cpu")


def clip(name="seven_alto_0"):
    return AudioClip(Location.of(DEMO / f"clips/{name}.flac"), 10, "")


@pytest.fixture
def data(tmp_path):
    return [*SHORT, f"data.uri={few_clips(tmp_path / 'data')}"]


def save_codec(kind, folder):
    import transformers as t

    torch.manual_seed(0)
    shared = {"sampling_rate": 16000, "hidden_size": 16, "num_filters": 4, "codebook_size": 16}
    if kind == "encodec":
        model = t.EncodecModel(t.EncodecConfig(**shared, upsampling_ratios=[8, 8, 8], target_bandwidths=[0.25, 0.5]))
    elif kind == "mimi":
        attention = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        quantizer = {"num_quantizers": 3, "codebook_dim": 8, "vector_quantization_hidden_dimension": 8}
        sizes = {"upsampling_ratios": [8, 8, 4], "upsample_groups": 16, "intermediate_size": 16}
        model = t.MimiModel(t.MimiConfig(**shared, **attention, **quantizer, **sizes))
    else:
        sizes = {"encoder_hidden_size": 2, "decoder_hidden_size": 16, "downsampling_ratios": [8, 8, 8]}
        model = t.DacModel(t.DacConfig(sampling_rate=16000, n_codebooks=2, codebook_size=16, **sizes))
    for name, buffer in model.named_buffers():
        if name.endswith(("embed", "embed_sum")):
            buffer.normal_(std=0.1)
    model.save_pretrained(folder)
    return model.eval()


def save_xvector(folder):
    import transformers as t

    convolutions = {
        "conv_dim": (8, 8),
        "conv_stride": (8, 8),
        "conv_kernel": (16, 16),
        "num_conv_pos_embedding_groups": 2,
    }
    layers = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = t.WavLMForXVector(t.WavLMConfig(**convolutions, **layers, tdnn_dim=(8,) * 5, xvector_output_dim=12))
    extractor = t.Wav2Vec2FeatureExtractor(sampling_rate=16000)
    model.save_pretrained(folder)
    extractor.save_pretrained(folder)
    return model.eval(), extractor


def test_the_mel_codec_preserves_the_word_and_the_speaker(tmp_path):
    codec, classify = CodecSpec.of("mel").build(PinnedRevisions({}), CPU), NearestClipClassifier(DEMO)
    for word, voice in (("seven", "alto"), ("two", "bass"), ("nine", "soprano")):
        original = clip(f"{word}_{voice}_0")
        latents = codec.encode(original)
        assert latents.shape[1] == 64 and len(latents) == pytest.approx(original.audio.seconds * 31.25, abs=1)
        (tmp_path / "a.wav").write_bytes(codec.decode(latents).contents)
        assert classify(tmp_path / "a.wav") == (word, voice)


@pytest.mark.parametrize("kind", ["encodec", "dac", "mimi"])
def test_a_clips_latents_do_not_depend_on_the_other_clips_of_its_batch(kind, tmp_path):
    save_codec(kind, tmp_path)
    codec = CodecSpec.of("transformers", pretrained=str(tmp_path)).build(PinnedRevisions({}), CPU)
    clips = [clip(f"{word}_{voice}_0") for word in ("one", "seven", "six", "two") for voice in ("alto", "bass")]
    with torch.no_grad():
        together, alone = codec.encode_batch(clips), [codec.encode(own) for own in clips]
    assert len({len(latents) for latents in alone}) > 2
    torch.testing.assert_close(together, alone)


@pytest.mark.parametrize("kind", ["encodec", "dac", "mimi"])
def test_a_transformers_codec_gives_the_models_own_round_trip_and_trains(kind, tmp_path, store, data):
    model, folder = save_codec(kind, tmp_path / kind), str(tmp_path / kind)
    codec = CodecSpec.of("transformers", pretrained=folder).build(PinnedRevisions({}), CPU)
    wave = clip().audio.at(16000)
    wave = torch.nn.functional.pad(wave, (0, -len(wave) % 512))[None, None]
    with torch.no_grad():
        latents = codec.encode(clip())
        theirs = model(wave, **({"bandwidth": 0.5} if kind == "encodec" else {})).audio_values.flatten()
        ours, rate = soundfile.read(io.BytesIO(codec.decode(latents).contents), dtype="float32")
    assert (rate, codec.frame_rate, latents.shape) == (16000, 16000 / 512, (wave.shape[-1] // 512, 16))
    torch.testing.assert_close(torch.tensor(ours), theirs.clamp(-1, 1), atol=1e-4, rtol=0)

    run = train(store, STAGE1, *data, f'model.codec={{type="transformers", pretrained="{folder}"}}')
    assert soundfile.info(f"{run.samples}/step-00000003/0.wav").samplerate == 16000


def test_a_wrong_size_or_changed_weights_are_refused(tmp_path, store, data):
    save_codec("dac", tmp_path / "dac")
    codec = ["model.codec.type=transformers", f"model.codec.pretrained={tmp_path / 'dac'}"]
    assert "Set it to 16" in log_of(train(store, STAGE1, *data, *codec, "model.codec.dim=8", expect=Exit.BAD_INPUT))
    run = train(store, STAGE1, *data, *codec, "model.codec.dim=16", stop_after=1)
    # Stage 2 may state the size that stage 1 left to the codec.
    assert resolve(STAGE2, ["model.codec.dim=16"], codec).manifest.model.codec.dim == 16
    save_codec("encodec", tmp_path / "dac")
    assert "has changed since" in log_of(resume(run, expect=Exit.BAD_INPUT))


def test_an_x_vector_model_from_the_hub_stays_pinned_to_its_first_commit(tmp_path, store, data, monkeypatch):
    import huggingface_hub.constants

    repository = tmp_path / "hub/models--lab--voices"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(commit):
        saved = save_xvector(repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return saved

    model, extractor = publish("a" * 40)
    settings = {"pretrained": "lab/voices", "dim": 12, "min_seconds": 0.1}
    encoder = ["model.speaker.encoder.type=xvector", *(f"model.speaker.encoder.{k}={v}" for k, v in settings.items())]
    run = train(store, STAGE2, *encoder, set_all=data)
    revisions = run.checkpoint().state()["assets"]["pins"]
    assert revisions == {"lab/voices": "a" * 40} and column(run, "loss/speaker")[0] > 0

    publish("b" * 40)
    with torch.no_grad():
        theirs = model(**extractor(clip().audio.at(16000), sampling_rate=16000, return_tensors="pt")).embeddings[0]
        pinned, newest = (
            SpeakerEncoderSpec.of("xvector", **settings).build(PinnedRevisions(p), CPU) for p in (revisions, {})
        )
        assert torch.equal(pinned.encode(clip()), theirs) and not torch.equal(newest.encode(clip()), theirs)
    with pytest.raises(UserError, match="lab/nothing"):
        SpeakerEncoderSpec.of("xvector", pretrained="lab/nothing", dim=12).build(PinnedRevisions({}), CPU)


def test_a_missing_x_vector_head_is_an_error_and_not_randomly_initialized(tmp_path):
    model, _ = save_xvector(tmp_path)
    model.wavlm.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"lacks \d+ weights"):
        SpeakerEncoderSpec.of("xvector", pretrained=str(tmp_path), dim=12, min_seconds=0).build(
            PinnedRevisions({}), CPU
        ).encode(clip())


@pytest.mark.titanet
def test_titanet_gives_nemos_own_embedding_and_trains(tmp_path, store, data):
    from nemo.collections.asr.models import EncDecSpeakerLabelModel
    from omegaconf import OmegaConf

    block = {"filters": 16, "repeat": 1, "kernel": [3], "stride": [1], "dilation": [1], "dropout": 0.1}
    block |= {"residual": False, "separable": True, "se": True, "se_context_size": -1}
    parts = {
        "preprocessor": ("AudioToMelSpectrogramPreprocessor", {"sample_rate": 16000, "features": 20, "dither": 1e-5}),
        "encoder": ("ConvASREncoder", {"feat_in": 20, "activation": "relu", "conv_mask": True, "jasper": [block]}),
        "decoder": ("SpeakerDecoder", {"feat_in": 16, "num_classes": 3, "pool_mode": "attention", "emb_sizes": 12}),
    }
    config = {key: {"_target_": f"nemo.collections.asr.modules.{name}", **rest} for key, (name, rest) in parts.items()}
    model = EncDecSpeakerLabelModel(
        OmegaConf.create(config | {"train_ds": {"manifest_filepath": None, "defer_setup": True}})
    )
    file = str(tmp_path / "tiny.nemo")
    model.save_to(file)

    soundfile.write(tmp_path / "a.wav", clip().audio.at(16000), 16000, subtype="FLOAT")
    settings = {"pretrained": file, "dim": 12, "min_seconds": 0.1}
    ours = SpeakerEncoderSpec.of("titanet", **settings).build(PinnedRevisions({}), CPU).encode(clip())
    torch.testing.assert_close(ours, model.get_embedding(str(tmp_path / "a.wav"))[0])
    encoder = ["model.speaker.encoder.type=titanet", *(f"model.speaker.encoder.{k}={v}" for k, v in settings.items())]
    assert column(train(store, STAGE2, *encoder, set_all=data), "loss/speaker")[0] > 0


def test_precomputed_latents_and_speaker_embeddings_need_no_audio(tmp_path, store):
    rows, random = [("latents", "speaker_vector", "text")], np.random.default_rng(0)
    for number in range(8):
        np.save(tmp_path / f"{number}.npy", random.normal(size=(3 + number, 5)).astype(np.float16))
        torch.save(torch.randn(1, 7) * (number > 1), tmp_path / f"{number}.pt")
        rows.append((f"{number}.npy", f"{number}.pt", f"text {number}"))
    with (tmp_path / "metadata.csv").open("w") as table:
        csv.writer(table).writerows(rows)
    everywhere = [*SHORT, f"data.uri={tmp_path}", 'model.codec={type="precomputed", dim=5, frame_rate=12.5}']
    speaker = 'model.speaker.encoder={type="precomputed", dim=7}'

    run = train(store, STAGE2, speaker, set_all=everywhere)
    assert np.load(f"{run.samples}/step-00000003/0.npy").shape[1] == 5 and "have no speaker embedding" in log_of(run)

    np.save(tmp_path / "0.npy", np.ones((4, 3)))
    np.save(tmp_path / "1.npy", np.array([print], dtype=object))
    np.save(tmp_path / "2.npy", np.full((3, 5), np.inf))
    shutil.copy(tmp_path / "metadata.csv", tmp_path / "3.npy")
    message = train(store, STAGE1, *everywhere, expect=Exit.BAD_INPUT).status()["message"]
    assert "4 rows of" in message and "0.npy: has shape [4, 3]" in message and "not finite" in message


def test_a_tokenizer_from_a_folder_feeds_modernbert(tmp_path, store, data):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<s>", "<pad>", "</s>", "<unk>", "one", "two"]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = str(tmp_path / "tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)

    sizes = {"width": 16, "layers": 2, "heads": 2, "mlp_width": 16, "tokenizer": folder}
    assert build_tokenizer(TextEncoderSpec.of(**sizes), PinnedRevisions({}))("two one") == [0, 5, 4, 2]
    with pytest.raises(UserError, match="has 6 tokens"):
        build_tokenizer(TextEncoderSpec.of(**sizes, vocabulary=5), PinnedRevisions({}))
    text = [f"model.text.{key}={json.dumps(value)}" for key, value in {"type": "modernbert", **sizes}.items()]
    assert train(store, STAGE1, *data, *text, "train.activation_checkpointing=true").samples.names()


def test_long_text_is_truncated_and_counted(store, data):
    log = log_of(train(store, STAGE1, *data, "model.text.max_tokens=5"))
    assert "rows is cut at model.text.max_tokens = 5" in log
