"""Miniatures of public datasets in their published layouts, on a disk, a web server and a mock of the hub."""

import hashlib
import io
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
from helpers import (
    DEMO,
    PYRAMID,
    PYRAMID_ON_IMAGES,
    SHORT,
    STAGE1,
    STAGE2,
    THREE_STEPS,
    check_data,
    column,
    log_of,
    rows_read,
    train,
)
from huggingface_hub import constants
from layouts import IMAGES, files, indexed, read_samples, saved, shown, write
from PIL import Image

from runner.errors import UserError
from runner.manifest.resolve import resolve
from runner.plugin import Column

CLIPS = read_samples(DEMO, every=30)


def reencoded(data, rate, **kind):
    wave, source_rate = soundfile.read(io.BytesIO(data))
    return saved(soundfile.write, soxr.resample(wave, source_rate, rate), rate, **kind)


def ljspeech(folder):
    """Write the corpus, and return its folder and each training row's file, text and speaker.

    A quotation mark opens in one row and closes in a later one.
    """
    tree, lines, expected = {"README": "About."}, [], []
    for n, (_, data, fields) in enumerate(CLIPS):
        name, (opening, closing) = f"LJ001-{n:04}", ('"' * (n == 1), '"' * (n == 4))
        tree[f"wavs/{name}.wav"] = reencoded(data, 22050, format="WAV")
        original, normalized = (f"{opening}Say {fields['text']}, {count} times{closing}" for count in ("2", "two"))
        lines.append(f"{name}|{original}|{normalized}\n")
        expected.append((f"{name}.wav", normalized, None))
    return files(folder, tree | {"metadata.csv": "".join(lines)}), expected


def libritts(folder):
    tree = dict.fromkeys(("BOOKS.txt", "SPEAKERS.txt", "README_libritts.txt", "speakers.tsv"), "About.")
    expected = []
    for n, (_, data, fields) in enumerate(CLIPS):
        subset, speaker = ("dev-clean", "84") if n == 0 else ("train-clean-100", ("19", "103")[n % 2])
        chapter = f"{subset}/{speaker}/198/{speaker}_198"
        stem = f"{chapter}_{n:06}_000000"
        tree |= {f"{stem}.wav": reencoded(data, 24000, format="WAV"), f"{stem}.normalized.txt": f'"{fields["text"]}."'}
        tree |= {f"{stem}.original.txt": "7", f"{chapter}.trans.tsv": "a\tb\tc\n", f"{chapter}.book.tsv": "a\tb\n"}
        expected += [(f"{stem.rpartition('/')[2]}.wav", f'"{fields["text"]}."', speaker)] * (n > 0)
    return files(folder, tree), expected


def common_voice(folder):
    header = "client_id path sentence_id sentence sentence_domain up_votes down_votes age gender accents variant"
    header, tree, lines, expected = f"{header} locale segment\n".replace(" ", "\t"), {}, [], []
    for n, (_, data, fields) in enumerate(CLIPS):
        name, client = f"common_voice_en_{n}.mp3", hashlib.sha512(fields["speaker"].encode()).hexdigest()
        text = '"' * (n == 3) + fields["text"]
        tree[f"clips/{name}"] = reencoded(data, 48000, format="MP3")
        lines.append("\t".join([client, name, "0a", text, "", "2", "0", "", "", "", "", "en", ""]) + "\n")
        expected.append((name, text, client))
    tables = {"train": lines[2:], "dev": lines[:1], "test": lines[1:2], "validated": lines, "invalidated": []}
    tree |= {f"{name}.tsv": header + "".join(rows) for name, rows in tables.items()}
    return files(folder, tree | {"clip_durations.tsv": "clip\tduration[ms]\n"}), expected[2:]


@pytest.mark.parametrize("corpus", [ljspeech, libritts, common_voice])
def test_a_speech_corpus_trains_both_stages_with_only_its_uri(store, tmp_path, cache, corpus):
    folder, expected = corpus(tmp_path / "corpus")
    rows = shown(indexed(folder, resolve(STAGE2).manifest.model.columns(), cache))
    found = [(row["audio"].rpartition("/")[2], row["text"], row.get("speaker")) for row in rows]
    assert sorted(found) == sorted(expected)
    run = train(store, STAGE2, set_all=(*THREE_STEPS, "sample.count=1", "sample.steps=2", f"data.uri={folder}"))
    assert f"{len(expected) - 1} rows for training, 1 held out" in log_of(run) and len(column(run, "loss")) == 3


