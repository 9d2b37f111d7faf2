"""The Jinja evaluator against transformers' own environment: the same text, or a refusal."""

import collections
import copy
import functools

import pytest
from chat import random_templates
from chat.random_templates import VARIABLES

import support
import trainio

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")

SUPPORTED = [
    r"{{ 'a\tb\x41\u00e9\U0001F642\101\a\v\/\q' }}",
    "{{ 'a' 'b' \"c\" }}{{ 1_000 }}{{ 0x1f }}{{ 1e16 }} {{ 1e-5 }} {{ 0.1 + 0.2 }}",
    "{{ 7 // -2 }} {{ -7 % 3 }} {{ 7 / 2 }} {{ 2 ** 3 ** 2 }} {{ -2 ** 2 }} {{ 7.5 // 2 }}",
    "{{ 1 < n < 3 }} {{ not n in xs }} {{ 1 == 1.0 == true }} {{ z or e or 'x' }} {{ n and e }}",
    "{{ d }} {{ (1,) }} {{ [s, 'it\\'s', '\\x00\\xa0\\u200b'] }} {{ z }} {{ u }}",
    "{{ d|tojson }}{{ d|tojson(indent=2) }}{{ s|tojson(ensure_ascii=true) }}",
    "{{ d|tojson(separators=(',', ':'), sort_keys=true) }}{{ {1: f, none: []}|tojson }}",
    "{{ d['items'] }} {{ d.items is callable }} {{ d.k.x }} {{ xs.0 }} {{ xs[9] }} {{ s[-2] }}",
    "{{ s.split() }}{{ s.rsplit(' ', 1) }}{{ s.splitlines(true) }}{{ s.strip(' Ax') }}",
    "{{ s.title() }}{{ s|title }}{{ s|capitalize }}{{ s|upper }}{{ 'ΟΣ Σ'|lower }}{{ 'ß'|upper }}",
    "{{ s.find('é') }}{{ s[::-2] }}{{ s|length }}{{ s.replace('', '.', 3) }}{{ '\\x1c a'|trim }}",
    "{{ '%s=%d %.2f %r%%' % ('a', 1, f, 'b') }}{{ '{} {x} {{'.format(1, x=2) }}",
    "{{ ds|selectattr('v', 'defined')|map(attribute='k')|join(', ') }}{{ xs|reject('odd')|list }}",
    "{{ ws|sort }}{{ d|dictsort }}{{ xs|unique|list }}{{ xs|max }}",
    "{{ xs|sum }}{{ xs|reverse|list }}",
    "{{ s|indent(2, true) }}{{ '3.7'|int }}{{ 'x'|float }}{{ 2.675|round(2) }}{{ e|d('x', true) }}",
    "{{ '<' + s|safe|trim + '>' }}{{ s|e|e }}{{ (s|safe)[1:] + '&' }}{{ s|safe ~ '<' }}",
    "{% for x in xs if x > 1 %}{{ loop.index }}/{{ loop.length }}{{ loop.nextitem }}{% endfor %}",
    "{% for k, v in d.items() %}{{ loop.cycle('a', 'b') }}{{ k }}{% else %}no{% endfor %}",
    "{% set x = 1 %}{% for y in xs %}{{ x }}{% set x = y %}{{ x }}{% endfor %}{{ x }}",
    "{% for y in xs %}{{ n }}{% endfor %}{% set n = 1 %}{{ n }}",
    "{% for y in xs %}{{ n }}{% endfor %}{% if e %}{% set n = 1 %}{% endif %}{{ n }}",
    "{% macro m() %}{{ n }}{% endmacro %}{% set n = n + 1 %}{{ m() }}",
    "{% set ns = namespace(a=0) %}{% for x in xs %}{% set ns.a = ns.a + x %}{% endfor %}{{ ns.a }}",
    "{% macro m(k) %}{{ k }}{{ m(k - 1) if k }}{{ k }}{% endmacro %}{{ m(3) }}",
    "{% macro m(a, b=a) %}{{ caller(a ~ b) }}{% endmacro %}"
    "{% call(x) m(1) %}<{{ x }}>{% endcall %}",
    "{% set a, b = 1, 2 %}{% set t | upper %}x{{ b }}{% endset %}{{ t }}{{ dict(d.k, y=a) }}",
    "  {% if n %}\r\n a {{ n }}\n  {%+ endif +%}\n {# c #}\n{% raw %}\n{{ x }}{% endraw %}\n\n",
    "{{ strftime_now('%d %b %Y, %A %B %-d %e %j %y %H:%M:%S %I%p %F %T %u %w %%%z') }}",
    "{{ range(5, 0, -2)|list }}{{ u is iterable }}{{ d is sequence }}{{ z is sameas none }}",
]
REFUSED = {
    "{{ s|wordwrap(3) }}": "the filter `wordwrap`",
    "{{ s.zfill(40) }}": "the method `zfill`",
    "{{ 'trim' is filter }}": "the test `filter`",
    "{{ '%5s' % 1 }}": "the format `%5s`",
    "{{ '{:>4}'.format(1) }}": "the format",
    r"{{ '\N{BULLET}' }}": "the escape",
    "{{ 'ßa'|capitalize }}": "capitalizing",
    "{{ '1_0'|int }}": "plain digits",
    "{{ n.real }}": "the attribute `real`",
    "{{ strftime_now('%c') }}": "the date format",
    "{{ d.keys() }}": "printing a view",
    "{% set g = xs|select %}{{ g|first }}{{ g|first }}": "twice",
    "{% block a %}{{ n }}{% endblock %}": "`block`",
    "{% macro m() %}{{ varargs }}{% endmacro %}{{ m() }}": "`varargs`",
    "{% for x in xs recursive %}{{ x }}{% endfor %}": "a recursive loop",
    "{% set ns = namespace() %}{% for x in xs if not ns.a %}"
    "{% set ns.a = 1 %}{{ x }}{% endfor %}": ("its own condition"),
}


