"""Every built-in layout, and the data formats that each recipe's original training script uses."""

import gzip
import json
import pickle
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import SHORT, STAGE1, STAGE2, check_error, column, log_of, results, rows_read, train
from layouts import IMAGES, LAYOUTS, Payload, files, indexed, read_samples, saved, shown, write, write_lmdb, write_tar

from runner.data.sources import members
from runner.errors import UserError
from runner.media.arrays import read_array, read_arrays
from runner.plugin import Column

SAMPLES = [(f"é {n} [x].jpg", f"image {n}".encode(), {"text": text}) for n, text in enumerate(("007", "NA", "../a, b"))]


def contents(found):
    return shown(found, lambda file: file.read())


def test_the_same_speech_trains_to_identical_losses_in_every_layout(store, real_speech, tmp_path):
    samples, runs = read_samples(real_speech, every=23), []
    for layout in LAYOUTS:
        uri = tmp_path / layout / write(layout, samples, tmp_path / layout)
        settings = (*SHORT, "unset=init", f"data.uri={uri}", "data.held_out=0.1", "model.blocks=1")
        runs.append(train(store, STAGE2, *settings))
        # Clear the cache, so that each layout's own files are decoded.
        store.cache.remove()
    assert all(results(run) == results(runs[0]) for run in runs) and len(set(column(runs[0], "loss"))) == 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_odd_names_and_captions_stay_as_they_are(tmp_path, cache, layout):
    kind = {"captions": "folder", "tar": "webdataset"}.get(layout, layout)
    uri = tmp_path / write(layout, SAMPLES, tmp_path, "image")
    for settings in ({}, {"type": kind}):
        rows = sorted(contents(indexed(uri, IMAGES, cache, **settings)), key=lambda row: row["image"])
        assert rows == [{"image": data, **fields} for _, data, fields in SAMPLES]


def test_json_and_captions_as_windows_saves_them(tmp_path, cache):
    lines = (
        '\ufeff{"File Name": "in\\\\a.PNG", "Text": 1.50}\r\n\r\n{"file_name": "in/a.PNG", "text": " b\\r\\nc "}\r\n'
    )
    files(tmp_path, {"metadata.jsonl": lines, "in/a.PNG": "a", "in/a.TXT": "\ufeff1.50\r\n", "in/._a.txt": b"\xff"})
    assert [row["text"] for row in shown(indexed(tmp_path, IMAGES, cache))] == ["1.50", "b\nc"]
    assert shown(indexed(tmp_path / "in", IMAGES, cache)) == [{"image": "a.PNG", "text": "1.50"}]


def test_hunyuan_raw_and_prepared(tmp_path, cache):
    latents = np.ones((1, 16, 2, 4, 4), np.float16)
    prepared = {"video_id": "v", "latent_shape": latents.shape, "prompt": "p", "npy_save_path": "./out/v.npy"}
    tree = {
        "lists/meta.txt": "meta/0.json\r\n\r\nmeta/1.json\n",
        "v.mp4": "video",
        "out/v.npy": saved(np.save, latents),
    }
    for n in "01":
        tree[f"meta/{n}.json"] = json.dumps({"video_path": "v.mp4", "raw_caption": {"long caption": n}})
        tree[f"out/json/{n}.json"] = "\ufeff" + json.dumps(prepared)
    root, text = str(files(tmp_path, tree)), {"text": "raw_caption.long caption"}
    columns = {"video": Column("video_path", "video"), "text": Column("prompt")}
    raw = indexed(tmp_path / "lists/meta.txt", columns, cache, root=root, columns=text)
    assert contents(raw) == [{"video": b"video", "text": n} for n in "01"]
    columns = {"latents": Column("npy_save_path", "array"), "text": Column("prompt")}
    rows = shown(indexed(tmp_path / "out/json", columns, cache, root=root), lambda file: read_array(file).shape)
    assert rows == [{"latents": latents.shape, "text": "p"}] * 2


