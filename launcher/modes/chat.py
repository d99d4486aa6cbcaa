"""run_mode: chat. A conversation in the terminal, or with the lines of standard input."""

import io
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TextIO

from launcher.chat.conversation import Conversation, Message, as_text
from launcher.config import Config
from launcher.errors import InputError
from launcher.llm import LLM, Completion, Prompt
from launcher.workers import Worker

log = logging.getLogger(__name__)

FENCE = '"""'
MAX_CHARACTERS = 10_000_000
HELP = (
    f"/clear starts afresh, /exit or Ctrl-D leaves, Ctrl-C stops an answer, and {FENCE} opens and closes a long message"
)


class _Stopped(Exception):
    """Someone pressed Ctrl-C during an answer."""


def run(config: Config) -> int:
    if Worker.from_environment().count > 1:
        raise InputError("chat runs in one process", config.where("run_mode"), "start it alone, or use predict")
    if (config.generation_config.num_return_sequences or 1) > 1:
        raise InputError("chat gives one answer", config.where("generation_config.num_return_sequences"), "remove it")
    if config.generation_config.logprobs:
        log.info("not used in a chat: generation_config.logprobs")
    if not config.apply_chat_template:
        log.info("not used in a chat, which always needs the template: apply_chat_template")
    return converse(LLM(config))


def converse(llm: LLM) -> int:
    """Answer messages until the input ends. At a terminal a bad message costs nothing; from a pipe it ends the run."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        log.info(HELP)
    history: tuple[Message, ...] = ()
    for text in _messages(is_typed):
        command = text.strip().lower()
        if command in ("/exit", "/quit", "/bye"):
            break
        if command == "/clear":
            history = ()
        elif command == "/help":
            log.info(HELP)
        elif command:
            try:
                asked = (*history, Message("user", as_text(text, "the message")))
                with _gentle_interrupt(is_typed) as check:
                    answer = print_answer(llm, Conversation(asked), check)
                history = (*asked, Message("assistant", answer.text, answer.reasoning or ""))
            except _Stopped:
                log.info("stopped; that exchange is forgotten")
            except InputError as error:
                if not is_typed:
                    raise
                log.error("%s%s", error, "\n  or: /clear forgets the conversation so far" * bool(history))
    return 0


def print_answer(llm: LLM, prompt: Prompt, check: Callable[[], None] = lambda: None) -> Completion:
    """Stream an answer to standard output, and its reasoning to standard error. `check` runs before each piece."""
    is_thinking = False

    def show(piece: str, file: TextIO) -> None:
        nonlocal is_thinking
        check()
        if is_thinking and file is sys.stdout:
            print("\n", file=sys.stderr, flush=True)
        is_thinking = file is sys.stderr
        print(f"\x1b[2m{piece}\x1b[0m" if is_thinking and file.isatty() else piece, end="", file=file, flush=True)

    with closing(llm.stream(prompt, on_reasoning=lambda piece: show(piece, sys.stderr))) as stream:
        for piece in stream:
            show(piece, sys.stdout)
    show("\n", sys.stdout)
    if stream.completion.finish_reason == "length":
        count = len(stream.completion.token_ids)
        log.info("the answer was cut at %d tokens, by generation_config.max_new_tokens or the model's context", count)
    return stream.completion


def _messages(is_typed: bool) -> Iterator[str]:
    if is_typed:
        with suppress(ImportError):  # gives input() line editing and history, on the systems that have it
            import readline  # noqa: F401
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8" if is_typed else "utf-8-sig", errors="surrogateescape")
    while (text := _line("> ")) is not None:
        if text.startswith(FENCE):
            lines, size = [text.removeprefix(FENCE)], len(text)
            while not lines[-1].endswith(FENCE) and (line := _line("… ", size)) is not None:
                lines.append(line)
                size += len(line) + 1
            text = "\n".join(lines).removesuffix(FENCE).strip("\n")
        yield text


def _line(cue: str, size_so_far: int = 0) -> str | None:
    """A line of a message without its ending, or None at the end of the input."""
    if not sys.stdin.isatty():
        line = sys.stdin.readline(MAX_CHARACTERS + 1)
        if size_so_far + len(line) > MAX_CHARACTERS:
            raise InputError(f"a message is longer than {MAX_CHARACTERS:,} characters", "standard input", "shorten it")
        return line.removesuffix("\n").removesuffix("\r") if line else None
    if not sys.stdout.isatty():  # input() would write the cue among the answers
        print(cue, end="", file=sys.stderr, flush=True)
        cue = ""
    try:
        return input(cue).removesuffix("\r")
    except EOFError:
        return None


@contextmanager
def _gentle_interrupt(is_typed: bool) -> Iterator[Callable[[], None]]:
    """Ctrl-C takes effect between pieces, since a model interrupted mid-step is unusable. A second one quits."""
    pressed = False

    def press(number: int, frame: object) -> None:
        nonlocal pressed
        if pressed or not is_typed:
            raise KeyboardInterrupt
        pressed = True

    def check() -> None:
        if pressed:
            print(flush=True)
            raise _Stopped

    previous = signal.signal(signal.SIGINT, press)
    try:
        yield check
    finally:
        signal.signal(signal.SIGINT, previous)
