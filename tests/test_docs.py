"""The manual, followed from a new folder. A tiny model stands in under each hub id, since a local folder wins."""

import io
import re
import shlex
import shutil
from pathlib import Path

import openpyxl
import pytest

from launcher import load_config
from launcher.cli.main import main
from tests.models import ROOT, SMOLLM2, write_model, write_tokenizer

PAGES = [*ROOT.glob("README*.md"), *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = ["README.md", "README.zh.md"]
TUTORIALS += [f"docs/{name}.md" for name in ("inference", "configuration", "tokenizers", "training-data")]
TUTORIALS += [f"docs/{name}.md" for name in ("batch-jobs", "fine-tuning", "structured-output", "evaluation")]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(block):
    """Our command lines as argument lists, without the synopses, which have DIR for a folder."""
    for line in block.replace("\\\n", " ").splitlines():
        match = re.match(r"\s*(mindlaunch|python run_infer\.py) (.*)", line)
        if match and " DIR" not in line:
            yield ["run"] * (match[1] != "mindlaunch") + shlex.split(match[2].split(" | ")[0], comments=True)


@pytest.fixture
def newcomer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
    shutil.copytree(ROOT / "configs", "configs")
    for name in (SMOLLM2, "Qwen/Qwen3-0.6B"):
        write_model(write_tokenizer(tmp_path / name), max_position_embeddings=8192)
    Path("prompts.jsonl").write_text('{"prompt": "Hello"}\n')
    Path("train.jsonl").write_text('{"instruction": "Hello", "output": "world"}\n')
    workbook = openpyxl.Workbook()
    for row in (["工单号", "subject", "body"], ["007", "Invoice", "It is wrong."]):
        workbook.active.append(row)
    workbook.save("tickets.xlsx")


@pytest.mark.parametrize("page", TUTORIALS)
def test_a_pages_examples_run_as_written(page, newcomer, capsys):
    ran = 0
    for language, block in blocks(ROOT / page):
        if named := re.match(r"# (\w+\.(yaml|py))\n", block):
            Path(named[1]).write_text(block)
            ran += bool(named[2] == "yaml" and load_config(named[1]))
        elif language == "python" and "from launcher import" in block:
            exec(block, {})
            ran += 1
        for argv in commands(block):
            assert main(argv) == 0, (argv, capsys.readouterr().err)
            ran += 1
    assert ran


@pytest.mark.parametrize("page", ["ascend", "clusters", "from-mindformers", "sizing", "serving"])
def test_commands_that_need_a_cluster_or_a_card_exist(page):
    found = [argv for _, block in blocks(ROOT / f"docs/{page}.md") for argv in commands(block)]
    assert found
    assert all(main([*argv, "--help"]) == 0 for argv in found)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
