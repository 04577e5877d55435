"""Holds the Jinja engine to the environment that transformers renders templates in."""

import itertools
import random

import pytest
from text_driver import Driver, Refused
from transformers.utils.chat_template_utils import _compile_jinja_template

VARIABLES = {
    "s": " Héllo,  wörld ΟΔΟΣ's ΩΣ ß\n",
    "n": [3, 1, 2.5, -7],
    "words": ["b", "A", "a", "C"],
    "d": {"z": 1, "items": [True, None], "a": {"é": "\"'\\\x01\x7f\xa0😀\u200b"}, "e": {}, "l": []},
    "wide": {f"k{i}": i for i in range(20)},
    "people": [{"name": "Ada", "age": 36, "pet": {"kind": "cat"}}, {"name": "bo", "age": 7, "pet": {"kind": "ant"}}],
}

# One expression a line.
EXPRESSIONS = r"""
d, n, (1,), (), "it's", none, true, missing
1e16, 1e15, 0.0001, 0.00001, 1.0, 1_000, 2.5e-3, 1/3, 123456789.123456789
'a' "b" '\x41\u00e9\U0001F600\101\q\\\'', '}}', {'a': {'b': 1}}
1 + 2 * 3 ** 2, 2 ** 3 ** 2, -2 ** 2, 2 ** -1, 1 ~ 2 * 3, -n[0]|abs, not 1 == 2, 1 < 2 < 2, 1 if 0 else 2 if 0 else 3
0 or '' or 'x', 1 and [] and 2, 'y' if false, (1 if false) is defined
d.z, d['items'], d.a.é, d.nothing is defined, n.0, n[-1], n[9] is defined, s[2], s[-2], none.x is defined
d.items() | list, d.keys() | list, d.values() | first, d.get('q'), d.get('q', 2), d.pop is defined
wide.k0, wide.k8, wide.k19, 'k20' in wide, {1: 'a', 1.0: 'b', none: 'c'}, dict(d.a, x=1), dict([('a', 1)])
d | tojson, d | tojson(indent=2), d | tojson(ensure_ascii=true, sort_keys=true), {1: 2.0, none: 1e100} | tojson
n | tojson(separators=(',', ':')), n | tojson(indent='\t'), n | tojson(indent=0)
s.strip(), s.lstrip(), s.rstrip('\nß '), s.strip(' Hé'), s | trim, 5 | trim, missing | trim, none | string
s.split(), s.split(' '), s.split(None, 1), s.rsplit(None, 1), s.rsplit(' ', 2), s.split('l', maxsplit=1), ''.split()
'a\r\nb\n\nc\u2028d\n'.splitlines(), 'a\r\nb'.splitlines(true), s.partition(','), s.rpartition('?'), s.rpartition(' ')
s.upper(), s.lower(), s.title(), s | title, 'éA b'.capitalize(), 'a-b(c' | title, 'İ' | lower
s.find('w'), s.rfind('l'), s.find('?'), s.find('l', 5), s.find('l', -20, 12), s.index('ö'), s.count('l'), s.count('')
s.replace('l', 'LL'), s.replace('l', '', 2), 'éa'.replace('', '-'), 121 | replace(1, 3), s | replace('l', '_', 1)
s.startswith(' H'), s.endswith(('x', '\n')), 'abc'.removeprefix('a'), 'abc'.removesuffix('x'), '-'.join(words)
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' '.isspace(), 'a1'.islower(), '1'.isupper(), 'A' is upper
'{} {{}} {}'.format(1, d.e), '{1}{0}{x}'.format('a', 'b', x=2), '%s%%%d%r' % ('a', 1, 'b'), '%s' % n, '%s!' | format(1)
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> ', first=true)
'<a>' | e, '<' + ('<' | safe), ('<' | safe) ~ '<', ('<' | safe) + "'&", '<' | safe | e
missing | default('x'), none | default('x'), '' | d('x', true), missing | default, missing | length, missing | list
'12' | int, ' -1.9 ' | int, 'x' | int(7), 2.9 | int, true | int, none | int, '1e3' | float, 'x' | float, 2 | float
2.5 | round, 2.675 | round(2), 2.11 | round(1, 'ceil'), 7 | round, -2.5 | abs
n | sort, words | sort, words | sort(true, true), people | sort(attribute='pet.kind'), d | dictsort
wide | dictsort(by='value', reverse=true)
n | min, words | max, people | max(attribute='age'), [] | max, n | sum, people | sum('age', 1), words | unique | list
n | join, n | join(', '), people | join('/', attribute='name'), s | list, s | first, n | last
[] | first, s | reverse, n | reverse | list
words | map('upper') | list, people | map(attribute='x', default=0) | list, words | map('replace', 'a', 'z') | list
n | select('gt', 1) | list, [0, 1, ''] | reject | list, people | rejectattr('age', 'odd') | list
words | select('in', 'ab') | list
people | selectattr('pet.kind', '==', 'cat') | first, none | selectattr('a') | list, 1 if [] | select else 0
d | items | list, missing | items | list, n.index(1), words.count('a'), 9 is divisibleby 3
1 is sameas true, n is not none
'{}{}{z}'.format(*n[:2], **d), dict(**d.a)
range(3) | list, range(1, 7, 2) | list, range(3, 0, -1) | list, strftime_now('%%|%Y') | length
""".strip().splitlines()