def test_an_edited_or_empty_train_table_is_never_replaced_by_the_one_with_the_test_rows(tmp_path, cache):
    folder, expected = common_voice(tmp_path / "voice")
    table, columns = folder / "train.tsv", resolve(STAGE1).manifest.model.columns()
    table.write_text(table.read_text().replace("client_id", "Client ID"))
    assert [row["text"] for row in shown(indexed(folder, columns, cache))] == [text for _, text, _ in expected]
    table.write_text("")
    with pytest.raises(UserError, match=r"train\.tsv is empty"):
        indexed(folder, columns, cache)


def test_other_parts_of_a_corpus_are_named_and_can_be_chosen(tmp_path, cache):
    columns = resolve(STAGE1).manifest.model.columns()
    libri, voice = libritts(tmp_path / "libri")[0], common_voice(tmp_path / "voice")[0]
    assert 'dev-clean left out of training. To take all subsets, set data.files = "*"' in check_data(STAGE1, libri).out
    assert "training on train.tsv" in check_data(STAGE1, voice).out
    assert indexed(libri, columns, cache, files="*")[0].rows == 12
    assert indexed(libri / "dev-clean", columns, cache)[0].rows == 1
    assert indexed(libri / "train-clean-100/19", columns, cache)[0].rows == 5
    assert indexed(voice / "validated.tsv", columns, cache)[0].rows == 12
    spans = indexed(voice, columns, cache, validation=str(voice / "dev.tsv"))[0].spans
    assert [span.stop - span.start for span in spans] == [10, 1]


def test_kohyas_folders_repeat_and_take_one_caption(store, tmp_path):
    image = {n: saved(Image.new("RGB", (32, 32), (n, 0, 0)).save, "PNG") for n in range(4)}
    tree = {"10_sks dog/a.png": image[0], "10_sks dog/b.png": image[1], "10_sks dog/b.txt": "its own"}
    folder = files(tmp_path / "img", tree | {"1_dog/c.png": image[2], "2024_trip/d.png": image[3]})
    assert "set data.caption" in check_data(PYRAMID, folder, *PYRAMID_ON_IMAGES).err
    assert "caption holds control" in check_data(PYRAMID, folder, *PYRAMID_ON_IMAGES, r'data.caption="a\bdog"').err
    settings = (*PYRAMID_ON_IMAGES, "data.caption=a dog")
    one_epoch = ("train.steps=6", "train.global_batch=4", "train.micro_batch=4", "schedule.warmup_steps=0")
    with rows_read() as rows:
        run = train(store, PYRAMID, f"data.uri={folder}", *settings, *one_epoch, "unset=sample")
    table = shown(indexed(folder, IMAGES, store.cache, caption="a dog"))
    assert Counter((table[row]["image"][-5:], table[row]["text"]) for row in set(rows)) == {
        ("a.png", "a dog"): 10,
        ("b.png", "its own"): 10,
        ("c.png", "a dog"): 1,
        ("d.png", "a dog"): 1,
    }
    assert "in 10_sks dog/, so repeated 10 times per epoch" in log_of(run)
    assert "4 rows for training" in check_data(PYRAMID, folder, *settings, "data.folder_repeats=false").out


def write_arrow(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(str(file), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def test_a_saved_dataset_dict_with_embedded_images(tmp_path, cache):
    rows = [{"image": {"bytes": bytes([n]), "path": None}, "text": f"row {n}"} for n in range(7)]
    shards = {"train": [rows[:3], rows[3:6]], "test": [rows[6:]]}
    for split, parts in shards.items():
        names = [f"data-{n:05}-of-{len(parts):05}.arrow" for n in range(len(parts))]
        for name, part in zip(names, parts, strict=True):
            write_arrow(tmp_path / split / name, part)
        state = json.dumps({"_data_files": [{"filename": name} for name in names]})
        files(tmp_path / split, {"state.json": state, "dataset_info.json": "{}"})
    write_arrow(tmp_path / "train/cache-1234.arrow", rows)
    files(tmp_path, {"dataset_dict.json": '{"splits": ["train", "test"]}'})
    with pytest.raises(UserError, match=r"several splits: test, train\. Choose with data\.files"):
        indexed(tmp_path, IMAGES, cache)
    expected = [{"image": bytes([n]), "text": f"row {n}"} for n in range(6)]
    for found in (indexed(tmp_path, IMAGES, cache, files="*train*"), indexed(tmp_path / "train", IMAGES, cache)):
        assert shown(found, lambda file: file.read()) == expected
    (shard := tmp_path / "test/data-00000-of-00001.arrow").write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(UserError, match="is truncated"):
        indexed(tmp_path / "test", IMAGES, cache)


@pytest.mark.parametrize("layout", ["jsonl", "csv", "parquet", "arrow"])
def test_verbatim_text_and_json_are_read_as_written(tmp_path, cache, layout):
    row = {"code": "    return x\n", "messages": [{"role": "user", "content": " é\n", "weight": 0.5}], "text": " a "}
    file = tmp_path / f"rows.{layout}"
    if layout == "parquet":
        pq.write_table(pa.Table.from_pylist([row]), file)
    elif layout == "arrow":
        write_arrow(file, [row])
    elif layout == "csv":
        quoted = json.dumps(row["messages"]).replace('"', '""')
        file.write_text(f'code,messages,text\n"    return x\n","{quoted}", a \n')
    else:
        file.write_text(json.dumps(row))
    columns = {"code": Column("code", "verbatim"), "messages": Column("messages", "json"), "text": Column("text")}
    assert indexed(file, columns, cache)[1][0] == row | {"text": "a"}
    if layout != "csv":
        with pytest.raises(UserError, match='has no text in "messages"'):
            indexed(file, {"text": Column("messages")}, cache)


@pytest.fixture
def serve():
    """Return a function that starts a local server with a handler for GET, HEAD and POST, and returns its URL."""
    servers = []

    def start(answer):
        methods = dict.fromkeys(("do_GET", "do_HEAD", "do_POST"), answer) | {"log_message": lambda *_: None}
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (BaseHTTPRequestHandler,), methods)))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def reply(request, status, body=b"", **headers):
    request.send_response(status)
    for name, value in headers.items():
        request.send_header(name.replace("_", "-"), str(value))
    request.end_headers()
    if request.command != "HEAD":
        request.wfile.write(body)


