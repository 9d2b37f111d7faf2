//! A render that replays a recording must equal one that runs every iteration.

use jiff::civil::date;
use serde_json::{Value as Json, json};

use crate::origin::{ChatPlace, Part, Tracked};
use crate::{Budget, Program, Recording, Reuse, Value, compile, render};

const NUM_MESSAGES: usize = 6;

fn texts() -> Vec<Json> {
    (0..NUM_MESSAGES).map(|i| json!(format!("text {i}"))).collect()
}

fn messages(texts: &[Json]) -> Vec<Value<'_>> {
    let message = |(i, text)| {
        let source = ChatPlace { index: i as u32, part: Part::Content, ..ChatPlace::default() };
        let entries = vec![
            ("content".into(), Value::from_json(text, source).unwrap()),
            ("number".into(), Value::int(i)),
        ];
        Value::dict(entries, Some(source)).unwrap()
    };
    texts.iter().enumerate().map(message).collect()
}

/// The text with its origins and the steps that were left, or else the fault.
fn rendered<'a>(
    program: &'a Program,
    messages: &[Value<'a>],
    reuse: Reuse<'a, '_>,
) -> Result<(Tracked, usize), String> {
    let budget = Budget::for_input(100, NUM_MESSAGES);
    let variable =
        |_, name: &str| (name == "messages").then(|| Value::list(messages.to_vec())).transpose();
    let text = render(program, variable, date(2025, 1, 1), &budget, 0, reuse);
    text.map(|text| (text, budget.steps_left())).map_err(|fault| fault.to_string())
}

/// Each way in which an iteration can depend on the chat's end or on other iterations, in each kind
/// of loop.
#[test]
fn a_replay_gives_the_text_origins_and_steps_of_a_full_render() {
    let openings = [
        "{% set n = 1 %}{% set ns = namespace(v=0) %}",
        "{% set n = messages|length %}{% set ns = namespace(v=0) %}{{ '.' * n }}",
        "{% set n = messages[-1].content %}{% set ns = namespace(v=messages|length) %}",
        "{% set n = [{'k': messages|length // 3}] %}{% set ns = namespace(v=0, list=[1]) %}",
        "{% set n = messages[:2]|map(attribute='number') %}{% set ns = namespace(v=0) %}",
    ];
    let loops = [
        ("{% for m in messages %}", "{% endfor %}"),
        ("{% for m in messages[1:] %}", "{% else %}none{% endfor %}"),
        ("{% for m in messages[::-1] %}", "{% endfor %}"),
        ("{% for m in messages[:1] + messages[:1] %}", "{% endfor %}"),
        ("{% for m in messages if m.number != 2 %}", "{% endfor %}"),
        ("{% for i in range(messages|length) %}{% set m = messages[i] %}", "{% endfor %}"),
        ("{% set all %}{% for m in messages %}", "{% endfor %}{% endset %}<{{ all }}>"),
    ];
    let bodies = [
        "",
        "{{ loop.last }}{{ loop.first }}{{ loop.cycle(1, 2) }}",
        "{{ loop.nextitem.content if loop.nextitem }}{{ loop.previtem.number if loop.previtem }}",
        "{{ loop.length if m.number == 2 }}",
        "{{ loop.revindex }}",
        "{{ loop.revindex0 }}",
        "{{ loop|length }}",
        "{{ messages|length if m.number > 1 }}",
        "{{ messages[-1].number }}",
        "{{ messages[loop.index0 - 1].number }}",
        "{{ messages[loop.index0 + 3] is defined }}",
        "{{ messages[m.number + 2].content if m.number < 2 }}",
        "{% set all = messages %}{{ all[3] is defined }}",
        "{% for other in messages %}{{ other.number }}{% endfor %}",
        "{{ n|list if n is iterable and loop.first }}{{ n if n is number }}",
        "{% if m.number == 3 %}{% set n = 0 %}{% endif %}{{ n == 5 }}",
        "{{ size() }}",
        "{{ ns.v }}{% set ns.v = ns.v + 1 %}",
        "{% set ns.text = (ns.text or '') + m.content %}",
        "{% set ns.state = ns.state or loop %}{{ ns.state.index }}",
        "{% set ns.g = [1]|select if loop.first else ns.g %}{{ ns.g|list if loop.last }}",
        "{% macro own() %}{{ m.number }}{% endmacro %}{% set ns.f = own %}",
        "{% set inner = namespace(v=m.number) %}{{ inner.v }}",
        "{% if m.number == 3 %}{% break %}{% endif %}",
        "{% if m.number != 4 %}{% continue %}{% endif %}",
        "{% generation %}{{ m.content }}{% endgeneration %}",
        "{{ raise_exception('odd') if loop.last and m.number == 2 }}",
    ];
    let size = "{% macro size() %}{{ messages|length }}{% endmacro %}";
    let closing = "{{ ns.v }}{{ ns.text }}{{ ns.f() if ns.f }}{{ n|list if n is iterable }}";
    let texts = texts();
    for opening in openings {
        for ((start, end), body) in loops.iter().flat_map(|it| bodies.map(|body| (it, body))) {
            let source = format!("{size}{opening}{start}{{{{ m.content }}}};{body}{end}{closing}");
            let (program, messages) = (compile(&source).unwrap(), messages(&texts));
            let mut recording = Recording::default();
            let whole = rendered(&program, &messages, Reuse::Record(&mut recording));
            assert_eq!(whole, rendered(&program, &messages, Reuse::Nothing), "{source}");
            for len in (1..=NUM_MESSAGES).filter(|_| whole.is_ok()) {
                let replayed = rendered(&program, &messages[..len], Reuse::Replay(&recording));
                let run = rendered(&program, &messages[..len], Reuse::Nothing);
                assert_eq!(replayed, run, "{len} messages with {source}");
            }
        }
    }
}

/// The recording's text is changed to capitals, which shows what is copied from it.
#[test]
fn only_the_last_pass_of_a_usual_template_is_run_again() {
    let source = "{% set ns = namespace(n=0) %}{% for m in messages %}{{ m.content }}\
        {% set ns.n = ns.n + 1 %}{{ ', ' if not loop.last and messages[loop.index0 + 1] }}\
        {% endfor %} of {{ ns.n }}";
    let (program, texts) = (compile(source).unwrap(), texts());
    let (messages, mut recording) = (messages(&texts), Recording::default());
    let (whole, _) = rendered(&program, &messages, Reuse::Record(&mut recording)).unwrap();
    recording.output = Tracked::default();
    recording.output.push_str(&whole.as_str().to_uppercase());
    let (text, _) = rendered(&program, &messages[..3], Reuse::Replay(&recording)).unwrap();
    assert_eq!(text.as_str(), "TEXT 0, TEXT 1, text 2 of 3");
}
