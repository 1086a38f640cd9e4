"""Parses text into a tree for each statement, within limits that are checked before lark sees anything."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

from tilefuse.fusion.errors import DefinitionError, Location

if TYPE_CHECKING:
    from lark import Lark, Token, Tree

Node: TypeAlias = "Tree[Token]"

VERSION = 1
MAX_CHARACTERS = 1 << 20
MAX_NESTING = 64  # of brackets and of operators; it keeps every walk far from Python's recursion limit

GRAMMAR = r"""
?start: "version" NUMBER                                -> version
      | "params" keyword ("," keyword)* ","?            -> params
      | "input" NAME ":" NAME [shape] ("," keyword)*    -> input
      | "output" expression ("," expression)*           -> output
      | (target | several) "=" expression               -> assignment

shape: "[" (extent ("," extent)* ","?)? "]"
?extent: NAME -> name
       | NUMBER -> number

?target: word | "(" several ")"
several: target ("," target)+ ","? | target ","
!word: NAME | "version" | "params" | "input" | "output"

?expression: sum | sum COMPARE sum -> binary
?sum: product | sum (PLUS | MINUS) product -> binary
?product: signed | product TIMES signed -> binary
?signed: power | "-" signed -> negative
?power: postfix | postfix POWER signed -> binary
?postfix: atom
        | postfix "[" (item | items) "]"                -> index
        | postfix "." NAME                              -> attribute
?atom: NAME                                             -> name
     | NUMBER                                           -> number
     | STRING                                           -> string
     | "..."                                            -> ellipsis
     | NAME "(" (argument ("," argument)* ","?)? ")"    -> call
     | "(" (item | items | nothing) ")"
     | "[" (item ("," item)* ","?)? "]"                 -> list

?argument: item | keyword
keyword: NAME "=" item
?item: expression | slice
items: item ("," item)+ ","? | item ","
nothing: -> items
slice: [expression] ":" [expression] [":" [expression]]

NAME: /[^\W\d]\w*/
NUMBER: /([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?/
STRING: /"(\\.|[^"\\\n])*"|'[^'\\\n]*'/
COMPARE: /[<>]=?|[=!]=/
PLUS: "+"
MINUS: "-"
TIMES: /\*(?!\*)|\/\/?|%|@/
POWER: "**"

%ignore /[\s\ufeff]+/
%ignore /#[^\n]*/
"""

# What decides where a statement ends. A string that is never closed runs to the end of its line.
_LANDMARK = re.compile(r"""#[^\n]*|"(?:\\.|[^"\\\n])*"?|'[^'\n]*'?|[()\[\]\n]""")
_BLANK = r"(?:[\s\ufeff]|#[^\n]*+)*+"
_VERSION = re.compile(_BLANK + r"version[^\S\n]+([0-9]+)\b")
_CLOSING = {"(": ")", "[": "]"}

_TERMINALS = {"NAME": "a name", "NUMBER": "a number", "STRING": "a string", "$END": "the end of the line"}
_TERMINALS |= {"LPAR": "'('", "RPAR": "')'", "LSQB": "'['", "RSQB": "']'"}
_TERMINALS |= {"COMMA": "','", "COLON": "':'", "EQUAL": "'='", "PLUS": "an operator"}
_ADVICE = {
    '"': "Close the string on the same line.",
    "'": "Close the string on the same line, and use double quotes if it holds a backslash.",
    ";": "A statement ends with its line.",
    "\\": "A statement goes on over several lines only inside brackets.",
    "&": "Use logical_and or bitwise_and.",
    "|": "Use logical_or or bitwise_or.",
    "~": "Use logical_not or bitwise_not.",
    "^": "Use ** for a power, or bitwise_xor.",
    "//": "A comment starts with #.",
    "?": "Give a symbolic size a name, as in f16[M, K].",
    "\u2212": "Use the ASCII sign -.",
    **dict.fromkeys("\u201c\u201d\u2018\u2019\u201e", 'Use straight quotes: "...".'),
}
_ARITHMETIC = ("+", "-", "*", "/", "//", "%", "**")
# What Python or C would take. The advice is given if the unexpected sign is part of the match.
_HABITS = (
    (r"^\s*\w+\s*[-+*/%@]+=", "Write it out, as in y = y + 1."),
    (r"^\s*\w+\s*:[^=]*=", "Only an input states its type. Write y = ..., with cast(x, f32) for another."),
    (r"^\s*output\s+\w+\s*=", "Write y = ... on one line, and `output y` on the next."),
    (r"<<|>>", "Use bitwise_left_shift or bitwise_right_shift."),
    (r"\b(and|or|not)\b", "Use logical_and, logical_or or logical_not."),
    (r"\bif\b", "Use where(condition, a, b)."),
    (r"\b[0-9][0-9.]*j\b", "Write an imaginary number as complex(0, 2)."),
    (r"\b[0-9]+(x[0-9]+){2,}", "Write a tuple, as in (128, 256, 64)."),
)
_STATEMENTS = "A line is `input x: f16[M, K]`, `y = relu(x)`, `output y`, `params stages=3` or a # comment."
_SHOWN_COLUMNS = 100


