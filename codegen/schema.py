"""Parses ops.yaml into frozen dataclasses, and refuses what the templates can't honour."""

from __future__ import annotations

import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import yaml


class SchemaError(Exception):
    """A fault in ops.yaml, as ``path:line: message``."""


@dataclass(frozen=True)
class AttrType:
    cpp: str
    python: str
    literal: str
    # What Paddle's custom-op layer carries it as.
    carrier: str
    # Its name in glue/op.h.
    tag: str


ATTR_TYPES = {
    "bool": AttrType("bool", "bool", "true|false", "bool", "kBool"),
    "int64_t": AttrType("int64_t", "int", r"-?\d+", "int64_t", "kInt"),
    # Custom ops have no double before Paddle 3.1, and a float would round float64 training.
    "double": AttrType("double", "float", r"-?\d+(\.\d*)?(e-?\d+)?", "std::string", "kDouble"),
    "int64_t[]": AttrType(
        "std::vector<int64_t>", "Sequence[int]", r"\{\}", "std::vector<int64_t>", "kInts"
    ),
}


# Only Paddle's own generators use these. A custom op has no traits.
TRAITS = "pir::SideEffectTrait", "paddle::dialect::ForwardOnlyTrait"


@dataclass(frozen=True)
class Input:
    name: str
    is_list: bool
    optional: bool
    trans_dtype: bool


@dataclass(frozen=True)
class Attr:
    name: str
    type: AttrType
    default: str | None


@dataclass(frozen=True)
class Output:
    name: str
    source: Input


@dataclass(frozen=True)
class Op:
    name: str
    inputs: tuple[Input, ...]
    attrs: tuple[Attr, ...]
    outputs: tuple[Output, ...]
    infer_meta: str
    kernel: str
    data_type: Input | None
    # For an op that only saved programs call: the folder of its released format.
    released: str = ""
    # Counts the forms that its name has had. Saved programs know each by its registered name.
    version: int = 1

    @property
    def cpp_name(self) -> str:
        return self.released.title() + self.kernel.title().replace("_", "")

    @property
    def registered_name(self) -> str:
        # Registered names share one table with Paddle's own.
        return f"paddle_ext_{self.kernel}" + f"_v{self.version}" * (self.version > 1)


@dataclass(frozen=True)
class _Node:
    """A YAML node that can blame its own line."""

    path: Path
    node: yaml.Node

    def fail(self, message: str) -> NoReturn:
        raise SchemaError(f"{self.path}:{self.node.start_mark.line + 1}: {message}")

    def fields(self, required: set[str], allowed: set[str]) -> dict[str, _Node]:
        if not isinstance(self.node, yaml.MappingNode):
            self.fail(f"expected a mapping with the keys {sorted(required | allowed)}")
        inherited: dict[str, _Node] = {}
        own: dict[str, _Node] = {}
        for key, value in self.node.value:
            if key.value == "<<":
                inherited = _Node(self.path, value).fields(required, allowed)
            elif key.value not in required | allowed:
                _Node(self.path, key).fail(f"unknown key {key.value!r}")
            elif key.value in own:
                _Node(self.path, key).fail(f"the key {key.value!r} is given twice")
            else:
                own[key.value] = _Node(self.path, value)
        for missing in sorted(required - own.keys() - inherited.keys()):
            self.fail(f"the key {missing!r} is missing")
        return inherited | own

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            self.fail("expected text")
        return str(self.node.value)

    def name(self) -> str:
        if not self.text().isidentifier():
            self.fail(f"{self.text()!r} is not a name")
        return self.text()

    def items(self, pattern: str, example: str, *, bracketed: bool = False) -> list[re.Match[str]]:
        text = self.text()
        if bracketed and not (text.startswith("(") and text.endswith(")")):
            self.fail("expected a list in round brackets")
        return [
            re.fullmatch(pattern, item.strip())
            or self.fail(f"can't read {item.strip()!r}; expected something like {example!r}")
            for item in (text[1:-1] if bracketed else text).split(",")
        ]


def _names(node: _Node | None, known: set[str]) -> set[str]:
    if node is None:
        return set()
    names = {match[0] for match in node.items(r"\w+", "param")}
    for name in sorted(names - known):
        node.fail(f"{name!r} is not one of {sorted(known)}")
    return names


def _arguments(node: _Node) -> tuple[dict[str, bool], list[Attr]]:
    """Returns whether each tensor is a list, and the attributes."""
    tensors: dict[str, bool] = {}
    attrs: list[Attr] = []
    pattern = r"(\S+)\s+([A-Za-z]\w*)(?:\s*=\s*(\S+))?"
    for match in node.items(pattern, "Tensor[] param", bracketed=True):
        kind, name, default = match.groups()
        if keyword.iskeyword(name) or name in tensors or any(a.name == name for a in attrs):
            node.fail(f"the name {name!r} is taken")
        if kind in ("Tensor", "Tensor[]"):
            if attrs or default:
                node.fail(f"the tensor {name!r} must come before the attributes, with no default")
            tensors[name] = kind == "Tensor[]"
        elif kind not in ATTR_TYPES:
            node.fail(f"{name!r} has the unknown type {kind!r}; known are {sorted(ATTR_TYPES)}")
        elif default and not re.fullmatch(ATTR_TYPES[kind].literal, default):
            node.fail(f"{default!r} is not a default that the {kind} {name!r} can have")
        else:
            attrs.append(Attr(name, ATTR_TYPES[kind], default))
    return tensors, attrs


