import io
import signal

import pytest

from launcher.config import load_config
from launcher.errors import InputError
from launcher.modes import chat
from tests.llm.scripted import saying


@pytest.fixture
def typing(monkeypatch):
    def typing(data, is_terminal=False):
        stdin = io.TextIOWrapper(io.BytesIO(data))
        stdin.isatty = lambda: is_terminal
        monkeypatch.setattr("sys.stdin", stdin)

    return typing


def turns_sent(llm):
    """For each request, the texts of its messages."""
    prompts = [llm.tokenizer.decode(request.prompt) for request in llm.backend.submitted]
    return [[turn.strip().partition("\n")[2] for turn in prompt.split("<|im_end|>")[:-1]] for prompt in prompts]


def test_each_message_is_answered_with_the_conversation_so_far(tiny_model, typing, capsys):
    llm = saying(tiny_model, "ok", system_prompt="s")
    typing('\ufeffone\r\n\r\n二\n/clear\n"""a\n\nb"""\n/exit\nnever\n'.encode())
    assert chat.converse(llm) == 0
    assert turns_sent(llm) == [["s", "one"], ["s", "one", "ok", "二"], ["s", "a\n\nb"]]
    assert capsys.readouterr() == ("ok\nok\nok\n", "")


def test_reasoning_goes_to_standard_error(tiny_model, capsys):
    assert chat.print_answer(saying(tiny_model, "<think>hmm</think>ok"), "Hi").reasoning == "hmm"
    assert capsys.readouterr() == ("ok\n", "hmm\n\n")


@pytest.mark.parametrize(("message", "complaint"), [(b"x" * 200, "too long"), (b"caf\xe9", "not valid Unicode")])
def test_a_bad_message_is_skipped_at_a_terminal_and_ends_a_pipe(tiny_model, typing, caplog, message, complaint):
    llm = saying(tiny_model, "ok")
    typing(message + b"\nshort\n", is_terminal=True)
    assert chat.converse(llm) == 0
    assert complaint in caplog.text and turns_sent(llm) == [["short"]]
    typing(message)
    with pytest.raises(InputError, match=complaint):
        chat.converse(llm)


@pytest.mark.parametrize("start", [b"", b'"""\n'])
def test_a_piped_message_that_never_ends_is_refused(typing, start):
    typing(start + b"a" * chat.MAX_CHARACTERS + b"\n")
    with pytest.raises(InputError, match="longer than 10,000,000 characters"):
        chat.converse(None)


def test_ctrl_c_stops_the_answer_and_not_the_chat(tiny_model, typing, capsys):
    def answer(prompt):
        if "one" in prompt:
            signal.raise_signal(signal.SIGINT)
        return "ok"

    llm = saying(tiny_model, answer)
    typing(b"one\ntwo\n", is_terminal=True)
    assert chat.converse(llm) == 0
    assert ("cancel", 0) in llm.backend.calls and turns_sent(llm) == [["one"], ["two"]]
    assert capsys.readouterr().out == "\nok\n"


def test_several_answers_at_once_are_refused_before_the_model_loads():
    with pytest.raises(InputError, match="chat gives one answer"):
        chat.run(load_config(None, {"generation_config.num_return_sequences": 2}))


@pytest.mark.parametrize(("key", "value"), [("generation_config.logprobs", True), ("apply_chat_template", False)])
def test_a_setting_that_a_chat_does_not_use_is_named(monkeypatch, typing, caplog, key, value):
    monkeypatch.setattr(chat, "LLM", lambda config: None)
    caplog.set_level("INFO")
    typing(b"")
    assert chat.run(load_config(None, {key: value})) == 0
    assert key in caplog.text