def test_pyramid_flow_lines_and_multi_view_lists(tmp_path, cache):
    features = {"prompt_embed": torch.ones(1, 2, 3).bfloat16(), "prompt_attention_mask": torch.ones(1, 2).long()}
    line = {"text": "t", "latent": str(tmp_path / "l.pt"), "text_fea": "f.pt", "frames": [0, 2]}
    views = [{"data_path": ["0.mp4", "1.mp4"], "text_prompt": "t", "angle": {"elv": 15.0, "azi_start": -90}}]
    tree = {"a/v.jsonl": json.dumps(line), "views.json": json.dumps(views), "0.mp4": "front", "1.mp4": "back"}
    for name, value in (("l.pt", torch.ones(1, 16, 1, 2, 2).bfloat16()), ("f.pt", features)):
        tree[name] = saved(lambda file, value=value: torch.save(value, file))
    files(tmp_path, tree)

    columns = {name: Column(name, "array") for name in ("latent", "text_fea")} | {"frames": Column("frames", many=True)}
    (row,) = shown(indexed(tmp_path / "a/v.jsonl", columns, cache, root=str(tmp_path)), read_arrays)
    torch.testing.assert_close(row["text_fea"], features)
    assert row["latent"][""].dtype == torch.bfloat16 and row["frames"] == ["0", "2"]
    columns = {"views": Column("data_path", "video", many=True), "elevation": Column("angle.elv")}
    assert contents(indexed(tmp_path / "views.json", columns, cache)) == [
        {"views": [b"front", b"back"], "elevation": "15.0"}
    ]


def test_star_csv_with_cached_features_and_a_validation_file(tmp_path, cache):
    table = "id,image_save_path,caption,cogvlm_caption\n1,/gone/laion-5b/x/{0}.v1.jpg,,{0}\n"
    tree = {f"{name}.csv": table.format(name) for name in ("train", "val")}
    tree |= {f"clip/laion-5b/x/{name}.v1.npz": saved(np.savez, attn_mask=[len(name)]) for name in ("train", "val")}
    beside = {"clip": {"of": "image_save_path", "marker": "laion-5b", "folder": f"{tmp_path}/clip", "suffix": ".npz"}}
    settings = {
        "beside": beside,
        "columns": {"text": ["caption", "cogvlm_caption"]},
        "validation": f"{tmp_path}/val.csv",
    }
    columns = {"clip": Column("clip", "array"), "text": Column("text")}
    found = indexed(files(tmp_path, tree) / "train.csv", columns, cache, **settings)
    rows = shown(found, lambda file: int(read_arrays(file)["attn_mask"]))
    assert rows == [{"clip": 5, "text": "train"}, {"clip": 3, "text": "val"}]
    assert [span.validation for span in found[0].spans] == [False, True]


def test_star_shards_with_every_filter(tmp_path, cache):
    valid = {"caption": "a cat http://x.y/z --ar 3:2", "width": 300, "height": 200, "punsafe": 0.5, "LANGUAGE": "en"}
    faults = {
        "unsafe": ({"punsafe": 0.51}, {"column": "punsafe", "max": 0.5}),
        "small": ({"height": 127}, {"column": "height", "min": 128}),
        "wide": ({"width": 601}, {"column": "width", "per": "height", "min": 1 / 3, "max": 3}),
        "short": ({"caption": "cat"}, {"column": "caption", "min_length": 4, "max_length": 1999}),
        "latin": ({"caption": "cat 12"}, {"column": "caption", "min_latin": 0.6}),
        "running": ({"caption": "caaaaat"}, {"column": "caption", "lacks": r"(.)\1{4}"}),
        "language": ({"LANGUAGE": "xx"}, {"column": "LANGUAGE", "none_of": ["xx"]}),
    }
    samples = {"valid": valid, "unrated": valid | {"punsafe": None}} | {k: valid | v[0] for k, v in faults.items()}
    pairs = [((f"./{key}.webp", key.encode()), (f"./{key}.json", json.dumps(v).encode())) for key, v in samples.items()]
    write_tar(tmp_path / "0.tar", [member for pair in pairs for member in pair])
    filters = {name: rule for name, (_, rule) in faults.items()}
    found = indexed(tmp_path, IMAGES, cache, filters=filters, strip=[r"https?://\S+", r"--(v|ar|iw) \S+"])
    assert contents(found) == [{"image": b"valid", "text": "a cat"}, {"image": b"unrated", "text": "a cat"}]
    assert found[0].filtered == {f"data.filters.{name}": 1 for name in faults}
    with pytest.raises(UserError, match='Did you mean "punsafe"'):
        indexed(tmp_path, IMAGES, cache, filters={"a": {"column": "punsave", "max": 0.5}})


