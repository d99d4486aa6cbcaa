import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from launcher.chat.conversation import Conversation, Message
from launcher.config import load_config
from launcher.errors import InputError, JobError
from launcher.modes.batch.inputs import Prompts, prompt_file

ROWS = [
    {"id": "a", "prompt": "帮助我制定一份攻略", "topic": "travel"},
    {"id": "b", "prompt": 'Say "hi", twice; thanks', "topic": "café"},
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config_for(data):
    return load_config(None, {"predict_data": data})


def read(name, content):
    with open(name, "wb") as file:  # noqa: PTH123
        file.write(content if isinstance(content, bytes) else content.encode())
    return list(Prompts(config_for(name)).read())


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(delimiter):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerows([ROWS[0], *(row.values() for row in ROWS)])
    return text.getvalue()


def essence(prompts):
    return [(prompt.number, prompt.id, prompt.content, prompt.columns, prompt.error) for prompt in prompts]


CLEAN = {
    "p.jsonl": lines(*ROWS),
    "p.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "p.csv": table(","),
    "p.tsv": table("\t"),
    "p.txt": "".join(row["prompt"] + "\n" for row in ROWS),
}
EXPECTED = [
    (number, row["id"], row["prompt"], {"prompt": row["prompt"], "topic": row["topic"]}, None)
    for number, row in enumerate(ROWS)
]
EXPECTED_TEXT = [(number, None, row["prompt"], {"prompt": row["prompt"]}, None) for number, row in enumerate(ROWS)]
HABITS = {
    "clean": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n  \n"),
    "no last newline": str.rstrip,
    "header case": lambda text: text.replace("prompt", "Prompt").replace("id", "ID"),
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", CLEAN)
def test_every_format_reads_alike_however_it_was_saved(name, habit):
    assert essence(read(name, HABITS[habit](CLEAN[name]))) == (EXPECTED_TEXT if name == "p.txt" else EXPECTED)


@pytest.mark.parametrize(
    "text", [table(";"), table(",") + ",,\n", "My prompts,,\n\n" + table(","), "Q3\n" + table(";")]
)
def test_a_spreadsheet_may_have_semicolons_empty_rows_and_a_title(text):
    assert essence(read("p.csv", text)) == EXPECTED


def test_parquet_and_gzip_read_alike():
    parquet.write_table(pa.Table.from_pylist(ROWS), buffer := io.BytesIO())
    assert essence(read("p.parquet", buffer.getvalue())) == EXPECTED
    assert essence(read("p.jsonl.gz", gzip.compress(lines(*ROWS).encode()))) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "gb18030"])
@pytest.mark.parametrize("name", CLEAN)
def test_another_encoding_is_named_as_the_cause(name, encoding):
    with pytest.raises(InputError, match=rf"{name}.*not UTF-8[\s\S]*save the file as UTF-8"):
        read(name, CLEAN[name].encode(encoding))


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "prompt": "Hi"},
        {"system": "Be brief.", "instruction": "Hi", "input": "", "output": "Hello"},
        {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]},
        {"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]},
        {"system": "Be brief.", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
    ],
)
def test_every_kind_of_row_gives_the_same_conversation_without_its_answer(row):
    (prompt,) = read("p.jsonl", lines(row))
    assert prompt.content == Conversation((Message("system", "Be brief."), Message("user", "Hi")))
    assert prompt.columns == row


def test_settings_come_from_columns_and_an_empty_cell_sets_nothing():
    text = 'prompt,Max_New_Tokens,stop_strings,generation_config\na,7,"[""x"", ""y""]",\nb,,,"{""top_k"": 3}"\n'
    settings = [prompt.settings for prompt in read("p.csv", text)]
    assert settings == [{"max_new_tokens": "7", "stop_strings": ["x", "y"]}, {"top_k": 3}]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": ', "not valid JSON"),
        ('{"prompt": ""}', "the prompt is empty"),
        ('{"question": "Hi"}', "no column holds a prompt (found: question)"),
        ('{"prompt": {"a": 1}}', "prompt must be text"),
        ('{"messages": [{"role": "usr", "content": "Hi"}]}', "unknown role"),
        ('{"prompt": "Hi", "generation_config": 3}', "generation_config must be an object"),
        ('{"prompt": "Hi", "id": [1]}', "an id must be text or a whole number"),
        ('{"prompt": "Hi", "id": 1.2e30}', "an id must be text or a whole number"),
        ('{"prompt": "Hi", "id": "0"}', "the id '0' is that of an earlier row"),
    ],
)
def test_a_bad_row_says_why_and_the_rest_are_read(row, cause):
    before, bad, after = read("p.jsonl", f'{{"prompt": "a"}}\n{row}\n{{"prompt": "b"}}\n')
    assert (before.content, after.content, after.number) == ("a", "b", 2)
    assert bad.where == "p.jsonl:2"
    assert cause in str(bad.error)


def test_an_id_is_found_to_repeat_even_if_another_worker_has_its_first_row():
    read("p.jsonl", lines(*({"id": name, "prompt": "Hi"} for name in "xxyz")))
    odd = Prompts(config_for("p.jsonl")).read(lambda number: number % 2 == 1)
    assert [(prompt.id, bool(prompt.error)) for prompt in odd] == [("x", True), ("z", False)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", "\n\n", "p.txt: there are no prompts"),
        ("p.csv", "prompt\n", "p.csv: there are no prompts"),
        ("p.csv", "question\nWhy?\nHow?\n", "p.csv:2: no column holds a prompt"),
        ("prompts", "Hi", "name does not tell its format"),
        ("p.xlsx", "PK", "cannot read files of type .xlsx"),
        ("p.jsnol", "{}", "cannot read files of type .jsnol"),
    ],
)
def test_a_file_with_nothing_to_answer_is_refused_whole(name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


@pytest.mark.parametrize(
    "value", ["prompts.jsonl", "my prompts.CSV", "data/my new prompts.txt", "/data/prompts", "~nobody-at-all/p.txt"]
)
def test_a_missing_file_is_an_error_and_not_a_prompt(value):
    with pytest.raises(InputError, match="there is no file"):
        prompt_file(config_for(value))


@pytest.mark.parametrize(
    "value", ["Hi", ".", "Node.js", "/no_think", "3/4", "What is in config.json", "a\nb.txt", "长" * 5000, "~x y"]
)
def test_other_text_is_a_prompt(value):
    assert [prompt.content for prompt in Prompts(config_for(value)).read()] == [value]


def test_a_list_holds_prompts_or_the_messages_of_one():
    messages = [{"role": "user", "content": "Hi"}]
    conversation = Conversation((Message("user", "Hi"),))
    prompts = Prompts(config_for(["notes.txt", messages, {"id": "q", "prompt": "Why?"}])).read()
    assert [(prompt.id, prompt.content) for prompt in prompts] == [
        (None, "notes.txt"),
        (None, conversation),
        ("q", "Why?"),
    ]
    assert [prompt.content for prompt in Prompts(config_for(messages)).read()] == [conversation]


def test_a_list_of_files_is_not_taken_for_prompts():
    read("a.txt", "Hi")
    with pytest.raises(InputError, match="give one file"):
        prompt_file(config_for(["a.txt", "b.txt"]))


def test_no_row_is_read_from_a_file_that_changed_under_the_job():
    read("p.txt", "Hi\n")
    prompts = Prompts(config_for("p.txt"))
    read("p.txt", "Hello\n")
    with pytest.raises(JobError, match="changed while"):
        next(prompts.read())
