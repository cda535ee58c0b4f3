"""Regression tests for ways to misread a user's files. Each folder in tests/inputs is an example of one."""

import json
import shutil

import pytest
from helpers import (
    HUNYUAN_BASE,
    INPUTS,
    MULTIVIEW,
    NEXT_SCALE,
    PYRAMID,
    PYRAMID_ON_IMAGES,
    ROOT,
    STAGE1,
    THREE_STEPS,
    check_data,
    cli,
    cli_with_workers,
    few_clips,
    log_of,
    options,
    pixels_of,
    train,
)
from layouts import IMAGES, files, indexed, saved, shown, write_tar
from PIL import Image

from runner.errors import UserError
from runner.media.audio import read_audio
from runner.plugin import Column

SPEECH = {"audio": Column("file_name", "audio"), "text": Column("text")}
NOT_HELD_OUT = ("data.held_out=0", "unset=eval")


def texts(*arguments, **settings):
    return [row["text"] for row in shown(indexed(*arguments, **settings))]


def test_a_quotation_mark_in_a_tsv_is_text(cache):
    expected = [f"row {n}" for n in range(1, 11)]
    expected[1], expected[5] = '"It was late', 'and so we left."'
    assert texts(INPUTS / "quote-merges-rows", SPEECH, cache) == expected


@pytest.mark.parametrize("delimiter", "\t|")
def test_a_spreadsheets_quoting_is_still_undone(tmp_path, cache, delimiter):
    table = 'file_name;text\n1.wav;"He said ""go"""\n2.wav;"two\nlines"\n3.wav;"a;b"\n'.replace(";", delimiter)
    files(tmp_path, {"metadata.csv": table, **{f"{n}.wav": "" for n in "123"}})
    assert texts(tmp_path, SPEECH, cache) == ['He said "go"', "two\nlines", f"a{delimiter}b"]


def test_a_quotation_mark_that_may_merge_rows_of_a_csv_is_an_error_whose_suggested_fixes_work(tmp_path, cache):
    shutil.copytree(INPUTS / "quote-merges-rows", tmp_path / "d")
    (table := tmp_path / "d/metadata.tsv").write_text(table.read_text().replace("\t", ","))
    with pytest.raises(UserError, match=r'line 3: a " opens a cell .* data\.quoting = false'):
        indexed(table, SPEECH, cache)
    assert [len(texts(table, SPEECH, cache, quoting=quoting)) for quoting in (False, True)] == [10, 6]


def test_a_table_without_a_header(tmp_path, cache):
    assert shown(indexed(INPUTS / "headerless-table", SPEECH, cache)) == [
        {"audio": "wavs/A-1.wav", "text": "Row one, read out."}
    ]
    files(tmp_path, {"two.csv": "a.wav|one, two\n", "three.csv": "a.wav|ann|one\n", "a.wav": ""})
    assert texts(tmp_path / "two.csv", SPEECH, cache) == ["one, two"]
    with pytest.raises(UserError, match=r"seems to have no header.* data\.header"):
        indexed(tmp_path / "three.csv", SPEECH, cache)
    assert texts(tmp_path / "three.csv", SPEECH, cache, header=["file_name", "speaker", "text"]) == ["one"]


def test_m4a_and_animated_webp_and_png_load(cache):
    _, index = indexed(INPUTS / "captioned-files-vanish/audio", SPEECH, cache)
    m4a = read_audio(index[0]["audio"], 9, "")
    assert len(index) == 2 and 0.25 <= m4a.seconds < 0.4 and m4a.samples.abs().max() > 0.05
    output = check_data(HUNYUAN_BASE, INPUTS / "captioned-files-vanish/video", "model.pixel_frames=9").out
    assert "3 rows for training" in output and "Bucket 32x32, 9 frames: 2 rows" in output


def test_every_captioned_file_is_used_or_named_with_the_reason(tmp_path):
    image = Image.new("RGB", (32, 32))
    tree = {f"{name}.{name}": saved(image.save, kind) for name, kind in (("tga", "TGA"), ("jp2", "JPEG2000"))}
    tree |= {"odd.xyz": "?", "sound.wav": "?", "good.png": saved(image.save, "PNG")}
    tree |= {f"{name.partition('.')[0]}.txt": "a caption" for name in (*tree, "alone")}
    output = check_data(PYRAMID, files(tmp_path, tree), *PYRAMID_ON_IMAGES).out
    assert "3 rows for training" in output and "Not using 3 files" in output
    assert "odd.xyz has a format (.xyz) that cannot be read as images" in output
    assert "sound.wav is audio, but this model reads images" in output and "alone.txt has no media file" in output