def test_max_length_drops_a_text_of_any_length(tmp_path, cache):
    files(tmp_path, {"a.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in ("short", "x" * 200_000))})
    filters = {"long": {"column": "text", "max_length": 1000}}
    found = indexed(tmp_path / "a.jsonl", {"text": Column("text", "verbatim")}, cache, filters=filters)
    assert contents(found) == [{"text": "short"}] and found[0].filtered == {"data.filters.long": 1}


def test_a_filter_sees_a_verbatim_text_as_the_model_does(tmp_path, cache):
    texts = ("  indented", " \x1b[0m", " " + "x" * 200_000, "flush")
    write_tar(tmp_path / "0.tar", [(f"{n}.json", json.dumps({"text": text}).encode()) for n, text in enumerate(texts)])
    columns, settings = {"text": Column("text", "verbatim")}, {"max_unreadable": 2}
    settings["filters"] = {"indented": {"column": "text", "matches": "^ |sh$"}}
    assert contents(indexed(tmp_path, columns, cache, reader_version=2, **settings)) == [{"text": "flush"}]
    assert [row["text"] for row in contents(indexed(tmp_path, columns, cache, **settings))] == list(texts)


@pytest.mark.parametrize(("version", "held_out"), [({}, 1), ({"reader_version": 2}, 3)])
def test_validation_rows_are_not_repeated(tmp_path, cache, version, held_out):
    files(tmp_path, {"train.csv": "text\na\n", "val.csv": "text\nb\n"})
    settings = {"validation": f"{tmp_path}/val.csv", "num_repeats": 3, **version}
    found = indexed(tmp_path / "train.csv", {"text": Column("text")}, cache, **settings)
    assert [row["text"] for row in shown(found)] == ["a"] * 3 + ["b"] * held_out


def test_star_lmdb_runs_no_code(tmp_path, cache):
    entries = [(pickle.dumps(key, protocol), pickle.dumps(key.encode())) for key, protocol in (("a", 4), ("b", 3))]
    entries += [(b"__keys__", pickle.dumps(["a", "b"])), (b"c", pickle.dumps(Payload(tmp_path / "ran")))]
    write_lmdb(tmp_path / "set-0", entries, subdir=False)
    info = {key: {"height": 9, "prompt": "one", "gpt_caption": "two"} for key in "ab"}
    files(tmp_path, {"set-0-info.json": json.dumps(info), "set-0-prompt.json": json.dumps({"b": {"prompt": "new"}})})
    columns = IMAGES | {"text": Column("text", many=True)}
    found = indexed(
        tmp_path, columns, cache, columns={"text": ["prompt", "florence_en", "gpt_caption"]}, max_unreadable=1
    )
    assert sorted(contents(found), key=str) == [
        {"image": b"a", "text": ["one", "two"]},
        {"image": b"b", "text": ["new", "two"]},
    ]
    assert "posix.mkdir" in found[0].problems[0] and not (tmp_path / "ran").exists()


def test_tts_latents_as_lists_of_numbers_train_like_files(store, tmp_path):
    latents = [np.random.default_rng(n).standard_normal((5 + n, 3), np.float32) for n in range(5)]
    rows = [{"latents": array.tolist(), "text": str(n)} for n, array in enumerate(latents)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    tree = {f"b/{n}.npy": saved(np.save, array) for n, array in enumerate(latents)} | {"c.json": json.dumps(rows)}
    files(tmp_path, tree | {f"b/{n}.txt": str(n) for n in range(5)})
    settings = (*SHORT, 'model.codec={type="precomputed", dim=3, frame_rate=10}', "model.blocks=1")
    runs = [train(store, STAGE1, *settings, f"data.uri={tmp_path / name}") for name in ("a.parquet", "b", "c.json")]
    assert results(runs[0]) == results(runs[1]) == results(runs[2])


def test_a_shard_is_read_once_until_it_changes(tmp_path, cache, monkeypatch):
    read, read_tar = [], members.read_tar
    monkeypatch.setattr(members, "read_tar", lambda file, *rest: read.append(file.name) or read_tar(file, *rest))
    write("tar", SAMPLES, tmp_path)
    first = indexed(tmp_path, IMAGES, cache)
    assert indexed(tmp_path, IMAGES, cache)[0] == first[0] and len(read) == 2
    write_tar(tmp_path / "001.tar", [("é 1 [x].jpg", b"image 9"), ("é 1 [x].txt", b"NA")])
    assert indexed(tmp_path, IMAGES, cache)[0].fingerprint != first[0].fingerprint and read[2:] == ["001.tar"]
    with pytest.raises(UserError, match="has changed since the run indexed it"):
        contents(first)


def tar_of(*names):
    with tempfile.NamedTemporaryFile() as file:
        write_tar(file.name, [(name, b"x" * 600) for name in names])
        return file.read()


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"0.tar": tar_of("a.jpg", "a.txt", "b.jpg", "b.txt")[:3072]}, "is truncated"),
        ({"0.tar.gz": gzip.compress(tar_of("a.jpg"))}, "unpack it"),
        ({"0.tar": tar_of("a.jpg", "a.txt", "b.txt")}, 'b has no "file_name"'),
        ({"0.parquet": "PAR1"}, "cannot be read as Parquet"),
        ({"data.mdb": "x" * 9000}, "cannot be read as LMDB"),
        ({"train-0.parquet": "", "test-0.parquet": ""}, "several splits: test, train"),
        ({"metadata.csv": "", "metadata.jsonl": ""}, "has both"),
        ({"a.json": '{"a": 1}\n{"a": 2}'}, "name it .jsonl"),
        ({"a.json": "[" * 100_000}, "nested too deeply"),
        ({"a.jsonl": '{"file_name": "a.jsonl", "text": "t"}\n{oops'}, "line 2 is not JSON"),
        ({"a.jsonl": '{"file_name": "a.jsonl", "txet": "t"}'}, 'Did you mean "txet"'),
        ({"a.jsonl": '{"file_name": "/etc/hostname", "text": "t"}'}, "set data.root"),
        ({"a.jsonl": '{"file_name": "s3://b/a.jpg", "text": "t"}'}, "is outside"),
        ({"a.jpg": "", "a.txt": "t", "b.jpg": ""}, 'b has no "text"'),
        ({"a.jpg": "", "a.png": "", "a.txt": "t"}, "several files of one kind"),
        ({"a.jpg": "", "a.txt": "é".encode("cp1252")}, "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_that_cannot_be_used_says_why(tmp_path, cache, tree, message):
    with pytest.raises(UserError, match=message):
        indexed(files(tmp_path, tree), IMAGES, cache)


def test_a_mix_a_leading_part_and_a_validation_file_reach_training(store, toy):
    tree = {"more.csv": "value\n" + "".join(f"{n}\n" for n in range(20)), "check.csv": "x\n7\n8\n"}
    folder = files(toy.parent, tree)
    more = f'data.mix.more={{uri="{folder}/more.csv", weight=3, take=0.25, take_from="start", columns={{x="value"}}}}'
    with rows_read() as rows:
        run = train(store, toy, more, "data.weight=1", f"data.validation={folder}/check.csv", "eval.every=5")
    assert "46 rows for training, 2 held out" in log_of(run) and "eval/loss" in run.metrics()[-1]
    mixed_in = [row for row in rows if row >= 41]
    assert set(mixed_in) == set(range(43, 48)) and len(mixed_in) == pytest.approx(0.75 * len(rows), abs=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.weight=2"], "without another source"),
        (['data.mix.a={uri="x", weight=1}'], "data.weight: is missing"),
        (['data.mix.a={uri="x", held_out=0.1}'], "applies to the whole mix"),
        (['data.mix.a={uri="x", wieght=1}'], 'Did you mean "weight"'),
        (["data.repeat=3"], "does not divide"),
        (["data.buckets.base=480"], "have no size"),
        (['data.filters.a={column="text"}'], "no condition"),
        (['data.strip=["("]'], "regular expression"),
    ],
)
def test_check_refuses_with_the_reason(settings, message):
    assert message in check_error(STAGE1, *settings)
