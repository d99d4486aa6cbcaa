from datetime import datetime

import pytest

from launcher.errors import InputError
from launcher.tokenizer import template
from launcher.tokenizer.template import Template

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
        ({"rag": ""}, "named default"),
    ],
)
def test_a_bad_template_is_an_input_error(source, complaint):
    with pytest.raises(InputError, match=complaint):
        render(source)


def test_a_template_that_runs_away_is_stopped(monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 0.01)
    with pytest.raises(InputError, match="ran for more than"):
        render("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
