"""Token ids back to text as they come: whole characters, cut at a stop string, the reasoning apart from the answer."""

from collections.abc import Callable, Sequence

from launcher.chat.conversation import END_THINK, THINK
from launcher.vocab.encoder import Encoder

BROKEN = "\ufffd"


class Decoder:
    """What the replies from one tokenizer share."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._silent = {number for number in encoder.special_ids if encoder.added[number] not in (THINK, END_THINK)}

    def reply(self, prompt: Sequence[int], stop_strings: Sequence[str] = (), continues: bool = False) -> "Reply":
        """A reply to the prompt. One that `continues` it keeps the leading space that SentencePiece would drop."""
        is_thinking = self._encoder.decode(list(prompt[-8:])).rstrip().endswith(THINK)
        characters = _Characters(self._encoder.decode, self._silent, self._encoder.word if continues else [])
        return Reply(characters, stop_strings, is_thinking)


class Reply:
    """Takes tokens, and returns the new reasoning and the new answer text that they make certain."""

    def __init__(self, characters: "_Characters", stop_strings: Sequence[str], is_thinking: bool) -> None:
        self._characters, self._stop_strings = characters, stop_strings
        self._held = ""
        self._thought = _Thought(is_thinking)
        self.stopped = False
        """Whether a stop string has come. Nothing may be added after that."""

    def add(self, token: int) -> tuple[str, str]:
        return self._thought.split(self._before_stop(self._characters.add(token), False), False)

    def finish(self, tokens: Sequence[int] = ()) -> tuple[str, str]:
        """All that was held back, with any last tokens. Taking a whole reply this way decodes it only once."""
        return self._thought.split(
            "" if self.stopped else self._before_stop(self._characters.finish(tokens), True), True
        )

    def _before_stop(self, piece: str, is_last: bool) -> str:
        if not self._stop_strings:
            return piece
        text = self._held + piece
        if found := [(place + len(stop), place) for stop in self._stop_strings if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]
        certain = len(text) if is_last else min(_start_of_partial(text, stop) for stop in self._stop_strings)
        self._held = text[certain:]
        return text[:certain]


class _Characters:
    """Decodes each token after the ones before it, since spaces and multi-byte characters depend on neighbours."""

    def __init__(self, decode: Callable[[list[int]], str], silent: set[int], context: list[int]) -> None:
        self._decode, self._silent = decode, silent
        self._context, self._context_text = context, decode(context) if context else ""
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        if token in self._silent:
            return ""
        self._pending.append(token)
        piece = self._pending_text()
        if not piece or piece.endswith(BROKEN):
            return ""
        self._context, self._pending = self._pending, []
        self._context_text = self._decode(self._context)
        return piece

    def finish(self, tokens: Sequence[int]) -> str:
        waiting = self._pending
        self._pending = waiting + [token for token in tokens if token not in self._silent]
        text = self._pending_text()
        if BROKEN not in text or not tokens:
            return text
        # One stray byte makes SentencePiece's decoder give up the good characters next to it, which a stream keeps.
        self._pending = waiting
        return "".join(map(self.add, tokens)) + self._pending_text()

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        return text[len(self._context_text) :] if text.startswith(self._context_text) else self._decode(self._pending)


class _Thought:
    """Parts the reasoning from the answer. Only a reply that opens with it, or whose prompt opens it, has any."""

    def __init__(self, is_open: bool) -> None:
        self._is_open, self._state, self._held = is_open, "start", ""

    def split(self, piece: str, is_last: bool) -> tuple[str, str]:
        if self._state == "answer":
            return "", piece
        text, reasoning, self._held = self._held + piece, "", ""
        if self._state == "start":
            opening = text.lstrip()
            if not is_last and THINK.startswith(opening):
                self._held = text
                return "", ""
            if not (self._is_open or opening.startswith(THINK)):
                self._state = "answer"
                return "", text
            self._state, text = "before reasoning", opening.removeprefix(THINK)
        if self._state == "before reasoning" and (text := text.lstrip()):
            self._state = "reasoning"
        if self._state == "reasoning":
            reasoning, closed, rest = text.partition(END_THINK)
            if not closed:
                reasoning = (text if is_last else text[: _start_of_partial(text, END_THINK)]).rstrip()
                self._held = text[len(reasoning) :]
                return reasoning, ""
            self._state, text = "before answer", rest
        if self._state == "before answer" and (text := text.lstrip()):
            self._state = "answer"
        return reasoning.rstrip(), text


def _start_of_partial(text: str, phrase: str) -> int:
    """Where the end of the text could be the start of the phrase; its length if nowhere."""
    place = text.find(phrase[0], max(0, len(text) - len(phrase) + 1))
    while place >= 0 and not phrase.startswith(text[place:]):
        place = text.find(phrase[0], place + 1)
    return place if place >= 0 else len(text)
