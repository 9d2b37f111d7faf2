//! A chat template, compiled and then rendered on a chat with tools.

#![no_main]

use std::sync::LazyLock;

use jiff::civil::date;
use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde_json::{Value as Json, json};
use trainio_core::{Error, Result};
use trainio_fuzz::mutate::{self, Dice};
use trainio_fuzz::{attempt, start};
use trainio_jinja::origin::{ChatPlace, Part, Tracked};
use trainio_jinja::{Budget, Outcome, Program, Recording, Reuse, Value, compile, render};

const SEEDS: [&str; 6] = [
    "{{ bos_token }}{% for m in messages %}{{ '<' + m.role + '>\\n' + m['content']|trim }}\n\
     {%- if not loop.last %}, {% endif %}{% endfor %}{{ '<assistant>' if add_generation_prompt }}",
    "{% for tool in tools %}{{ tool|tojson(indent=2) }}{% endfor %}{% for m in messages %}\
     {% for call in m.tool_calls or [] %}{% generation %}{{ call.function.name }}\
     {% for k, v in call.function.arguments|items %}{{ k ~ '=' ~ v }}{% endfor %}\
     {% endgeneration %}{% else %}{{ m.content }}{% endfor %}{% endfor %}",
    "{% set ns = namespace(v=0, text='') %}{% for i in range(messages|length) %}\
     {% set m = messages[i] %}{% if m.role == 'system' %}{% continue %}\
     {% elif m.role not in ['user', 'assistant', 'tool'] %}{{ raise_exception('role') }}{% endif %}\
     {% set ns.v = ns.v + 1 %}{% set ns.text = ns.text + m.content %}{% endfor %}{{ ns.text[::-1] }}",
    "{% macro show(x, n=1) %}{% if x is mapping %}{% for k, v in x|dictsort %}{{ k|upper }}\
     {{ show(v, n + 1)|indent(n) }}{% endfor %}{% else %}{{ x }}{% endif %}{% endmacro %}\
     {{ show(tools[0]) }}",
    "{% set x = messages[1].content %}{{ x.split(',')[-1].strip().replace('a', 'b').center(9) }}\
     {{ '%s %d' % (x, 2 ** 7 // 3) }}{{ '{} {k}'.format(1.5, k=x) }}{{ x|e + '<'|safe }}\
     {{ strftime_now('%d %b %Y') }}{# note #}{% raw %}{{ x }}{% endraw %}",
    "{% set all %}{{ messages|selectattr('role', 'ne', 'tool')|map(attribute='role')|unique|sort }}\
     {% endset %}{% with x = {'a': [1, none, true]} %}{% filter title %}{{ all ~ x.get('a') }}\
     {% endfilter %}{% endwith %}",
];

/// Statements, in which `@` stands for an expression and `$` for the text that they enclose.
const TAGS: &str = "{{ @ }}$;{{- @ -}}$;{% set x = @ %}$;{% set x, n = @ %}$;{% set ns.v = @ %}$;\
    {% set ns = namespace(v=@) %}$;{% set x %}${% endset %};{% if @ %}${% endif %};\
    {% if @ %}{% elif @ %}{% else %}${% endif %};{% for m in @ %}${% endfor %};\
    {% for m in messages if @ %}${% else %}{% endfor %};{% for i in range(999) %}${% endfor %};\
    {% macro show(x, n=@) %}${% endmacro %}{{ show(@) }};{% call show(@) %}${% endcall %};\
    {% with x = @ %}${% endwith %};{% filter trim %}${% endfilter %};{% raw %}${% endraw %};\
    {% generation %}${% endgeneration %};{% break %}$;{% continue %}$";
const VALUES: &str = "x n m i ns ns.v loop loop.index loop.previtem messages messages[1].content \
    m.content tools tools[0] none true 0.5 1e308 2**126 '' 'a' 'é中\\n' '%s' '{}' 'role' 'eq' [] \
    [@,@] (@,@) {@:@} (-@) range(@) dict(@) show(@) caller() strftime_now(@)";
const OPERATORS: &str = "+,-,*,/,//,%,**,~,==,!=,<,>=,and,or,and not,in,not in,if x else";
const POSTFIXES: &str = "[@] [@:@] [::@] |abs |capitalize |center(@) |default(@) |dictsort |e \
    |first |float |format(@) |indent(@) |int |items |join(@) |last |length |list |lower |map(@) \
    |map(attribute=@) |max |min |reject |replace(@,@) |reverse |round(@) |safe |select(@,@) \
    |selectattr(@) |sort |string |sum |title |tojson |tojson(indent=@,sort_keys=true) |trim(@) \
    |unique |upper .count(@) .endswith(@) .find(@,@) .format(@) .get(@) .index(@) .items() \
    .join(@) .ljust(@,@) .partition(@) .replace(@,@) .rsplit(@,@) .split(@) .splitlines() \
    .strip(@) .values()";
const TESTS: &str = "defined divisibleby(@) in(@) iterable lower mapping odd sameas(@) string";

static CHAT: LazyLock<Json> = LazyLock::new(|| {
    let arguments = json!({"city": "Zürich", "days": [1, -2.5, null], "exact": true});
    let properties = json!({"city": {"type": "string"}, "days": {"type": "array", "items": {}}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["city"]});
    json!({
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": " Rain, or \"sun\" in 東京? <b>İß😀\r\n"},
            {"role": "assistant", "content": "", "tool_calls": [
                {"type": "function", "function": {"name": "weather", "arguments": arguments}},
            ]},
            {"role": "tool", "name": "weather", "content": "{\"rain\": 0}"},
            {"role": "assistant", "content": "<think>\nDry.\n</think>\n\nSun."},
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": parameters}}],
        "bos_token": "<s>",
        "add_generation_prompt": true,
    })
});
static CHAT_BYTES: LazyLock<usize> = LazyLock::new(|| CHAT.to_string().len());

