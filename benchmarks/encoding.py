"""Two benchmarks of the data pipeline.

`t5` compares the throughput of caption encoding with a commit that encoded row by row. `uncached` times a launch on a
million rows without the feature cache.

python -m benchmarks.encoding t5 [COMMIT]
python -m benchmarks.encoding uncached [ROWS]
"""

from __future__ import annotations

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.racing import ROOT, RUNNER, options
from benchmarks.rows import print_row

ROW_BY_ROW_COMMIT = "47e6508"
CAPTIONS, WORDS_PER_CAPTION, REPEATS = 2000, (5, 40), 3
STEPS, BATCH = 20, 12
_WORDS = "a the of on with in red small old wooden bright dog cat street table woman river photograph standing near"
_T5 = 'model.text={type="t5", pretrained="google-t5/t5-small", width=512, pooled_width=512, max_tokens=120}'
_DEMO = ROOT / "runner/demo"

_PREPARE = """
import sys, time
import transformers.models.t5.modeling_t5
from runner.manifest.resolve import resolve
from runner.train import tasks
spec, start = resolve(sys.argv[2], sys.argv[3:]).dump(), time.monotonic()
tasks.prepare(spec, sys.argv[1], 1)
print(time.monotonic() - start)
"""
_LOG_OPENED_IMAGES = """
import os, sys
log = os.open({log!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
def hook(event, arguments):
    if event == "open" and (path := str(arguments[0])).startswith({folder!r}) and path.endswith(".png"):
        os.write(log, path.encode() + b"\\n")
sys.addaudithook(hook)
"""


def captions(count: int) -> Iterator[str]:
    generator, words = random.Random(0), _WORDS.split()
    return (" ".join(generator.choices(words, k=generator.randint(*WORDS_PER_CAPTION))) for _ in range(count))


def write_captioned(folder: Path) -> dict[str, list[str]]:
    """Write the data, and return each case's manifest and settings.

    All rows share one media file, so only the text encoder has work to do.
    """
    shutil.copy(_DEMO / "pictures/red_disc_black_0.png", folder / "a.png")
    clip = json.loads((_DEMO / "views/clips.json").read_text())[0]
    for name in clip["data_path"]:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(_DEMO / "views" / name, folder / name)
    (folder / "views.json").write_text(json.dumps([clip | {"text_prompt": text} for text in captions(CAPTIONS)]))
    (folder / "images.csv").write_text("file_name,text\n" + "".join(f"a.png,{text}\n" for text in captions(CAPTIONS)))
    no_eval = ["data.held_out=0", 'unset=["eval", "checkpoint.best"]']
    return {
        "token states": ["manifests/multiview_video.toml", f"data.uri={folder}/views.json", _T5],
        "padded to 120 tokens, for STAR's pooled vector": [
            *("manifests/next_scale_t2i.toml", f"data.uri={folder}/images.csv", _T5, *no_eval)
        ],
    }


def seconds_to_prepare(checkout: Path, arguments: list[str]) -> float:
    """Time the filling of an empty cache. This includes loading the weights, but not the imports."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", _PREPARE, cache, *arguments]
        return float(subprocess.run(command, cwd=checkout, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def t5(folder: Path, commit: str = ROW_BY_ROW_COMMIT) -> Iterator[str]:
    from huggingface_hub import snapshot_download

    snapshot_download("google-t5/t5-small", allow_patterns=["*.json", "*.safetensors", "spiece.model"])
    subprocess.run(["git", "archive", commit, "--output", folder / "old.tar"], cwd=ROOT, check=True)
    shutil.unpack_archive(folder / "old.tar", old := folder / "old")
    for name, arguments in write_captioned(folder).items():
        times = [[seconds_to_prepare(checkout, arguments) for checkout in (old, ROOT)] for _ in range(REPEATS)]
        before, after = (CAPTIONS / statistics.median(seconds) for seconds in zip(*times, strict=True))
        yield f"T5-small, {name}: {after:.0f} captions/s, against {before:.0f} at {commit}: {after / before:.2f} times"


def write_linked_images(folder: Path, rows: int) -> None:
    """Write a dataset in which each row has its own file. They are hard links, so a million take no disk space."""
    originals = sorted(shutil.copytree(_DEMO / "pictures", folder / "originals").glob("*.png"))
    with (folder / "metadata.csv").open("w") as table:
        table.write("file_name,text\n")
        for row, text in enumerate(captions(rows)):
            if row % 1000 == 0:
                (folder / str(row // 1000)).mkdir()
            os.link(originals[row % len(originals)], folder / (name := f"{row // 1000}/{row}.png"))
            table.write(f"{name},{text}\n")


def uncached(folder: Path, rows: str = "1000000") -> Iterator[str]:
    """Launch the next-scale demo without the cache. An audit hook in each process logs the images that it opens."""
    (data := folder / "data").mkdir()
    write_linked_images(data, int(rows))
    (folder / "sitecustomize.py").write_text(_LOG_OPENED_IMAGES.format(log=f"{folder}/opened", folder=str(data)))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    settings = [
        f"data.uri={data}",
        "data.cache=false",
        "data.held_out=0",
        'unset=["eval", "checkpoint.best", "sample"]',
    ]
    settings += [f"train.global_batch={BATCH}", "log.every=1", "model.text.max_tokens=64"]
    launch = [*RUNNER, "launch", "manifests/next_scale_t2i.toml", f"--runs={folder}/runs", *options(settings)]
    start = time.monotonic()
    subprocess.run([*launch, f"--set-all=train.steps={STEPS}"], cwd=ROOT, stdout=sys.stderr, check=True)
    seconds, opened = time.monotonic() - start, (folder / "opened").read_text().splitlines()
    yield (
        f"{int(rows):,} rows without the cache: {seconds:.0f} s for the launch, with its earlier stage. {STEPS} steps "
        f"trained on {STEPS * BATCH} rows; {len(set(opened))} images were opened, {len(opened)} times in all."
    )


def main(name: str = "", *arguments: str) -> None:
    if not (benchmark := {"t5": t5, "uncached": uncached}.get(name)):
        sys.exit(__doc__)
    print_row(benchmark, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
