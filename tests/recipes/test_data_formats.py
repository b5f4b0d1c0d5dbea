"""Files as they are downloaded, and what a run says of them."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import transformers
from data_case import all_examples, chat, dataset, texts, write, write_records, write_tokenizer
from helpers import SAVED_AS
from pyarrow import ipc, parquet
from run_case import scratch_folder, train  # noqa: F401

import fntrainer as ft
from fntrainer.recipes.data import json_records
from fntrainer.recipes.data.fields import Document
from fntrainer.recipes.data.tokenizer import load_tokenizer

TALES = ['"Hi," she said; twice', "two\n\nlines\twith a tab", "naïve 狐, [1]", "=1+1", "plain"]
RECORDS = [{"id": number, "text": tale} for number, tale in enumerate(TALES)]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


def table(separator=",", header=("id", "text")):
    rows = [header, *([record[name.strip().lower()] for name in header] for record in RECORDS)]
    csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def arrow(records, new=ipc.new_stream):
    rows = pyarrow.Table.from_pylist(records)
    with new(out := io.BytesIO(), rows.schema) as writer:
        writer.write_table(rows, max_chunksize=2)
    return out.getvalue()


FILES = {
    "a.csv": table(),
    "a.tsv": table("\t"),
    "semicolons.CSV": table(";", ("ID", " Text ")),
    "tabs.csv": table("\t"),
    "one column.csv": table(";", ("text",)),
    "titled.csv": "My tales, as of May\n,\n\n" + table().replace("\n3,", "\n,\n\n3,") + ",\n",
    "excel.csv": "sep=|\n" + table("|"),
    "bom.csv": SAVED_AS["bom"](table(header=("text", "id"))),
    "a.csv.zst": zstd(table()),
    "frames.jsonl.zst": zstd(JSONL[:50]) + zstd(JSONL[50:]),
    "train.jsonl.00": JSONL,
    "train.json-00001-of-00008.zst": zstd(JSONL),
    "upper.jsonl": JSONL.replace('"text"', '"TEXT"'),
    "array.json": json.dumps(RECORDS),
    "pretty.json": SAVED_AS["bom"]("\n" + json.dumps(RECORDS, indent=2)),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "stream.arrow": arrow(RECORDS),
    "a.feather": arrow(RECORDS, ipc.new_file),
    "ids.jsonl": "\n".join(json.dumps({"input_ids": list(x.encode())}) for x in TALES),
    "ids.csv": "input_ids\n" + "\n".join(f'"{list(x.encode())}"' for x in TALES),
}


@pytest.mark.parametrize("name", FILES)
def test_each_way_to_save_records_gives_the_same_documents(name, monkeypatch):
    monkeypatch.setattr(json_records, "_PIECE_CHARACTERS", 7)
    assert texts(write(name, FILES[name])) == TALES


def test_a_tsv_file_that_quotes_nothing():
    cells = ['"Hi," she said', '"never closed', "plain", 'a "b"']
    assert texts(write("a.tsv", "text\tid\n" + "".join(f"{x}\t1\n" for x in cells))) == cells


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,body\n1,a\n", "no header has the column 'text'.*data.field"),
        ("a.csv", "prompt,response\na,b\n", "only 'prompt', 'response'.*'prompt' and 'completion'"),
        ("a.csv", "prompt,chosen,rejected\na,b,c\n", "use the recipe dpo"),
        ("a.csv", "kind,body\nimage,a\ntext,b\ntext,c\n", "either line 1 or line 3 may be the"),
        ("a.json", '[{"instruction": "a", "output": "b"}]', "For chats, each record needs"),
        ("a.jsonl", json.dumps(chat("a", "b")), "single messages. Write each chat as one record"),
        ("a.csv", "id,text\n1,a\n2,a, b\n", "line 3: the row has 3 cells, but the header has 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: not valid CSV"),
        ("a.csv", "text,text\na,b\n", "two columns are named 'text'"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}\n]', "line 3, record 2: not valid JSON"),
        ("a.json", '[{"text": "a"},', "ends inside its array, after 1 records"),
        ("a.json", '["a"]', "record 1: the record is not a JSON object"),
        ("a.jsonl.zst", zstd(50 * JSONL)[:-9], "cannot be read"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\nsize 9\n" * 9, "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04\x14\x00", "is a workbook.*as CSV"),
        ("a.arrow", JSONL, "not valid Arrow"),
        ("a.npy", JSONL, "not a NumPy array"),
        ("a.jsonl", '{"input_ids": [1, 256]}', "token 256 is outside the model's vocabulary"),
        ("a.jsonl", '{"input_ids": [1.5]}', "not a list of integers"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [2, -100]}', "Do not shift them"),
        ("a.jsonl", '{"text": null}', "Nothing in 'a.jsonl' can be used.*1 record with no 'text'"),
        ("a.jsonl", '{"chosen": "a", "rejected": "b"}', "use the recipe dpo"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "has no chat template"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(name, content, message):
    with pytest.raises(ft.Error, match=f"(?s){message}") as refusal:
        dataset(write(name, content))
    assert name in str(refusal.value)


def test_a_data_set_of_the_hub_must_be_downloaded_first():
    with pytest.raises(ft.Error, match="hf download owner/chats --repo-type dataset"):
        dataset("owner/chats")


def write_cells(name, *rows):
    csv.writer(out := io.StringIO()).writerows(rows)
    return write(name, out.getvalue())


def test_the_column_that_data_field_names_may_hold_chats_or_ids_as_json():
    chats, tokenizer = [chat("a", "b"), chat("What is it?", "yes")], write_tokenizer()
    write_records("a.jsonl", [{"messages": each} for each in chats])
    write_cells("a.csv", ["id", "turns"], [0, ""], *([1, json.dumps(each)] for each in chats))
    wanted = all_examples("a.jsonl", tokenizer=tokenizer)
    assert all_examples("a.csv", field="turns", tokenizer=tokenizer) == wanted
    assert texts(write_cells("b.csv", ["ids"], [[97, 98]], [[99]]), field="ids") == ["ab", "c"]

    documents = ["plain", json.dumps(chats[0]), "[1, 2]"]
    write_records("b.jsonl", [{"text": each} for each in documents])
    write_records("c.jsonl", [{"text": each} for each in documents[1:]])
    assert texts("b.jsonl") == documents and texts("c.jsonl", version=1) == documents[1:]


@pytest.mark.parametrize("spell", [str, lambda x: json.dumps(x)[:-3]], ids=["by pandas", "cut off"])
def test_messages_that_are_not_json_are_not_taken_for_text(spell):
    cells = [spell(chat("a")), spell(chat("a", "b")[1:])]
    write_cells("a.csv", ["prompt", "completion"], cells, cells)
    with pytest.raises(ft.Error, match=r"line 2: .* is text, and not JSON.*json\.dumps"):
        dataset("a.csv", 200, tokenizer=write_tokenizer())


def test_ready_token_ids_are_taken_as_they_are():
    np.save("flat.npy", np.frombuffer(b"abcdef", np.uint8).astype(">u2"))
    np.save("rows.npy", np.array([list(b"abc"), list(b"def")]))
    assert texts("[flat.npy,rows.npy]") == ["abcdef", "abc", "def"]
    np.save("objects.npy", np.array([{}]))
    with pytest.raises(ft.Error, match="not a NumPy array of token ids"):
        dataset("objects.npy")

    padded = {
        "input_ids": [5, 6, 7, 0],
        "labels": [-100, -100, 7, 0],
        "attention_mask": [1, 1, 1, 0],
    }
    parquet.write_table(pyarrow.Table.from_pylist([padded]), "a.parquet")
    write_records("b.jsonl", [{"input_ids": [8, 9, 10], "completion_mask": [0, 1, 0]}])
    assert all_examples("[a.parquet,b.jsonl]", tokenizer=write_tokenizer()) == [
        ([5, 6, 7], [-100, -100, 7]),
        ([8, 9, 10], [-100, 9, -100]),
    ]


def test_a_downloaded_folder_gives_its_data_and_the_run_says_what_it_skipped(capsys):
    write("set/train-00.jsonl.zst", zstd(9 * JSONL + '{"text": null}\n{"text": ""}\n'))
    write("set/train/data-00000-of-00001.arrow", arrow([*RECORDS, {"text": None}]))
    write("set/test.json", json.dumps(RECORDS))
    for name in ("LICENSE.txt", "README.md", "train/state.json", "logo.png"):
        write(f"set/{name}", "Not data.")
    write("set/metadata.csv", "file,size\na,1\n")
    for name in ("empty.jsonl.zst", "empty.parquet"):
        write(f"set/{name}", "")
    assert texts("set") == 11 * TALES
    assert texts("[set/empty.jsonl.zst,set/test.json]") == TALES
    assert texts("set/[Lt]*.*") == 10 * TALES

    assert train("data.path=set", "steps=1", "checkpoint.every=0", "data.show=2") == 0
    printed = capsys.readouterr().out
    for line in [
        "Read 55 documents from set (set/test.json, set/train/data-00000-of-00001.arrow, set/tr",
        "Skipped set/LICENSE.txt, set/README.md, set/train/state.json: not data, by name.",
        "Skipped set/logo.png: no known suffix.",
        "Skipped set/empty.jsonl.zst, set/empty.parquet: empty.",
        "Skipped 1 file as metadata. set/metadata.csv: no header has the column 'text', only",
        "Skipped 3 records with no 'text', the first at set/train/data-00000-of-00001.arrow, row 6",
        "Training reads set/test.json too.",
        "Example 2 of set, with its trained tokens in ⟦ ⟧:\nt⟦wo\n\nlines\twith a⟧\n",
    ]:
        assert line in printed


@pytest.mark.parametrize(
    "text", ["<s> a b</s>", "<s> a b</s>\n", "<s> a b", " a b</s>", " a b"], ids=repr
)
def test_rendered_text_gets_one_of_each_special_token(text):
    name, document = write_tokenizer(), Document("a.txt", [text])

    def decoded(version):
        ((ids, _),) = load_tokenizer(name, version).encode_documents([document])
        return load_tokenizer(name).decode(ids.tolist())

    assert (decoded(None).strip(), decoded(1)) == ("<s> a b</s>", f"<s>{text}</s>")


def test_tokens_that_only_the_config_declares_are_transformers():
    settings = Path(write_tokenizer(), "tokenizer_config.json")
    size = load_tokenizer("chat tokenizer").vocab_size
    added = {"added_tokens_decoder": {size: {"content": "<tool>", "special": True, "lstrip": True}}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | added))
    theirs = transformers.AutoTokenizer.from_pretrained("chat tokenizer").encode("a <tool>b")
    assert size in theirs and load_tokenizer("chat tokenizer").encode("a <tool>b") == theirs
    assert load_tokenizer("chat tokenizer", data_version=1).vocab_size == size