def test_parquet_from_a_server_that_gives_neither_its_size_nor_ranges(store, tmp_path, serve):
    write("parquet", CLIPS, tmp_path)
    shard = tmp_path / "train-0.parquet"
    url = serve(lambda request: reply(request, 200, shard.read_bytes()))
    remote = train(store, STAGE1, *SHORT, f"data.uri={url}/{shard.name}")
    store.cache.remove()
    assert column(remote, "loss") == column(train(store, STAGE1, *SHORT, f"data.uri={shard}"), "loss")


def hub_with(folder):
    """Return a handler that mocks the hub's API, with the folder as the dataset owner/name."""

    def entry(path):
        found = {"path": str(path.relative_to(folder)), "type": "directory", "size": 0, "oid": "0" * 40}
        details = path.is_file() and {"size": path.stat().st_size, "oid": hashlib.sha1(path.read_bytes()).hexdigest()}
        return found | {"type": "file", **details} if details else found

    def answer(request):
        url, commit = urlsplit(request.path), "1" * 40
        if match := re.fullmatch(r"/datasets/owner/name/resolve/main/(.+)", unquote(url.path)):
            data = (folder / match[1]).read_bytes()
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
                part = data[int(span[1]) : int(span[2]) + 1]
                return reply(request, 206, part, Content_Length=len(part))
            return reply(request, 200, data, Content_Length=len(data))
        if not (match := re.fullmatch(r"/api/datasets/owner/name(?:/([\w-]+)/main/?(.*))?", unquote(url.path))):
            return reply(request, 404, X_Error_Code="RepoNotFound")
        if match[1] == "tree":
            if not (place := folder / match[2]).is_dir():
                return reply(request, 404, X_Error_Code="EntryNotFound")
            found = [*map(entry, sorted(place.glob("**/*" if "recursive=true" in url.query.lower() else "*")))]
        elif match[1] == "paths-info":
            paths = parse_qs(request.rfile.read(int(request.headers["Content-Length"])).decode())["paths"]
            found = [entry(folder / path) for path in paths if (folder / path).exists()]
        else:
            found = {"id": "owner/name", "sha": commit}
        return reply(request, 200, json.dumps(found).encode(), Content_Type="application/json")

    return answer


def test_a_dataset_on_the_hub(store, tmp_path, serve, monkeypatch):
    write("parquet", CLIPS, tmp_path / "hub/data")
    write("folder", CLIPS[:5], tmp_path / "hub/loose")
    files(tmp_path / "hub", {"README.md": "About.", ".gitattributes": ""})
    # The hub's client derives these constants from HF_ENDPOINT when it is imported.
    url = serve(hub_with(tmp_path / "hub"))
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    remote = train(store, STAGE1, *SHORT, "data.uri=hf://datasets/owner/name")
    store.cache.remove()
    assert column(remote, "loss") == column(train(store, STAGE1, *SHORT, f"data.uri={tmp_path}/hub/data"), "loss")
    assert "4 rows for training" in check_data(STAGE1, "hf://datasets/owner/name/loose").out
    assert "hf://datasets/owner/other does not exist" in check_data(STAGE1, "hf://datasets/owner/other").err
    assert "hf://datasets/OWNER/NAME" in check_data(STAGE1, "hf://datasets/owner").err