@functools.cache
def tokenizer():
    return trainio.Tokenizer.load(support.EXAMPLE_TOKENIZER)


def ours(source):
    template = trainio.ChatTemplate(tokenizer(), source, template_kwargs=VARIABLES)
    return template.render([{"role": "user", "content": ""}])


@functools.cache
def environment():
    utilities = support.oracle("transformers.utils.chat_template_utils")
    return utilities._compile_jinja_template("").environment


def theirs(source):
    # Jinja2's `indent` can change a list in place, so each render gets its own.
    return environment().from_string(source).render(copy.deepcopy(VARIABLES))


@pytest.mark.parametrize("source", SUPPORTED)
def test_the_text_is_jinja2s(source):
    assert ours(source) == theirs(source)


@pytest.mark.parametrize("source", REFUSED)
def test_what_jinja2_can_do_and_we_cannot_is_refused_by_name(source):
    assert theirs(source)
    with pytest.raises(trainio.UnsupportedError, match="is not supported") as raised:
        ours(source)
    assert REFUSED[source] in str(raised.value)


# The two mistakes that docs/chat-masks.md lists as rendered here and not in Jinja2.
ONLY_WE_RENDER = {
    "{{ '%s'|sort('%s')|list }}",
    "{{ ({})|sort({}) }}",
    "{{ ((none) is sameas -1) }}",
}


@pytest.mark.parametrize(
    ("make", "count"), [(random_templates.expressions, 4000), (random_templates.programs, 600)]
)
def test_random_templates_give_jinja2s_text_or_are_refused(make, count):
    outcomes = collections.Counter()
    for source in make(0, count):
        try:
            text = ours(source)
        except trainio.TrainioError:
            outcomes["refused"] += 1
        else:
            if source in ONLY_WE_RENDER:
                with pytest.raises(TypeError):
                    theirs(source)
                continue
            assert text == theirs(source), source
            outcomes["same"] += 1
    assert outcomes["same"] > count / 3