STATEMENTS = [
    "{% for x in n %}{{ loop.index, loop.revindex0, loop.first, loop.last, loop.length, loop.nextitem }}{% endfor %}",
    "{% for x in n if x > 1 %}{{ loop.length }}{{ loop.cycle('a', 'b') }}{{ loop.previtem }}{% else %}none{% endfor %}",
    "{% for x in [] %}a{% else %}b{% endfor %}{% for x in missing %}c"
    "{% endfor %}{% for x in 'é😀' %}{{ x }},{% endfor %}",
    "{% for x in n %}{% if x == 1 %}{% continue %}{% elif x < 0 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in n %}{% break %}{% else %}else{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ c, b, a }}{% endfor %}{% set p, q = 1, 2 %}{{ q }}",
    "{% set x = 0 %}{% for i in n %}{% set x = x + 1 %}{{ x }}"
    "{% endfor %}{{ x }}{% if x == 0 %}{% set y = 1 %}{% endif %}{{ y }}",
    "{% for i in n %}{{ seen }}{% set seen = i %}{% for j in 'a' %}{{ seen }}{{ loop.index }}{% endfor %}{% endfor %}",
    "{% set ns = namespace(a=[], b=1) %}{% for i in n %}"
    "{% set ns.a = ns.a + [i] %}{% endfor %}{{ ns.a, ns['b'], ns.c }}",
    "{% macro f(a, b=a + 1, c=none) %}{{ a, b, c, later, i }}"
    "{% endmacro %}{% set later = 5 %}{% for i in 'x' %}{{ f(1) ~ f(1, c=2) }}{% endfor %}",
    "{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(30) }}"
    "{% macro g(s) %}{{ s is defined }}{% endmacro %}{{ g() }}",
    "{% macro box(t) %}<{{ caller(t) }}>{% endmacro %}{% call(x) box(1) %}{{ x }}{{ n[0] }}{% endcall %}",
    "{% set x | trim | replace('a', 'b') %} a{% set y = 1 %} "
    "{% endset %}{{ x }}{{ y }}{% filter upper %}c{% endfilter %}",
    "{% with a = 1, n = n[0] %}{{ a + n }}{% endwith %}{{ a }}{{ n }}",
    "{% if 0 %}{{ 1 | no_such_filter }}{% elif 0: %}b{% else %}c{% endif %}",
    "a\n  {% raw %}\n {{ x }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d { } }} #}\r\n\r\n",
]