@dataclass(frozen=True)
class Place(Location):
    """A position in a text, with its line's content."""

    column: int
    text: str

    def __str__(self) -> str:
        return f"{super().__str__()}:{self.column}"

    def error(self, message: str) -> DefinitionError:
        """An error that shows the line, and points into it."""
        start = max(0, self.column - _SHOWN_COLUMNS // 2) if len(self.text) > _SHOWN_COLUMNS else 0
        shown = "".join(c if c.isprintable() else " " for c in self.text[start : start + _SHOWN_COLUMNS])
        return DefinitionError(f"{message}\n    {shown}\n    {' ' * (self.column - 1 - start)}^", self)


@cache
def _parser() -> Lark:
    import lark  # late, because most programs never parse

    return lark.Lark(GRAMMAR, parser="lalr", propagate_positions=True, maybe_placeholders=True)


class Document:
    def __init__(self, text: str, file: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise Place(file, 1, 1, text[:_SHOWN_COLUMNS].partition("\n")[0]).error(
                f"The text has more than {MAX_CHARACTERS:,} characters, which is the limit. Split the fusion."
            )
        self._file = file
        self._text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self._lines = self._text.split("\n")
        self._first_line = 1  # of the statement that is being read

    def place(self, node: Node | Token) -> Place:
        """Where a part of the current statement starts."""
        start = getattr(node, "meta", node)
        return self._place(self._first_line + getattr(start, "line", 1) - 1, getattr(start, "column", 1))

    @property
    def end(self) -> Place:
        return self._at(len(self._text.rstrip()))

    def _place(self, line: int, column: int) -> Place:
        return Place(self._file, line, column, self._lines[line - 1])

    def _at(self, offset: int) -> Place:
        return self._place(self._text.count("\n", 0, offset) + 1, offset - self._text.rfind("\n", 0, offset))

    def statements(self) -> Iterator[Node]:
        # The version comes before all else, because a later format may have another syntax.
        if (stated := _VERSION.match(self._text)) and stated[1] != str(VERSION):
            raise self._at(stated.start(1)).error(
                f"The text has format version {stated[1][:20]}, and this tilefuse reads version {VERSION}. "
                "Upgrade tilefuse, or correct the number."
            )
        for line, text in list(self._split()):
            if not re.fullmatch(_BLANK, text):
                self._first_line = line
                yield self._shallow(self._parse(text))

    def _split(self) -> Iterator[tuple[int, str]]:
        """Yields each statement with its first line. One ends at the first line break outside brackets."""
        text, start, line = self._text + "\n", 0, 1
        opened: list[int] = []
        for mark in _LANDMARK.finditer(text):
            sign, offset = mark[0], mark.start()
            if sign in _CLOSING:
                opened.append(offset)
                if len(opened) > MAX_NESTING:
                    raise _too_deep(self._at(offset))
            elif sign in _CLOSING.values():
                if not opened:
                    raise self._at(offset).error(f"'{sign}' closes nothing. Remove it.")
                if sign != (wanted := _CLOSING[text[opened.pop()]]):
                    raise self._at(offset).error(f"'{sign}' does not match its bracket. Write '{wanted}'.")
            elif sign == "\n" and not opened:
                yield line, text[start:offset]
                start, line = offset + 1, line + text.count("\n", start, offset + 1)
        if opened:
            sign = text[opened[-1]]
            raise self._at(opened[-1]).error(f"'{sign}' is never closed. Add '{_CLOSING[sign]}'.")

    def _parse(self, text: str) -> Node:
        from lark import UnexpectedCharacters, UnexpectedToken

        try:
            return _parser().parse(text)
        except UnexpectedCharacters as error:
            line, column, found, expected = error.line, error.column, error.char, set(error.allowed or ())
        except UnexpectedToken as error:
            token, expected = error.token, set(error.accepts or error.expected)
            line, column, found = error.line, error.column, str(token)
            if token.type == "$END":
                line, column = token.end_line or 1, token.end_column or 1
        place = self._place(self._first_line + line - 1, column)
        what = repr(found[:40]) if found else "end of the line"
        raise place.error(f"Unexpected {what}. {_advice(text, found, expected)}")

    def _shallow(self, tree: Node) -> Node:
        """A chain such as `a + b + c + ...` is deep without any brackets."""
        level = [tree]
        for _ in range(2 * MAX_NESTING):  # a bracket may take two levels, as in `f(key=...)`
            level = [child for node in level for child in node.children if hasattr(child, "children")]  # type: ignore[misc]
        if level:
            raise _too_deep(self.place(level[0]))
        return tree


def _too_deep(place: Place) -> DefinitionError:
    return place.error(
        f"The expression is nested deeper than the limit of {MAX_NESTING}. Give its parts names of their own."
    )


def _advice(statement: str, found: str, expected: set[str]) -> str:
    is_input = re.match(r"\s*input\b(?!\s*=)", statement)
    if is_input and found in _ARITHMETIC and re.search(rf"\[[^]]*\w\s*{re.escape(found)}", statement):
        return "An input's size is one name or number. Give this one a name of its own, as in f32[M, BLOCKS]."
    if found in _ADVICE:
        return _ADVICE[found]
    if is_input:
        return "An input is `input x: f16[M, K]`, with a name or a number for each size, or `input s: f32`."
    for pattern, advice in _HABITS:
        if any(found in match[0] for match in re.finditer(pattern, statement) if found):
            return advice
    if found == "(" and re.search(r"\.\s*[^\W\d]\w*\s*\(", statement):
        return "Call an op by its name alone, as in relu(x)."
    if "=" not in statement and not re.match(r"\s*output\b", statement):
        return _STATEMENTS
    choices = [text for name, text in _TERMINALS.items() if name in expected]
    return f"Expected {' or '.join(choices)}." if choices else _STATEMENTS
