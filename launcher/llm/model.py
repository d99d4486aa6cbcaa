"""A model and its tokenizer, behind an interface of text."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.backends import load_backend
from launcher.chat.conversation import Conversation
from launcher.chat.format import ChatFormat
from launcher.chat.reply import Decoder
from launcher.config import Config, load_config
from launcher.engine.types import Backend, Request
from launcher.errors import InputError, JobError
from launcher.llm.answer import Answer, Completion, Stream
from launcher.llm.dispatch import Batch, Dispatcher
from launcher.llm.inputs import as_batch, checked_ids, folder_if_any, read_prompt, too_long, vocabulary_size
from launcher.llm.settings import Settings
from launcher.tokenizer import build_tokenizer
from launcher.vocab.special import stop_ids

Prompt = str | Conversation | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""Text, token ids, a list of messages, or a data row such as {"messages": ..., "tools": ...}."""


@dataclass(frozen=True, slots=True)
class Query:
    prompt: Prompt
    id: str | int | None = None
    """Gives the query a random stream of its own, apart from other queries with the same prompt."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keys of generation_config, and seed, for this query alone."""
    tag: Any = None
    """The caller's own, to know the query by when it comes back."""


class LLM:
    """Not for several threads at once. Its calls to the backend depend on nothing but the calls made to it."""

    def __init__(self, source: Config | str | Path, *, backend: Backend | None = None, **overrides: Any) -> None:
        """`source` is a config, a model folder or a hub id, and `overrides` are config keys."""
        if isinstance(source, Config):
            self.config = source.override(overrides) if overrides else source
        else:
            self.config = load_config(None, {"pretrained_model_dir": str(source), **overrides})
        # All that can be wrong with the small files is found before the weights load.
        folder = folder_if_any(self.config)
        self.tokenizer = build_tokenizer(self.config)
        self._stop_ids = stop_ids(folder, self.tokenizer)
        self._format = ChatFormat(self.tokenizer, self.config, self._stop_ids)
        self._decoder = Decoder(self._format.encoder)
        self._added_ids = {token: number for number, token in self._format.encoder.added.items()}
        self._vocabulary = vocabulary_size(self._format.encoder, folder)
        self._settings = Settings.of_job(self.config, folder)
        self._check_stop_ids(self._settings)
        self.backend = backend or load_backend(self.config, self._vocabulary)
        self._dispatcher = Dispatcher(self.backend)

    def generate(self, prompts: Prompt | Iterable[Prompt], **settings: Any) -> list[Completion]:
        """The answers in the order of the prompts. A bad prompt gets one with finish_reason "error"."""
        chosen = self._settings.under(settings)
        self._check_stop_ids(chosen)
        queries = (Query(prompt, tag=place) for place, prompt in enumerate(as_batch(prompts)))
        answered = sorted(self._complete(queries, chosen), key=lambda result: result[0].tag)
        return [completion for _, completions in answered for completion in completions]

    def complete(self, queries: Iterable[Query]) -> Iterator[tuple[Query, list[Completion]]]:
        """Each query with its samples, as it finishes. Queries are read only as the device has room for them."""
        return self._complete(queries, self._settings)

    def stream(self, prompt: Prompt, *, on_reasoning: Callable[[str], object] | None = None, **settings: Any) -> Stream:
        """The answer's text as it is made. The pieces of any reasoning go to `on_reasoning` instead."""
        query, chosen = Query(prompt), self._settings.under(settings)
        if chosen.samples > 1:
            raise InputError("a stream holds one answer", "num_return_sequences", "set it to 1")
        (answer,) = self._answers(query, chosen, is_streamed=True)
        return Stream(answer, self._pieces(answer, on_reasoning))

    def score(self, texts: str | Sequence[int] | Iterable[str | Sequence[int]]) -> list[list[float]]:
        """For each raw text or list of ids, the log-probability of every token after the first."""
        sequences, context = [], self.backend.context_length
        for place, item in enumerate(as_batch(texts)):
            try:
                text = read_prompt(item, context)
                if isinstance(text, Conversation):
                    raise InputError("only text and token ids can be scored, not messages")
                ids = self._format.raw_ids(text) if isinstance(text, str) else checked_ids(text, self._vocabulary)
                if len(ids) > context:
                    raise too_long(f"{len(ids):,} tokens", context)
            except InputError as error:
                raise InputError(error.cause, f"texts[{place}]", error.fix) from None
            sequences.append(ids)
        scores = iter(self.backend.score([ids for ids in sequences if len(ids) > 1]))
        return [next(scores) if len(ids) > 1 else [] for ids in sequences]

    def _complete(self, queries: Iterable[Query], base: Settings) -> Iterator[tuple[Query, list[Completion]]]:
        with closing(Batch[Query](self._dispatcher)) as batch:
            for query in queries:
                settings = base
                try:
                    settings = base.under(query.settings)
                    batch.submit(query, self._answers(query, settings, is_streamed=False))
                except InputError as error:
                    yield query, [Completion(error=str(error)) for _ in range(settings.samples)]
                yield from batch.results(until_room=True)
            yield from batch.results()

    def _pieces(self, answer: Answer, on_reasoning: Callable[[str], object] | None) -> Generator[str, None, None]:
        with closing(Batch[None](self._dispatcher)) as batch:
            batch.submit(None, [answer])
            shown = 0
            while answer.completion is None or shown < len(answer.pieces):
                if shown == len(answer.pieces):
                    self._dispatcher.step()
                    continue
                reasoning, text = answer.pieces[shown]
                shown += 1
                if reasoning and on_reasoning:
                    on_reasoning(reasoning)
                if text:
                    yield text
        if answer.completion.error:
            raise JobError(answer.completion.error)

    def _answers(self, query: Query, settings: Settings, is_streamed: bool) -> list[Answer]:
        context = self.backend.context_length
        prompt = read_prompt(query.prompt, context)
        if isinstance(prompt, list):
            ids, is_raw = checked_ids(prompt, self._vocabulary), True
        else:
            ids, is_raw = self._format.prompt_ids(prompt), self._format.is_raw(prompt)
        if not ids:
            raise InputError("the prompt is empty")
        if len(ids) >= context:
            raise too_long(f"{len(ids):,} tokens", context)
        self._check_stop_ids(settings)
        # Special tokens are left out of the text, so a stop string that spells one has to be met as an id.
        spelt = [self._added_ids[stop] for stop in settings.stop_strings if stop in self._added_ids]
        model_stops = self._stop_ids if is_raw else self._stop_ids | self._format.end_ids
        sampling = settings.sampling(len(ids), context, model_stops, spelt)
        return [
            Answer(
                Request(ids, sampling, settings.seed(ids, sample, query.id)),
                self._decoder.reply(ids, settings.stop_strings, continues=is_raw),
                is_watched=is_streamed or bool(settings.stop_strings),
            )
            for sample in range(settings.samples)
        ]

    def _check_stop_ids(self, settings: Settings) -> None:
        if (largest := max(settings.own_stop_ids, default=0)) >= self._vocabulary:
            raise InputError(f"{largest} is past the tokenizer's last id, {self._vocabulary - 1}", "eos_token_id")
