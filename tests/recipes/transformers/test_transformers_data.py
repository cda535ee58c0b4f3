"""Which tokens of a row are trained on, and what is said about rows and settings that cannot be used."""

import json

import pytest
from helpers import cli_with_workers, log_of, options, train
from transformers_runs import CHATS, PAIRS, TEMPLATE, byte_tokenizer, write_case, write_rows

from runner.manifest.resolve import resolve
from runner.plugin import Skipped, Unreadable, UserError
from runner.recipes.transformers.data import TokenDataset
from runner.recipes.transformers.tokenizer import RunTokenizer


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_case("llama", tmp_path_factory.mktemp("llama"), max_position_embeddings=256)


def shown(manifest, row, *settings):
    """Return the row as the preview shows it, with the target tokens in brackets."""
    manifest = resolve(manifest, settings).manifest
    module = manifest.model.data_module(manifest.data, {}, None)
    features, _ = module.encoders["tokens"].encode(row)
    dataset = TokenDataset.__new__(TokenDataset)
    dataset._run, index = module._run, type("Index", (), {"label": staticmethod(str)})
    dataset._data = type("Data", (), {"features": staticmethod(lambda *_: features), "index": index})
    return dataset.preview(0)[1].contents.decode()


def chat(*turns):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": " a\nb "}, "<s>⟦ a\nb </s>⟧"),
        ({"text": "a</s>"}, "<s>⟦a</s>⟧"),
        ({"prompt": "Q:", "completion": " é"}, "<s>Q:⟦ é</s>⟧"),
        ({"prompt": "Q: ", "completion": "two"}, "<s>Q: ⟦two</s>⟧"),
        ({"prompt": "a", "completion": "b", "text": "c"}, "<s>a⟦b</s>⟧"),
        (
            {"messages": chat("a", "a", "é", "", "c"), "prompt": "x", "completion": "y"},
            "<s><|user|>a<|end|>\n<|assistant|>⟦a<|end|>⟧\n<|user|>é<|end|>\n<|assistant|>⟦<|end|>⟧",
        ),
        ({"messages": chat("a", "b<|end|>c")}, "<s><|user|>a<|end|>\n<|assistant|>⟦b<|end|>c<|end|>⟧"),
        (
            {"messages": [{"from": "human", "value": "a"}, {"from": "gpt", "value": [{"text": "b"}], "name": None}]},
            "<s><|user|>a<|end|>\n<|assistant|>⟦b<|end|>⟧",
        ),
        (
            {"messages": [chat("a", "b")[0], {"role": "assistant", "content": "b", "weight": 0}, *chat("c", "d")]},
            "<s><|user|>a<|end|>\n<|assistant|>b<|end|>\n<|user|>c<|end|>\n<|assistant|>⟦d<|end|>⟧",
        ),
    ],
)
def test_the_targets_of_each_form(llama, row, expected):
    assert shown(llama, row) == expected


def test_a_column_that_the_manifest_names_comes_first(llama):
    assert shown(llama, {"messages": chat("a", "b"), "text": "c"}, "data.columns.text=text") == "<s>⟦c</s>⟧"


EACH = "{% for m in messages %}"
TEMPLATES = {
    "only the last turn keeps its reasoning": (
        EACH + "<|{{ m.role }}|>{% if loop.last and m.role == 'assistant' %}(think){% endif %}{{ m.content | trim }}"
        "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
        "<|user|>a<|end|><|assistant|>⟦b<|end|>⟧<|user|>c<|end|><|assistant|>⟦(think)d<|end|>⟧",
    ),
    "the last question gets the system prompt, and there is no header": (
        EACH + "{% if m.role == 'user' %}[{{ 'SYS' if loop.revindex <= 2 }}{{ m.content }}]"
        "{% else %}{{ m.content | trim }}</s>{% endif %}{% endfor %}",
        "[a]⟦b</s>⟧[SYSc]⟦d</s>⟧",
    ),
    "a whole chat ends in another token": (
        EACH + "<|{{ m.role }}|>{{ m.content | trim }}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt else '</s>' }}",
        "<|user|>a<|end|><|assistant|>⟦b<|end|>⟧<|user|>c<|end|><|assistant|>⟦d<|end|>⟧",
    ),
    "no special token ends a turn": (
        EACH + "{{ m.role }}: {{ m.content | trim }}{{ ';' if not loop.last }}{% endfor %}"
        "{{ ';assistant:' if add_generation_prompt }}",
        "user: a;assistant:⟦ b⟧;user: c;assistant:⟦ d</s>⟧",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_assistants_turns_are_found_in_templates_without_markers(llama, name):
    template, expected = TEMPLATES[name]
    assert (
        shown(llama, {"messages": chat("a", " b ", "c", "d")}, f"model.chat_template={json.dumps(template)}")
        == expected
    )


def test_tool_calls_are_trained_on_and_their_results_are_not(llama):
    template = "{{ tools[0].name if tools }}" + TEMPLATE.replace(
        "{{ m.content }}", "{{ m.content }}{% for call in m.tool_calls %}call {{ call.name }}{% endfor %}"
    )
    messages = [*chat("a"), {"role": "assistant", "tool_calls": [{"name": "f"}]}, {"role": "tool", "content": "1"}]
    row = {"messages": [*messages, chat("", "b")[1]], "tools": [{"name": "f"}]}
    assert shown(llama, row, f"model.chat_template={json.dumps(template)}") == (
        "f<s><|user|>a<|end|>\n<|assistant|>⟦call f<|end|>⟧\n<|user|>1<|end|>\n<|assistant|>⟦b<|end|>⟧"
    )


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ({"messages": "hi"}, Unreadable, "not a list of objects"),
        ({"messages": [{"role": "bot", "content": "a"}]}, Unreadable, 'role "bot" in message 1'),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, Unreadable, "no text"),
        ({"prompt": "a"}, Unreadable, '"prompt" with "completion"'),
        ({"messages": chat("a")}, Skipped, "no turn of the assistant"),
        ({"messages": chat("a" * 300, "b")}, Skipped, "within model.max_tokens = 256"),
    ],
)
def test_an_unusable_row_says_why(llama, row, error, message):
    with pytest.raises(error, match=message):
        shown(llama, row)