@pytest.mark.parametrize("ending", ["jpg", "png"])
def test_images_given_to_a_video_recipe_are_named_and_the_suggested_fix_works(store, tmp_path, ending):
    (folder := tmp_path / "images").mkdir()
    for n in range(48):
        Image.new("RGB", (32, 32), (n, 0, 0)).save(folder / f"{n:02}.{ending}")
        (folder / f"{n:02}.txt").write_text("red")
    result = check_data(PYRAMID, folder)
    assert result.code == 2 and f"00.{ending}" in result.err and "image, but this model reads video" in result.err
    assert 'set model.reads = "image" and model.pixel_frames = 1' in result.err
    assert "48 rows for training" in log_of(
        train(store, PYRAMID, *THREE_STEPS, f"data.uri={folder}", "unset=sample", *PYRAMID_ON_IMAGES)
    )


def test_a_truncated_wav_is_reported():
    result = check_data(STAGE1, INPUTS / "truncated-media-accepted", *NOT_HELD_OUT)
    assert result.code == 2 and "cut.wav: is truncated: its header states 32,000 bytes, and it has 15,978" in result.err


def long_caption_data(name, folder):
    given = INPUTS / "captions-cut-in-silence"
    caption = (given / "a.txt").read_text()
    if name in ("hunyuan", "pyramid"):
        return given
    if name == "multiview":
        clip = {"data_path": ["a.mp4"] * 2, "text_prompt": caption, "angle": {"elv": 0, "azi_start": 0}}
        return files(folder, {"a.mp4": (given / "a.mp4").read_bytes(), "list.json": json.dumps([clip])}) / "list.json"
    media = (
        ROOT / "runner/demo" / ("speech/clips/one_bass_0.flac" if name == "tts" else "pictures/red_disc_black_0.png")
    )
    return files(folder, {f"a{media.suffix}": media.read_bytes(), "a.txt": caption})


@pytest.mark.parametrize(
    ("name", "manifest"),
    [
        ("tts", STAGE1),
        ("hunyuan", HUNYUAN_BASE),
        ("pyramid", PYRAMID),
        ("multiview", MULTIVIEW),
        ("next_scale", NEXT_SCALE),
    ],
)
def test_truncated_text_is_counted_with_a_cold_or_warm_cache_or_none(store, tmp_path, name, manifest):
    every = ("train.steps=1", "train.global_batch=4", "train.micro_batch=4", "schedule.warmup_steps=0")
    every += ("data.held_out=0", "unset=sample")
    every += (f"data.uri={long_caption_data(name, tmp_path / 'data')}",)
    unset = {"tts": ("unset=eval",), "next_scale": ('unset=["eval", "checkpoint.best"]',)}
    last_stage = ("model.text.max_tokens=16", *unset.get(name, ()))
    cold, warm, uncached = (
        train(store, manifest, *last_stage, other, set_all=every) for other in ("seed=1", "seed=2", "data.cache=false")
    )
    assert "Encoding the entries" in log_of(cold) and "Encoding the entries" not in log_of(warm)
    assert all("The text of 1 of 1 row is cut at model.text.max_tokens = 16" in log_of(run) for run in (cold, warm))
    assert "The text of 1 of this process's 1 sample is cut at model.text.max_tokens = 16" in log_of(uncached)

    image = ROOT / "runner/demo/pictures/red_disc_black_0.png"
    stills = files(tmp_path / "stills", {f"{view}.png": image.read_bytes() for view in "01"})
    inputs = {"hunyuan": [f"image={image}"], "multiview": [f"stills={stills}"]}.get(name, [])
    inputs += ["steps=2"] * (name != "next_scale") + ["later_steps=2"] * (name == "pyramid")
    arguments = ("sample", cold.id, "--out", tmp_path / "out", *options("--input", inputs), "--prompt")
    long = cli_with_workers(*arguments, "a red disc " * (10 if name == "tts" else 100))
    # Speech is split into segments, so none of it is cut.
    assert "(10 segments)" in long.out if name == "tts" else "model.text.max_tokens" in long.err
    short = cli_with_workers(*arguments, "a red disc")
    assert short.code == long.code == 0 and "max_tokens" not in short.err


def center_color(file):
    """Return the color of the center pixel."""
    pixels = pixels_of(file)
    pixels = pixels[0] if pixels.ndim == 4 else pixels
    return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].tolist()


def test_colors_are_those_that_a_viewer_shows():
    assert center_color(INPUTS / "video-colour/untagged_720p.mp4") == pytest.approx([200, 60, 40], abs=2)
    assert min(center_color(INPUTS / "video-colour/pq_white.mp4")) > 240
    assert center_color(INPUTS / "video-colour/alpha.mov") == [255, 255, 255]
    assert center_color(INPUTS / "picture-profile-ignored/p3.jpg") == pytest.approx([65, 183, 61], abs=1)


