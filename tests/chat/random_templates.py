"""Seeded random Jinja, for comparing two evaluators where nobody thought to look."""

import random

VARIABLES = {
    "s": " Ab <c>\n'é' ü-x ",
    "e": "",
    "n": 3,
    "f": -2.5,
    "z": None,
    "xs": [3, 1, 2, 1],
    "ws": ["b", "A", "a b"],
    "d": {"b": 1, "a": [True, None], "items": "own", "k": {"x": 'q"'}},
    "ds": [{"k": "b", "v": 2}, {"k": "A", "v": 0}, {"k": "b"}],
}


def words(text):
    return text.split()


ATOMS = [
    *VARIABLES,
    *VARIABLES,
    *words("u 0 1 2 -1 1.5 1e3 true False none 'a' 'k' 'b' '' '12' '%s' '{}<' [] {} () [u]"),
    *["' '", "(s|safe)", "(1, 'a')", "range(3)", "d.keys()", "(xs|select)"],
]
OPERATORS = [*words("+ - * / // % ** ~ == != < <= > >= and or in"), "not in"]
FILTERS = words("""abs attr batch capitalize center count d default dictsort e first float format
    groupby indent int items join last length list lower map max min reject rejectattr replace
    reverse round safe select selectattr sort string sum title tojson trim unique upper""")
TESTS = words("""boolean callable defined divisibleby eq escaped even false float ge in integer
    iterable lower lt mapping ne none number odd sameas sequence string true undefined upper""")
METHODS = words("""append capitalize center copy count endswith find format get index isalnum
    isalpha isdigit islower isspace isupper items join keys ljust lower lstrip partition pop
    removeprefix replace rfind rpartition rsplit rstrip split splitlines startswith strip title
    upper values zfill""")
KEYWORDS = words("attribute default reverse indent first sort_keys maxsplit case_sensitive")
ATTRIBUTES = words("a b k v items real x 0 1 pop")
SPACES = ["", "", " ", "\n", "  \n ", "\t", "\r\n", "\n\n", "\xa0", "\x0c", "x", "\n x", "x "]


class Generator(random.Random):
    def expression(self, depth=2):
        if depth == 0:
            return self.choice(ATOMS)

        def inner():
            text = self.expression(self.randrange(depth))
            return f"({text})" if self.random() < 0.4 else text

        def arguments():
            given = [self.expression(0) for _ in range(self.choice([0, 0, 0, 1, 1, 2]))]
            if self.random() < 0.15:
                given.insert(self.randrange(len(given) + 1), repr(self.choice(FILTERS + TESTS)))
            if self.random() < 0.15:
                given.append(f"{self.choice(KEYWORDS)}={self.expression(0)}")
            return f"({', '.join(given)})"

        def bound():
            return self.choice(["", "", "1", "-1", "2", "-7", "n", "z"])

        forms = [
            lambda: f"{inner()} {self.choice(OPERATORS)} {inner()}",
            lambda: f"{inner()} {self.choice(OPERATORS)} {inner()}",
            lambda: f"{inner()}|{self.choice(FILTERS)}",
            lambda: f"{inner()}|{self.choice(FILTERS)}{arguments()}",
            lambda: f"{inner()}|{self.choice(FILTERS)}{arguments()}|list",
            lambda: f"{inner()}.{self.choice(METHODS)}{arguments()}",
            lambda: f"({inner()} is {self.choice(['', 'not '])}{self.choice(TESTS)})",
            lambda: f"({inner()} is {self.choice(TESTS)} {self.expression(0)})",
            lambda: f"{inner()}.{self.choice(ATTRIBUTES)}",
            lambda: f"{inner()}[{inner()}]",
            lambda: f"{inner()}[{bound()}:{bound()}:{bound()}]",
            lambda: f"{self.choice(['not ', '-'])}{inner()}",
            lambda: f"{inner()} if {inner()}{self.choice(['', f' else {inner()}'])}",
            lambda: f"[{inner()}, {inner()}]",
            lambda: f"{{ {inner()}: {inner()} }}",
        ]
        return self.choice(forms)()

    def statements(self, depth=3, in_loop=False):
        return "".join(self.statement(depth, in_loop) for _ in range(self.randint(1, 3)))

    def statement(self, depth, in_loop):
        def tag(text, signs="%%"):
            left, right = self.choice(["", "", "-", "+"]), self.choice(["", "", "-"])
            return f"{self.choice(SPACES)}{{{signs[0]}{left} {text} {right}{signs[1]}}}"

        def block(opening, name, in_loop=False, otherwise=False):
            body = self.statements(depth - 1, in_loop)
            if otherwise and self.random() < 0.4:
                body += tag("else") + self.statements(depth - 1, in_loop and name == "if")
            return tag(opening) + body + tag(f"end{name}")

        name = self.choice("abn")
        values = ["a", "b", "n", "1", "2", "a ~ b", "ns.v", "ns.v ~ 'x'", "xs|first"]
        value = self.choice(values + ["loop.index", "loop.last"] * in_loop)
        source = self.choice(["xs", "xs", "ws", "[]", "g", "xs if not ns.v", f"xs if {name} != 1"])
        forms = [
            lambda: tag(value, "{}"),
            lambda: tag(value, "{}"),
            lambda: tag(f"set {name} = {value}"),
            lambda: tag(f"set ns.v = {value}"),
            lambda: tag("note", "##"),
            lambda: tag(self.choice(["break", "continue"])) if in_loop else self.choice(SPACES),
        ]
        blocks = [
            lambda: block(f"if {value}", "if", in_loop, otherwise=True),
            lambda: block(f"for {name} in {source}", "for", True, otherwise=True),
            lambda: block(f"for {name} in {source}", "for", True, otherwise=True),
            lambda: block(f"set {name}", "set"),
            lambda: block(f"with {name} = {value}", "with", in_loop),
            lambda: block("filter upper", "filter"),
            lambda: block("generation", "generation"),
            lambda: block(f"macro m({name}={value})", "macro") + tag("m() ~ m(7)", "{}"),
            lambda: tag("raw") + self.choice(SPACES) + "{{" + tag("endraw"),
        ]
        return self.choice(forms + blocks * (depth > 0))()


def expressions(seed, count):
    generator = Generator(seed)
    return [f"{{{{ {generator.expression(generator.randint(1, 3))} }}}}" for _ in range(count)]


def programs(seed, count):
    generator = Generator(seed)
    opening = "{% set ns = namespace(v='') %}{% set g = xs|select %}{{ '' }}"
    return [opening + generator.statements() + generator.choice(SPACES) for _ in range(count)]