def _output_kinds(node: _Node, tensors: dict[str, bool]) -> dict[str, bool]:
    """Returns whether each output is a list."""
    kinds: dict[str, bool] = {}
    pattern = r"Tensor\((\w+)\)|Tensor\[\]\((\w+)\)\{(\w+)\.size\(\)\}"
    for match in node.items(pattern, "Tensor[](param_out){param.size()}"):
        name = match[1] or match[2]
        if name in kinds or name in tensors:
            node.fail(f"the name {name!r} is taken")
        if match[3] and not tensors.get(match[3]):
            node.fail(f"the length of {name!r} is that of {match[3]!r}, which is no list argument")
        kinds[name] = bool(match[2])
    return kinds


def _outputs(
    node: _Node, inputs: dict[str, Input], kinds: dict[str, bool], optional: set[str]
) -> list[Output]:
    sources: dict[str, Input] = {}
    for match in node.items(r"\((\w+)\s*->\s*(\w+)\)", "(param -> param_out)"):
        source, name = inputs.get(match[1]), match[2]
        if source is None or name not in kinds:
            node.fail(f"{match[0]} must lead from a tensor argument to an output")
        if name in sources or source in sources.values():
            node.fail(f"{match[0]} uses a name a second time")
        if (source.is_list, source.optional) != (kinds[name], name in optional):
            node.fail(f"in {match[0]}, both or neither must be lists, and likewise optional")
        if source.trans_dtype:
            node.fail(f"{source.name!r} is in support_trans_dtype, so a write would go to a copy")
        sources[name] = source
    for name in sorted(kinds.keys() - sources.keys()):
        node.fail(
            f"the output {name!r} is not in place; ops write into tensors that they are given"
        )
    return [Output(name, sources[name]) for name in kinds]


def _op(entry: _Node) -> Op:
    required = {"op", "args", "output", "infer_meta", "kernel", "inplace"}
    fields = entry.fields(required, {"data_transform", "optional", "traits"})
    if "traits" in fields:
        fields["traits"].items("|".join(TRAITS), TRAITS[0])
    kernel = fields["kernel"].fields({"func"}, {"data_type"})
    if "_grad" in f"_{kernel['func'].name()}":
        kernel["func"].fail("Paddle takes any name with '_grad' in it for a backward op")
    tensors, attrs = _arguments(fields["args"])
    kinds = _output_kinds(fields["output"], tensors)
    optional = _names(fields.get("optional"), {*tensors, *kinds})
    cast: set[str] = set()
    if "data_transform" in fields:
        node = fields["data_transform"].fields({"support_trans_dtype"}, set())[
            "support_trans_dtype"
        ]
        cast = _names(node, set(tensors))
        if "data_type" not in kernel:
            node.fail("support_trans_dtype needs kernel.data_type, to know what to cast to")
    inputs = {n: Input(n, is_list, n in optional, n in cast) for n, is_list in tensors.items()}
    data_type = None
    if "data_type" in kernel:
        kernel["data_type"].name()
        (name,) = _names(kernel["data_type"], tensors.keys() - optional)
        data_type = inputs[name]
    return Op(
        name=fields["op"].name(),
        inputs=tuple(inputs.values()),
        attrs=tuple(attrs),
        outputs=tuple(_outputs(fields["inplace"], inputs, kinds, optional)),
        infer_meta=fields["infer_meta"].fields({"func"}, set())["func"].name(),
        kernel=kernel["func"].name(),
        data_type=data_type,
    )


def _entries(path: Path) -> list[_Node]:
    try:
        root = yaml.compose(path.read_text(encoding="utf-8"), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SchemaError(f"{path}:{line}: {error.problem}") from None
    if not isinstance(root, yaml.SequenceNode):
        raise SchemaError(f"{path}:1: expected a list of ops")
    return [_Node(path, node) for node in root.value]


def parse(path: Path, released: Sequence[Path] = ()) -> list[Op]:
    """`released` has the files of earlier formats, oldest first."""
    ops: list[Op] = []
    for file, folder in [*((one, one.parent.name) for one in released), (path, "")]:
        earlier = [op.kernel for op in ops]
        for entry in _entries(file):
            op = _op(entry)
            if any(op.name == one.name or op.kernel == one.kernel for one in ops[len(earlier) :]):
                entry.fail(f"the op {op.name!r} or its kernel {op.kernel!r} is defined twice")
            ops.append(replace(op, released=folder, version=earlier.count(op.kernel) + 1))
    return ops