# Jinja fails on each of these, and so must the engine.
ERRORS = (
    r"""
{{ missing.a }} § {{ missing[0] }} § {{ missing() }} § {{ 'a' + 1 }} § {{ 'a' + missing }} § {{ 1 / 0 }}
{{ n.append(1) }} § {{ d.update({}) }} § {{ missing | tojson }} § {{ n | select | length }} § {{ 1 | length }}
{{ n | nothing }} § {{ n is nothing }} § {{ n | join(x=1) }} § {{ s.split('') }} § {{ s.index('?') }} § {{ n[::0] }}
{% for x in 1 %}{% endfor %} § {% for x in none %}{% endfor %} § {% set a, b = n %} § {% set d.a = 1 %} § {% break %}
{% if 1 %} § {% endif %} § {{ 1 § {{ 'a }} § {# a § {{ 1 + }} § {{ (1 }} § {% include 'x' %}
{{ raise_exception('no') }} § {% macro f() %}{% endmacro %}{{ f(1) }} § {% macro f() %}{% endmacro %}{{ f(a=1) }}
{% raw %}a § {{ '\x4' }} § {{ range(100001) }}
""".strip()
    .replace("\n", " § ")
    .split(" § ")
)


@pytest.fixture(scope="module")
def quire():
    with Driver() as driver:
        yield driver


def outcomes(quire, source, variables):
    """What the engine and Jinja render; None stands for an error."""
    try:
        ours = quire("jinja", source=source, variables=variables)
    except Refused:
        ours = None
    try:
        return ours, _compile_jinja_template(source).render(variables)
    except Exception:
        return ours, None


@pytest.mark.parametrize("source", [f"{{{{ {line} }}}}" for line in EXPRESSIONS] + STATEMENTS, ids=lambda s: s[:40])
def test_renders_as_jinja(quire, source):
    assert quire("jinja", source=source, variables=VARIABLES) == _compile_jinja_template(source).render(VARIABLES)


def test_fails_where_jinja_fails(quire):
    for source in ERRORS:
        assert outcomes(quire, source, VARIABLES) == (None, None), source


OPERANDS = [None, True, 0, 3, -7, 2.5, "", "aé", [], [3, "aé"], {"aé": 1}]


@pytest.mark.parametrize("op", ["+", "-", "*", "/", "//", "%", "~", "==", "!=", "<", ">=", "in", "not in", "and", "or"])
def test_operators_on_every_pair_of_types(quire, op):
    for a, b in itertools.product(OPERANDS, repeat=2):
        if op != "%" or not isinstance(a, str):
            ours, theirs = outcomes(quire, f"{{{{ a {op} b }}}}", {"a": a, "b": b})
            assert ours == theirs, (a, b)


def test_type_tests_on_every_type(quire):
    names = "defined undefined none string mapping boolean integer float number true false sequence iterable callable"
    source = "".join(f"{{{{ a is {name} }}}} " for name in names.split())
    for variables in [{}, *({"a": operand} for operand in OPERANDS)]:
        ours, theirs = outcomes(quire, source, variables)
        assert ours == theirs is not None, variables


def test_slices(quire):
    bounds = [None, -9, -2, 0, 1, 3, 9]
    for a, b, c in itertools.product(bounds, bounds, [None, 1, 2, -1, -3, 2**62]):
        variables = {"a": a, "b": b, "c": c}
        ours, theirs = outcomes(quire, "{{ 'aé😀de'[a:b:c] }} {{ 'abcd'[a:b:c] }} {{ [1, 2, 3][a:b:c] }}", variables)
        assert ours == theirs is not None, variables


def test_whitespace_control(quire):
    rng = random.Random(0)
    signs = ["", "", "-", "+"]
    pieces = [
        lambda: rng.choice([" ", "\t ", "\n", "\n\n", "\r\n", "\xa0", "x"]),
        lambda: rng.choice([" ", "\n"]),
        lambda: f"{{%{rng.choice(signs)} set a = 1 {rng.choice(signs)}%}}",
        lambda: f"{{#{rng.choice(signs)} note {rng.choice(signs)}#}}",
        lambda: f"{{{{{rng.choice(signs)} 1 {rng.choice(signs[:3])}}}}}",
    ]
    for _ in range(500):
        source = "".join(rng.choice(pieces)() for _ in range(8))
        ours, theirs = outcomes(quire, source, {})
        assert ours == theirs is not None, repr(source)