def test_a_png_with_megabytes_of_metadata_loads():
    assert "1 row for training" in check_data(PYRAMID, INPUTS / "png-large-metadata", *PYRAMID_ON_IMAGES).out


def test_a_tar_with_dotted_names_gives_what_its_folder_gives(tmp_path, cache):
    shutil.unpack_archive(tar := INPUTS / "tar-dotted-names/data.tar", tmp_path / "folder")
    rows = shown(indexed(tar.parent, IMAGES, cache))
    assert len(rows) == 3 and rows == shown(indexed(tmp_path / "folder", IMAGES, cache))
    # WebDataset's own use of a second dot: one sample with two images.
    write_tar(tmp_path / "a.tar", [("a.png", b"image"), ("a.depth.png", b"depth"), ("a.txt", b"text")])
    assert shown(indexed(tmp_path / "a.tar", IMAGES, cache)) == [{"image": "a.png", "text": "text"}]


def test_a_save_to_disk_folder_loads(tmp_path, cache):
    assert texts(INPUTS / "arrow-folder", {"text": Column("text")}, cache) == ["x"]
    files(shutil.copytree(INPUTS / "arrow-folder", tmp_path / "d"), {"a.png": "image"})
    assert shown(indexed(tmp_path / "d", IMAGES, cache)) == [{"image": "a.png", "text": "x"}]


def test_a_timestamp_beside_a_parquet_caption():
    settings = (*PYRAMID_ON_IMAGES, "data.columns.text=meta.caption")
    assert "1 row for training" in check_data(PYRAMID, INPUTS / "parquet-timestamp-traceback", *settings).out


def test_a_clip_that_is_too_short_at_half_its_rate_is_named_with_that_reason():
    settings = ("model.pixel_frames=9", "data.buckets.frames=[9]")
    output = check_data(HUNYUAN_BASE, INPUTS / "skip-reason-misleads", *settings).out
    assert "1 row for training" in output and "sixty.mp4" in output
    assert "fewer than 9 frames after its frame rate was halved from 60 to 30 fps" in output


@pytest.mark.parametrize("cached", ["true", "false"])
def test_a_vae_that_overflows_is_blamed_and_not_the_images(cached):
    folder = INPUTS / "vae-overflow-blames-rows"
    vae = ("model.vae.type=image", "model.vae.channels=4", f"model.vae.pretrained={folder / 'weights'}")
    settings = (*PYRAMID_ON_IMAGES, *vae, "data.buckets.sizes=[[64, 64]]", f"data.cache={cached}")
    result = check_data(PYRAMID, folder / "data", *settings, "model.vae.dtype=fp16", "data.max_unreadable=9")
    assert result.code == 2 and 'set that to "fp32" or "bf16"' in result.err and "remove" not in result.err
    for dtype in ("fp32", "bf16"):
        assert check_data(PYRAMID, folder / "data", *settings, f"model.vae.dtype={dtype}").code == 0


def test_a_json_array_in_a_jsonl_file_is_read(tmp_path, cache):
    rows = [{"file_name": "a.png", "text": f"row {n}"} for n in range(3)]
    for indent in (None, 2):
        files(tmp_path, {"metadata.jsonl": json.dumps(rows, indent=indent), "a.png": ""})
        assert texts(tmp_path, IMAGES, cache) == ["row 0", "row 1", "row 2"]
    files(tmp_path, {"metadata.jsonl": json.dumps(rows, indent=2)[:-3]})
    with pytest.raises(UserError, match="must hold one JSON object on each line, or one JSON array of objects"):
        indexed(tmp_path, IMAGES, cache)


def test_repeats_is_not_mistaken_for_repeat():
    output = cli("check", PYRAMID, "--set", "data.repeats=10").err
    assert "set num_repeats" in output and '"repeat"' not in output and "data.repeat?" not in output


def test_validation_rows_that_are_training_rows_get_a_warning(tmp_path):
    folder = few_clips(tmp_path / "data")
    header, *rows = (folder / "metadata.csv").read_text().splitlines()
    shutil.copy(folder / rows[0].split(",")[0], folder / "copy.flac")
    validation = [header, "copy.flac,other words,ann", *rows[10:]]
    files(folder, {"a.csv": "\n".join([header, *rows[:10]]), "b.csv": "\n".join(validation)})
    settings = (f"data.validation={folder / 'b.csv'}", "data.held_out=0")
    output = check_data(STAGE1, folder / "a.csv", *settings).out
    assert (
        "Warning: the training data has the same contents as 1 of the 3 held-out rows" in output
        and "copy.flac" in output
    )
    files(folder, {"b.csv": "\n".join([header, *rows[10:]])})
    disjoint = check_data(STAGE1, folder / "a.csv", *settings)
    assert disjoint.code == 0 and "Warning" not in disjoint.out
