"""Prints the kernel IR as it is, with what the host must work out for a launch."""

from __future__ import annotations

from collections.abc import Iterator

from tilefuse.codegen import kernel_ir as ir
from tilefuse.codegen.rewrite import map_bodies
from tilefuse.fusion.index.expr import Expr


def _text(node: ir.Argument | ir.Special) -> str:
    match node:
        case Expr():
            return repr(node)
        case ir.Special():
            return node.value
        case ir.Temp(name) | ir.TensorMap(name):
            return name
        case ir.Literal(number, dtype):
            return f"{dtype.short}({number})"
        case ir.FromIndex(index, dtype):
            return f"{dtype.short}({index})"
        case ir.Load(buffer, index):
            return f"{buffer.name}[{index}]"
        case ir.Ref(buffer, index):
            return f"&{buffer.name}[{index}]"
        case ir.Apply(function, args, dtype):
            return f"{function}.{dtype.short}({', '.join(map(_text, args))})"
        case ir.Predicated(condition, value, otherwise):
            return f"({_text(value)} if {condition} else {_text(otherwise)})"
        case ir.Descriptor(start, fields, advance):
            return f"descriptor({_text(start)}, {fields:#x}, advance={advance})"


def _buffer(buffer: ir.Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype.short}[{buffer.size or ''}] in {buffer.memory.value}"


def _lines(body: ir.Body) -> Iterator[str]:
    for stmt in body:
        yield from (f"  {line}" for line in _statement(stmt))


def _statement(stmt: ir.Stmt) -> list[str]:
    match stmt:
        case ir.Comment(text):
            return [f"# {text}"]
        case ir.Let(target, value, mutable):
            return [f"{'var' if mutable else 'let'} {target.name} = {_text(value)}"]
        case ir.Assign(target, value):
            return [f"{target.name} = {_text(value)}"]
        case ir.Allocate(buffer):
            return [_buffer(buffer)]
        case ir.Store(buffer, index, value):
            return [f"{buffer.name}[{index}] = {_text(value)}"]
        case ir.Call(instruction, args, result):
            binding = "" if result is None else f"let {result.name} = "
            return [f"{binding}{instruction.name}({', '.join(map(_text, args))})"]
        case ir.For(var, stop, body, unroll, start, step):
            bounds = f"{stop}" if start == 0 and step == 1 else f"{start}, {stop}, {step}"
            return [f"for {var.name} in {'unroll' if unroll else 'range'}({bounds}):", *_lines(body)]
        case ir.If(condition, body, otherwise):
            return [f"if {condition}:", *_lines(body), *(["else:", *_lines(otherwise)] if otherwise else [])]
    return [repr(stmt)]


def print_body(body: ir.Body) -> str:
    return "\n".join(_lines(body))


def headline(stmt: ir.Stmt) -> str:
    """A statement in one line, without the bodies of loops and branches."""
    return _statement(map_bodies(stmt, lambda _: ()))[0].removesuffix(":")


def _parameter(parameter: ir.Parameter, kernel: ir.Kernel) -> str:
    match parameter:
        case ir.Buffer():
            return _buffer(parameter)
        case ir.Temp(name, dtype):
            return f"{name}: {dtype.short}"
        case ir.TensorMap(name, buffer, offset, shape, strides, box, swizzle, im2col):
            layout = f"shape={list(shape)}, strides={list(strides)}, box={list(box)}, swizzle={swizzle}"
            return f"{name}: tensor_map(&{buffer.name}[{offset}], {layout}{f', {im2col}' * bool(im2col)})"
    value = f" = {kernel.derived[parameter]}" if parameter in kernel.derived else ""
    return f"{parameter.name}: i{kernel.index_bits}{value}"


def print_kernel_ir(kernel: ir.Kernel) -> str:
    launch = (
        f"blocks={kernel.blocks}, threads={kernel.threads}, cluster={kernel.cluster}, "
        f"smem_bytes={kernel.smem_bytes}"
    )
    lines = [f"kernel {kernel.name} for {kernel.arch}", f"  launch {launch}"]
    lines += [f"  parameter {_parameter(parameter, kernel)}" for parameter in kernel.parameters]
    lines += [f"  {_buffer(buffer)} at byte {offset}" for buffer, offset in kernel.shared.items()]
    return "\n".join([*lines, *_lines(kernel.body), ""])
