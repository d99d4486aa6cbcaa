"""The chat in a real terminal, with a model that answers `ok`."""

import fcntl
import json
import os
import pty
import select
import subprocess
import sys
import termios

import pytest

from tests.commands import environment

CHAT = """
import logging, os, sys, time
from launcher.modes.chat import converse
from tests.llm.scripted import saying

def answer(prompt):
    if "slow" in prompt and not os.path.exists("go"):
        print("thinking hard", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.01)
    return "ok"

logging.basicConfig(level="INFO")
sys.exit(converse(saying(sys.argv[1], answer)))
"""
UP, LEFT, BACKSPACE, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x1b[D", "\x7f", "\x03", "\x04", "\x1b\r"
READY = b"\x1b[?2004h"  # the editor asks the terminal to mark pastes each time that it starts reading


class Terminal:
    def __init__(self, model, folder):
        self.folder, self._saves = folder, 0
        self.fd, other_end = pty.openpty()
        termios.tcsetwinsize(self.fd, (24, 80))
        self.process = subprocess.Popen(
            [sys.executable, "-c", CHAT, str(model)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), other_end),
            cwd=folder,
            env=environment({"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": 1}),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(other_end)
        self.type("")

    def type(self, keys, until=READY):
        """What the screen receives, up to the next prompt."""
        os.write(self.fd, keys.encode(errors="surrogateescape"))
        shown = b""
        while until not in shown:
            assert select.select([self.fd], [], [], 120)[0], shown
            shown += os.read(self.fd, 1 << 16)
        return shown.decode(errors="replace")

    def messages(self):
        """The user's messages so far."""
        self._saves += 1
        self.type(f"/save {self._saves}.jsonl\r")
        row = json.loads((self.folder / f"{self._saves}.jsonl").read_text(encoding="utf-8"))
        return [message["content"] for message in row["messages"] if message["role"] == "user"]


@pytest.fixture(scope="module")
def session(tiny_model, tmp_path_factory):
    terminal = Terminal(tiny_model, tmp_path_factory.mktemp("chat"))
    try:
        yield terminal
        os.write(terminal.fd, CTRL_D.encode())
        assert terminal.process.wait(60) == 0
    finally:
        terminal.process.kill()
        os.close(terminal.fd)


@pytest.fixture
def terminal(session):
    session.type("/clear\r")
    return session


@pytest.mark.parametrize(
    "keys",
    [
        "\x1b[200~第一行\r\r\t/b\r\x1b[201~\r",
        f"第一行{ALT_ENTER}{ALT_ENTER}\x1b[200~\t/b\x1b[201~\r",
    ],
)
def test_a_pasted_paragraph_is_one_message(terminal, keys):
    terminal.type(keys)
    assert terminal.messages() == ["第一行\n\n\t/b"]


@pytest.mark.parametrize("line_end", ["\r", "\n", "\r\n"])
def test_so_it_is_in_a_terminal_that_does_not_mark_pastes(terminal, line_end):
    terminal.type("第一行\n\n\tb\n".replace("\n", line_end))
    assert terminal.messages() == ["第一行\n\n\tb"]


def test_chinese_is_edited_by_character_and_recalled_from_history(terminal):
    assert "ok" in terminal.type(f"你好世界{BACKSPACE}间{LEFT}{LEFT}，\r")
    terminal.type(UP, until="世间".encode())
    terminal.type("！\r")
    assert terminal.messages() == ["你好，世间", "你好，世间！"]


def test_ctrl_c_at_the_prompt_discards_only_the_line(terminal):
    terminal.type("one\r")
    assert "the conversation is kept" in terminal.type(f"half a thought{CTRL_C}")
    terminal.type("two\r")
    assert terminal.messages() == ["one", "two"]


def test_ctrl_c_stops_an_answer_and_retry_asks_again(terminal):
    terminal.type("one\r")
    terminal.type("slow\r", until=b"thinking hard")
    shown = terminal.type(CTRL_C, until=b"^C")
    (terminal.folder / "go").touch()  # Python sees a signal that comes just before a wait only when that wait ends
    shown += "" if READY.decode() in shown else terminal.type("")
    assert "stopped" in shown
    assert terminal.messages() == ["one"]
    terminal.type("/retry\r")
    assert terminal.messages() == ["one", "slow"]


@pytest.mark.parametrize(
    ("line", "complaint"), [("/hlep", "did you mean /help?"), ("x" * 200, "too long"), ("/save /", "already exists")]
)
def test_a_mistake_is_shown_and_the_chat_goes_on(terminal, line, complaint):
    terminal.type("one\r")
    assert complaint in terminal.type(f"{line}\r")
    assert terminal.messages() == ["one"]