fuzz_target!(init: start("jinja", seeds), |bytes: &[u8]| attempt(|_| read(bytes)));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(splice, (data, size, max_size, seed))
});

fn seeds() -> Result<Vec<Vec<u8>>> {
    for seed in SEEDS {
        assert_eq!(read(seed.as_bytes()), Ok(()), "{seed}");
    }
    Ok(SEEDS.map(Vec::from).into())
}

/// Puts a statement between tags or around some, or adds to the expression that ends a tag.
fn splice(bytes: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    let source = str::from_utf8(bytes).ok()?;
    let closers = source.match_indices("}}").chain(source.match_indices("%}"));
    let closers: Vec<_> = closers.map(|(at, _)| at).collect();
    let (span, new) = if dice.below(2) == 0 {
        let at = dice.pick(&closers)?;
        let at = source[..at].trim_end_matches('-').len();
        (at..at, suffix(dice, 2))
    } else {
        let gaps: Vec<_> = closers.iter().map(|at| at + 2).chain([0, source.len()]).collect();
        let one = dice.pick(&gaps)?;
        let other = if dice.below(2) == 0 { one } else { dice.pick(&gaps)? };
        let span = one.min(other)..one.max(other);
        let enclosed = source[span.clone()].repeat(dice.pick(&[0, 1, 1, 1, 1, 2])?);
        (span, expand(TAGS, ';', dice, 2).replace('$', &enclosed))
    };
    Some([&source[..span.start], &new, &source[span.end..]].concat().into_bytes())
}

/// One of `choices`, with an expression of at most `depth` levels for each `@`.
fn expand(choices: &str, separator: char, dice: &mut Dice, depth: usize) -> String {
    let choice = dice.pick(&Vec::from_iter(choices.split(separator))).unwrap_or_default();
    let fill = |c| if c == '@' { expression(dice, depth) } else { String::from(c) };
    choice.chars().map(fill).collect()
}

fn expression(dice: &mut Dice, depth: usize) -> String {
    match (depth.checked_sub(1), dice.below(4)) {
        (None, 0 | 1) => "x".into(),
        (None, _) | (_, 0) => dice.number().to_string(),
        (Some(depth), 1) => {
            format!("({}{})", expand(VALUES, ' ', dice, depth), suffix(dice, depth))
        }
        (Some(depth), _) => expand(VALUES, ' ', dice, depth),
    }
}

fn suffix(dice: &mut Dice, depth: usize) -> String {
    match dice.below(6) {
        0 => format!(" is {} ", expand(TESTS, ' ', dice, depth)),
        1 | 2 => format!(" {} {} ", expand(OPERATORS, ',', dice, depth), expression(dice, depth)),
        _ => expand(POSTFIXES, ' ', dice, depth) + " ",
    }
}

fn read(bytes: &[u8]) -> Result<()> {
    let program = compile(&String::from_utf8_lossy(bytes));
    let program = program.map_err(|fault| Error::bad_input(fault.to_string()))?;
    let (messages, mut recording) = (messages().unwrap(), Recording::default());
    rendered(&program, &messages, Reuse::Record(&mut recording))?;
    let earlier = &messages[..3];
    let replayed = rendered(&program, earlier, Reuse::Replay(&recording));
    assert_eq!(replayed, rendered(&program, earlier, Reuse::Nothing), "a replay changes nothing");
    Ok(())
}

fn messages<'a>() -> Outcome<Vec<Value<'a>>> {
    let message = |(message, index): (&'a Json, u32)| {
        let marks = if message["role"] == "assistant" { ChatPlace::REPLY } else { 0 };
        let place = ChatPlace { index, marks, part: Part::Content, ..ChatPlace::default() };
        let entry = |(key, value): (&'a String, &'a Json)| {
            Ok((key.as_str().into(), Value::from_json(value, place)?))
        };
        let entries = message.as_object().into_iter().flatten().map(entry);
        Value::dict(entries.collect::<Outcome<_>>()?, Some(place))
    };
    CHAT["messages"].as_array().into_iter().flatten().zip(0..).map(message).collect()
}

fn rendered<'a>(
    program: &'a Program,
    messages: &[Value<'a>],
    reuse: Reuse<'a, '_>,
) -> Result<Tracked> {
    let variable = |_, name: &str| {
        let part = if name == "tools" { Part::ToolDefinition } else { Part::Template };
        let value = |json| match name {
            "messages" => Value::list(messages.to_vec()),
            _ => Value::from_json(json, ChatPlace::default().with_part(part)),
        };
        CHAT.get(name).map(value).transpose()
    };
    let budget = Budget::for_input(*CHAT_BYTES, messages.len());
    let text = render(program, variable, date(2025, 1, 1), &budget, 0, reuse);
    // The template chooses the message of `raise_exception`, which may be empty.
    let text = text.map_err(|fault| Error::bad_input(format!("cannot render: {fault}")))?;
    let pieces = text.runs().iter().map(|run| &text.as_str()[run.range()]);
    assert_eq!(pieces.collect::<String>(), text.as_str(), "each byte has one origin");
    Ok(text)
}
