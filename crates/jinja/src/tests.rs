//! Origins and limits. The Python tests compare the text with Jinja2's.

use jiff::civil::date;
use serde_json::json;

use crate::origin::{ChatPlace, Part};
use crate::{Budget, FaultKind, Outcome, Reuse, Value, compile, render};

/// Renders with `x` as a message's text, which comes out between brackets.
fn marked(source: &str) -> Outcome<String> {
    let (program, x) = (compile(source)?, json!(" a\"b, é "));
    let content = ChatPlace::default().with_part(Part::Content);
    let variable = |_, name: &str| (name == "x").then(|| Value::from_json(&x, content)).transpose();
    let budget = &Budget::for_input(100, 2);
    let text = render(&program, variable, date(2025, 1, 1), budget, 0, Reuse::Nothing)?;
    let piece = |run: &crate::origin::Run| match &text.as_str()[run.range()] {
        piece if run.origin.source.is_data() => format!("[{piece}]"),
        piece => piece.into(),
    };
    Ok(text.runs().iter().map(piece).collect())
}

#[test]
fn origins_survive_every_operation_on_text() {
    for (source, expected) in [
        ("{{ ('<' + x + '>')[2:] }}", "[a\"b, é ]>"),
        ("{{ ('<' ~ x)|trim|upper }}", "<[ A\"B, É]"),
        ("{{ x.split(',')|join(';') }}", "[ a\"b];[ é ]"),
        ("{{ x|replace(',', '--') }}", "[ a\"b-- é ]"),
        ("{{ '<_>'|replace('_', x) }}", "<[ a\"b, é ]>"),
        ("{{ {'k': x}|tojson }}", "{\"k\": \"[ a\\\"b, é ]\"}"),
        ("{{ '%s!' % x }}{{ '{}?'.format(x[-2]) }}", "[ a\"b, é ]![é]?"),
        ("{{ '<' + x + '>' }}{{ 1 + x|length - 2 }}{{ [1] + [2] }}", "<[ a\"b, é ]>7[1, 2]"),
        ("{{ '<' + x + '>'|safe + '>' }}", "&lt;[ a&#34;b, é ]>&gt;"),
        ("{{ x|e }}", "[ a&#34;b, é ]"),
        ("{% set y %}<{{ x[1] }}>{% endset %}{{ y * 2 }}", "<[a]><[a]>"),
        ("{{ ' a\"b, é ' if x }}", " a\"b, é "),
    ] {
        assert_eq!(marked(source).unwrap(), expected, "{source}");
    }
}

/// These run on a test thread, whose stack is 2 MiB.
#[test]
fn runaway_templates_meet_a_limit() {
    let repeated = |start: &str, step: &str| {
        format!(
            "{{% set ns = namespace(v={start}) %}}{{% for i in range(9999) %}}\
             {{% set ns.v = {step} %}}{{% endfor %}}{{{{ ns.v }}}}"
        )
    };
    let sources = [
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}".into(),
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}".into(),
        "{% macro m() %}{% for i in [1] %}{{ [m()|trim] }}{% endfor %}{% endmacro %}{{ m() }}"
            .into(),
        "{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(60) }}".into(),
        "{{ range(10 ** 12)|list }}".into(),
        "{{ x * 10 ** 18 }}".into(),
        "{{ [x] * 10 ** 18 }}".into(),
        "{{ 9 ** 9999 }}".into(),
        "{{ x|center(10 ** 18) }}".into(),
        "{{ x|indent(10 ** 18) }}".into(),
        "{{ [[1]]|tojson(indent=10 ** 18) }}".into(),
        "{{ (x * 9999)|replace('', x * 9999) }}".into(),
        "{{ range(99999)|unique|list }}".into(),
        repeated("x", "ns.v + ns.v"),
        repeated("[x]", "ns.v + ns.v"),
        repeated("x", "[ns.v]"),
        repeated("x", "[ns.v, ns.v]"),
        repeated("x", "ns.v|tojson"),
        repeated("2", "ns.v * ns.v"),
        format!("{{{{ x{} }}}}", " + x".repeat(1900)),
        format!("{{{{ x{} }}}}", "|trim".repeat(50_000)),
        format!("{{% if x %}}{}{{% endif %}}", "{% elif x %}".repeat(50_000)),
        "x".repeat((1 << 20) + 1),
    ];
    for source in sources {
        let kind = marked(&source).map(drop).map_err(|fault| fault.kind());
        assert_eq!(kind, Err(FaultKind::Limit), "{source:.120}");
    }
}

#[test]
fn deep_nesting_is_a_fault_and_no_crash() {
    let in_print = [("(", ")"), ("[", "]"), ("not ", ""), ("-", ""), ("x if x else ", "")];
    for (open, close) in in_print {
        let source = format!("{{{{ {}x{} }}}}", open.repeat(900), close.repeat(900));
        assert!(marked(&source).is_err(), "{open}");
    }
    for (open, close) in [("{% if x %}", "{% endif %}"), ("{% for a in x %}", "{% endfor %}")] {
        assert!(marked(&(open.repeat(9000) + &close.repeat(9000))).is_err(), "{open}");
    }
}

#[test]
fn the_longest_chain_of_branches_fits_the_stack() {
    let source = format!("{{% if 0 %}}{}{{% else %}}end{{% endif %}}", "{% elif 0 %}".repeat(199));
    assert_eq!(marked(&source).unwrap(), "end");
}

#[test]
fn a_fault_names_the_innermost_line() {
    let fault = marked("{% if x %}\n{% for a in x %}\n{{ a.b.c }}{% endfor %}{% endif %}");
    let message = "cannot take `c` of an undefined value (template line 3)";
    assert_eq!(fault.unwrap_err().to_string(), message);
}
