import tracemalloc
from datetime import datetime

import pytest

from launcher.chat import sandbox
from launcher.chat.template import Template
from launcher.errors import InputError

HI = [{"role": "user", "content": "<é>"}]


def render(source, tools=None):
    return Template(source, {}, datetime(2025, 1, 31)).render(HI, tools)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("{{ strftime_now('%d %b %Y') }}", "31 Jan 2025"),
        ("  {% if true %}\na{% endif %}\n", "a"),
        ("{% for n in range(3) %}{{ n }}{% break %}{% endfor %}", "0"),
        ("a {%- generation %}b{% endgeneration -%} c", "abc"),
        ("{% for k, v in {'a': [1, (2, 3)]}.items() %}{{ k ~ v }}{% endfor %}", "a[1, (2, 3)]"),
        ("{{ '-' * 2 }}{{ 2 * '+' }}{{ 86400 * 10**6 }}", "--++86400000000"),
        ("{{ ('a' * 9999).replace('a' * 9998, 'b' * 9999) | length }}", "10000"),
        ("{% filter upper %}{{ ['a', 'b'] | map('replace', 'a', 'c') | join(', ') }}{% endfilter %}", "C, B"),
    ],
)
def test_templates_have_what_transformers_gives_them(source, text):
    assert render(source) == text


def test_a_second_template_serves_conversations_with_tools():
    named = {"default": "plain", "tool_use": "with tools", "rag": "{% unused"}
    assert (render(named), render(named, [{"name": "f"}])) == ("plain", "with tools")


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ messages.__class__.__name__.upper() }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "refuses this conversation: roles must alternate"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
        ("a\n{% if %}", "not valid Jinja at line 2"),
        ("{{ '\\ud83d' }}", "surrogates not allowed"),
        ("{% break %}", "not valid Jinja"),
        pytest.param("{% for a in b %}" * 30 + "{% endfor %}" * 30, "nested too deeply", id="nested loops"),
        pytest.param("{{" + "(" * 9999 + "}}", "nested too deeply", id="nested brackets"),
        ({"rag": ""}, "named default"),
    ],
)
def test_a_bad_template_is_an_input_error(source, complaint):
    with pytest.raises(InputError, match=complaint):
        render(source)


def test_a_template_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.001)
    with pytest.raises(InputError, match="runs for more than"):
        render("{% set many = range(99999) %}{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}")


@pytest.mark.parametrize(
    "step",
    [
        "{{ 'a' * 10**9 }}",
        "{{ 10**9 * [1] }}",
        "{{ 9 ** (10**9) }}",
        "{{ 'a' | center(1000000000) }}",
        "{{ 'a'.ljust(10**9) }}",
        "{% set kept.text = kept.text + kept.text %}",
        "{% set kept.text = kept.text ~ kept.text %}",
        "{% set kept.text = [kept.text, kept.text] %}",
        "{% set kept.text = kept.text | tojson %}",
        "{% set kept.text = kept.text.replace('a', kept.text) %}",
        "{% set kept.text %}{{ kept.text }}{{ kept.text }}{% endset %}",
        pytest.param("{% for b in range(99999) %}" + "text " * 9999 + "{% endfor %}", id="long text in a loop"),
    ],
)
def test_a_template_that_builds_too_much_is_stopped_before_it_does(step):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="builds more than"):
            render("{% set kept = namespace(text='a' * 99) %}{% for a in range(99) %}" + step + "{% endfor %}")
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_a_long_conversation_may_be_copied_at_every_message():
    source = (
        "{% set kept = namespace(text='') %}"
        "{% for m in messages %}{% set kept.text = kept.text + m.content %}{% endfor %}{{ kept.text }}"
    )
    messages = [{"role": "user", "content": "a" * 2000}] * 1000
    assert len(Template(source, {}, datetime.now()).render(messages)) == 2_000_000
