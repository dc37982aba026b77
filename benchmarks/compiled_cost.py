"""What one device does in a compiled program, read from the text of its optimised HLO.

A kernel is taken to read each operand once, or only the part that it slices out, and to write each result once.
That ignores the caches, so the bytes are for comparing two programs, and are not a measurement.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

COLLECTIVES = "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"
_MOVE_NOTHING = "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "partition-id"
_READ_A_PART = "slice", "dynamic-slice", "gather"
_READ_ON_DEMAND = "bitcast", "convert"  # Inside a fusion, they touch only the elements that their users ask for.
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")


class Kernel(NamedTuple):
    """The figures are totals over its runs in one call of the program. A loop of unknown length counts once."""

    operation: str
    is_in_loop: bool
    flops: int  # Of matrix products.
    bytes_read: int
    bytes_written: int
    description: str

    @property
    def is_collective(self) -> bool:
        return self.operation in COLLECTIVES


class _Instruction(NamedTuple):
    result: str  # Its type, as in f32[13,256]{1,0}.
    operation: str
    operands: list["_Instruction"]
    attributes: str


def kernels(text: str) -> list[Kernel]:
    computations = _computations(text)

    def called(instruction: _Instruction, *keys: str) -> list[list[_Instruction]]:
        lists = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{.*?\}}|\S+)", instruction.attributes)
        return [computations[name] for name in re.findall(r"%([\w.-]+)", " ".join(lists))]

    def fused_in(instruction: _Instruction) -> list[_Instruction]:
        inner = [part for parts in called(instruction, "calls") for part in parts]
        return inner + [deeper for part in inner for deeper in fused_in(part)]

    def kernel(instruction: _Instruction, runs: int, is_in_loop: bool) -> Kernel:
        operation = instruction.operation.removesuffix("-start")
        flops = sum(map(_flops, [instruction, *fused_in(instruction)]))
        read = sum(_bytes(operand.result) for operand in instruction.operands)
        if operation == "fusion":
            [inner] = called(instruction, "calls")
            read = sum(_bytes_read(part, inner) for part in inner if part.operation == "parameter")
        written = read if operation == "all-reduce" else _bytes(instruction.result)
        description = f"{' '.join(operand.result for operand in instruction.operands)} -> {instruction.result}"
        return Kernel(operation, is_in_loop, runs * flops, runs * read, runs * written, description)

    def walk(computation: list[_Instruction], runs: int, is_in_loop: bool) -> Iterator[Kernel]:
        for instruction in computation:
            operation = instruction.operation
            if operation == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', instruction.attributes)
                for part in called(instruction, "body", "condition"):
                    yield from walk(part, runs * (int(trips[1]) if trips else 1), True)
            elif operation in ("call", "conditional", "async-start"):
                for part in called(instruction, "to_apply", "calls", r"\w+_computations?"):
                    yield from walk(part, runs, is_in_loop)
            elif operation not in _MOVE_NOTHING and not operation.endswith("-done"):
                yield kernel(instruction, runs, is_in_loop)

    return list(walk(computations["ENTRY"], 1, False))


def _computations(text: str) -> dict[str, list[_Instruction]]:
    computations = {}
    for header, body in re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
        by_name: dict[str, _Instruction] = {}
        for match in filter(None, map(_INSTRUCTION.match, body.splitlines())):
            name, result, operation, operands, attributes = match.groups("")
            inputs = [by_name[operand] for operand in re.findall(r"%([\w.-]+)", operands)]
            by_name[name] = _Instruction(result, operation, inputs, attributes)
        computations[header.lstrip("%")] = list(by_name.values())
    return computations


def _bytes_read(array: _Instruction, fusion: list[_Instruction]) -> int:
    """Of one of a fusion's parameters."""
    read = 0
    for user in fusion:
        if user.operands and user.operands[0] is array and user.operation in _READ_A_PART:
            read += _bytes(user.result)
        elif any(operand is array for operand in user.operands):
            share = _bytes_read(user, fusion) / _bytes(user.result) if user.operation in _READ_ON_DEMAND else 1
            read += round(share * _bytes(array.result))
    return min(read or _bytes(array.result), _bytes(array.result))


def _flops(instruction: _Instruction) -> int:
    """Of a dot, or of a call to cuBLAS."""
    summed = re.search(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', instruction.attributes)
    if summed is None:
        return 0
    left = _shape(instruction.operands[0].result)
    return 2 * math.prod(_shape(instruction.result)) * math.prod(left[axis] for axis in _numbers(summed[1]))


def _bytes(types: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", types)
    return sum(math.prod(_numbers(sizes)) * int(bits or 8) // 8 for bits, sizes in arrays)


def _shape(types: str) -> list[int]:
    """Of the first array."""
    return _numbers(types[types.index("[") : types.index("]")])


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
