"""Tokenizer folders to test on: partial, edited and damaged copies, and a small SentencePiece model."""

import io
import json
import shutil

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 11422654\n"
VECTORS = {"qwen3": "qwen2", "llama3": "llama-bpe", "llama2": "llama-spm"}
TEXTS = ["", " ", " Hello", "Hello  world\r\n", "x != y , a . b 's", "It'S 12345 龘 🦙", "\tdef f():\n    pass"]


def copy(source, target, *names):
    """The named files of a folder, or all of them."""
    target.mkdir(parents=True, exist_ok=True)
    for name in names or [path.name for path in source.iterdir()]:
        shutil.copyfile(source / name, target / name)
    return target


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def edit(path, **changes):
    """Lay keys over a JSON file. None removes a key."""
    content = (read(path) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def cut(path, at_line=False):
    content = path.read_bytes()
    half = len(content) // 2
    path.write_bytes(content[: content.index(b"\n", half) + 1 if at_line else half])


def vectors(fixtures, name):
    """llama.cpp's texts for a tokenizer, each with its ids."""
    stem = fixtures / "vectors" / f"ggml-vocab-{VECTORS[name]}.gguf"
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    ids = [list(map(int, line.split())) for line in stem.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) == len(ids) == 46
    return list(zip(texts, ids, strict=True))


def write_sentence_piece(folder, **options):
    """A model trained as Llama 2's was, unless `options` say otherwise. Returns SentencePiece's own tokenizer."""
    import sentencepiece

    like_llama = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentences = ["Hello world, the user asks;\r and the assistant answers;\r as the system says"] * 8
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        **{"vocab_size": 310, "hard_vocab_limit": False, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
        | like_llama
        | options,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def run(capsys, *args):
    """A command's exit status, standard output and standard error."""
    from launcher.cli.main import main

    capsys.readouterr()
    return main([str(arg) for arg in args]), *capsys.readouterr()


def stock(folder):
    """The folder as transformers itself loads it."""
    from launcher.vocab.library import import_transformers

    return import_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