def test_truncation_is_counted_and_adds_no_end_token(llama, store, tmp_path):
    write_rows(tmp_path / "data", [{"text": "abcdefghij"}, {"text": "abcdefg"}, {"text": "abcdef"}])
    settings = ("model.max_tokens=8", f"data.uri={tmp_path / 'data'}", "train.steps=1")
    assert "The text of 2 of 3 rows is cut at model.max_tokens = 8" in log_of(train(store, llama, *settings))
    assert shown(llama, {"text": "abcdefghij"}, *settings) == "<s>⟦abcdefg⟧"


def test_a_table_and_parquet_give_the_same_chats(llama, store, tmp_path):
    import csv

    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(CHATS), tmp_path / "chats.parquet")
    with (tmp_path / "chats.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["Messages"], *([json.dumps(row["messages"])] for row in CHATS)])
    uris = (llama.parent / "data", tmp_path / "chats.parquet", tmp_path / "chats.csv")
    runs = [train(store, llama, f"data.uri={uri}", "train.steps=1", "data.held_out=0.25", "eval={}") for uri in uris]
    assert len({(run.metrics()[-1]["loss"], run.metrics()[-1]["eval/loss"]) for run in runs}) == 1
    assert "9 rows for training, 3 held out" in log_of(runs[0])


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", ["model.max_tokens=65"], "has 64 positions"),
        ("llama", ["model.language=de"], "is for Whisper"),
        ("llama", ["model.config.atention_dropout=0"], 'Did you mean "attention_dropout"'),
        ("llama", ["model.config.attention_bias=much"], "model.config.attention_bias"),
        ("llama", ["model.chat_template={% if"], "not valid Jinja"),
        ("mamba", ["model.packing=true"], "layers other than plain attention"),
        ("bert", [], 'is a "bert" model'),
    ],
)
def test_a_setting_that_the_model_rules_out_is_an_error(tmp_path, model_type, settings, message):
    result = cli_with_workers("check", write_case(model_type, tmp_path), "--data", *options("--set", settings))
    assert result.code == 2 and message in result.err, result.err


def test_a_folder_without_a_template_or_a_tokenizer_is_an_error(tmp_path):
    manifest = write_case("llama", tmp_path)
    (tmp_path / "model/chat_template.jinja").unlink()
    byte_tokenizer(chat_template=None).save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match="has no chat template"):
        shown(manifest, CHATS[0])
    for file in (tmp_path / "model").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        shown(manifest, {"text": "a"})


def test_plain_text_files_give_the_same_rows_as_json_lines(llama, store, tmp_path):
    texts = ["first, line", " é second"]
    write_rows(tmp_path / "rows", [{"text": text} for text in texts])
    (tmp_path / "lines.txt").write_text("\r\n\r\n".join(texts) + "\r\n", "utf-8-sig", newline="")
    (tmp_path / "folder").mkdir()
    for number, text in enumerate([*texts, ""]):
        (tmp_path / f"folder/{number}.txt").write_text(text, "utf-8")
    assert (
        'set data.type = "text"'
        in cli_with_workers("check", llama, "--data", "--set", f"data.uri={tmp_path / 'folder'}").err
    )
    sources = {"rows": "auto", "lines.txt": "auto", "folder": "text"}
    runs = [
        train(store, llama, f"data.uri={tmp_path / name}", f"data.type={layout}", "train.steps=1")
        for name, layout in sources.items()
    ]
    assert len({run.metrics()[0]["loss"] for run in runs}) == 1 and "2.txt is empty" in log_of(runs[2])


def test_a_file_name_column_beside_text_is_explained(llama, tmp_path):
    write_rows(tmp_path, [{"file_name": "main.py", "text": "pass"}])
    command = ("check", llama, "--data", "--set", f"data.uri={tmp_path / 'rows.jsonl'}")
    assert 'set model.reads = "text"' in cli_with_workers(*command).err
    assert cli_with_workers(*command, "--set", "model.reads=text").code == 0


def test_another_decoder_start_token_has_its_own_cache_and_is_sampled_with(tmp_path):
    file, identities = write_case("t5", tmp_path), []
    assert json.loads((tmp_path / "model/generation_config.json").read_text())["decoder_start_token_id"] == 0
    for settings, start in (([], 0), (["model.config.decoder_start_token_id=3"], 3)):
        manifest = resolve(file, settings).manifest
        encoder = manifest.model.data_module(manifest.data, {}, None).encoders["tokens"]
        assert encoder.encode(PAIRS[0])[0]["ids"][0] == start
        assert RunTokenizer(manifest.model, {}).generation_config.decoder_start_token_id == start
        identities.append(encoder.identity)
    assert identities[0] != identities[1]
