import pytest
from hypothesis import given

from launcher.chat.stencil import FIRST_USE
from launcher.chat.template import Template
from tests.chat.chats import FORGETTER, INSTRUCT, THINKER, TURNS, chat, chat_format, conversations, marked


def test_rows_of_one_shape_hardly_run_the_template(monkeypatch):
    form, renderings, render = chat_format(THINKER), [], Template.render
    monkeypatch.setattr(Template, "render", lambda *args, **kwargs: renderings.append(1) or render(*args, **kwargs))
    results = form.training_samples([chat(f"question {n}", f" answer {{{n}}}\n") for n in range(1000)])
    assert form.encoder.decode(results[-1][0].ids.tolist()).endswith("</think>\n\n answer {999}\n<|end|>")
    assert len(renderings) < 60


@pytest.mark.parametrize("template", [THINKER, FORGETTER, INSTRUCT], ids=["thinker", "forgetter", "instruct"])
@given(conversation=conversations())
def test_a_stencil_gives_what_the_template_gives(template, conversation):
    first, *_, last = chat_format(template).training_samples([conversation] * (FIRST_USE + 1))
    assert [(a.tolist(), b.tolist()) for a, b in last] == [(a.tolist(), b.tolist()) for a, b in first]


@pytest.mark.parametrize(
    ("expression", "question"),
    [
        ("m.content + (' quickly' if '/fast' in m.content else '')", "go /fast"),
        ("m.content.replace('\\r\\n', '\\n')", "a\r\nb"),
        ("m.content.rstrip('?!')", "why!"),
        ("m.content | lower", "LOUD"),
        ("m.content | tojson", 'a "b"'),
        ("m.content | indent", "a\nb"),
        ("m.content[:100]", "long " * 50),
        ("m.content + ('!' if m.content | length > 100 else '')", "long " * 50 + "a"),
    ],
)
def test_a_template_that_reads_the_text_is_obeyed_after_many_rows_that_it_only_copied(expression, question):
    template = TURNS.replace("m.content", expression)
    practised = chat_format(template)
    practised.training_samples([chat("q", "a")] * (2 * FIRST_USE))
    assert marked(practised, chat(question.strip(), "a")) == marked(chat_format(template), chat(question.strip(), "a"))
