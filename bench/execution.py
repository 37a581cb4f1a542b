"""Counts the sm_90 instructions that a thread executes, by following its machine code.

Only integers and predicates are computed, which decide the loops' trips. Whatever depends on the
logits is unknown, and a branch on it skips its block: those hold the paths for rare numbers.
"""

import operator
import re
import struct
from collections import Counter
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

_WORD = 2**32 - 1
_ON_DATA = re.compile(r"F(?!2I)|[DH]|MUFU\.(?!RCP)|I2FP|U?F2F|LD[GS]|SHFL|REDUX")
_NO_RESULT = re.compile(r"ST|BAR|BS|NOP|WARPSYNC|DEPBAR|YIELD|BRA|EXIT")
_JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


class Instruction(NamedTuple):
    guard: str
    name: str  # a uniform instruction has the name of its ordinary twin
    flags: list[str]
    results: list[str]  # registers, the lower half first, and predicates
    sources: list[str]
    on_data: bool


def _upper_half(operand: str) -> str:
    if operand.startswith("c["):
        return f"c[0x0][{int(operand[7:-1], 16) + 4:#x}]"
    return re.sub(r"(?<=R)\d+", lambda number: str(int(number[0]) + 1), operand)


def decode(text: str) -> Instruction:
    guard, _, text = text[1:].partition(" ") if text[0] == "@" else ("PT", "", text)
    opcode, *operands = text.replace(".reuse", "").replace(",", " ").split()
    name, *flags = opcode.removeprefix("U").split(".")
    if _NO_RESULT.match(opcode) or not operands:
        return Instruction(guard, name, flags, [], operands, True)
    name = name.replace("2UR", "2R").replace("2UP", "2P")
    if name in ("P2R", "R2P"):  # predicates that wait in a register
        kind = "UP" if "UPR" in operands else "P"
        bits = [f"{kind}{bit}" if int(operands[-1], 16) >> bit & 1 else "RZ" for bit in range(7)]
        both = ([operands[0]], [*operands[2:], *bits]) if name == "P2R" else (bits, operands[1:2])
        return Instruction(guard, name, flags, *both, False)
    if name == "HFMA2" and operands[1:3] == ["-RZ", "RZ"]:  # a way to load a constant
        word = struct.unpack("I", struct.pack("2e", float(operands[4]), float(operands[3])))[0]
        return Instruction(guard, "IMAD", [], operands[:1], ["RZ", "RZ", hex(word)], False)
    count = 2 if name.endswith(("SHFL", "SETP", "LOP3")) and "P" in operands[0] else 1
    while "P" not in operands[0] and count < len(operands) - 1 and re.match("U?P", operands[count]):
        count += 1  # a carry
    results, sources = operands[:count], operands[count:]
    is_pair = name == "CS2R" or {"64", "WIDE", "F64"} & set(flags)
    words = 4 if "128" in flags else 2 if is_pair else 1
    for word in range(1, words * bool(results and "R" in results[0])):
        results.insert(word, _upper_half(results[word - 1]))
    if "WIDE" in flags or opcode.startswith("IMAD.HI"):
        sources.insert(3, _upper_half(sources[2]))
    elif name == "LDC" and words == 2:
        sources.append(_upper_half(sources[0]))
    return Instruction(guard, name, flags, results, sources, bool(_ON_DATA.match(opcode)))


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)


def _lookup(a: int, b: int, c: int, table: int) -> int:
    terms = [(a, ~a)[~i >> 2 & 1] & (b, ~b)[~i >> 1 & 1] & (c, ~c)[~i & 1] for i in range(8)]
    return reduce(operator.or_, (term for i, term in enumerate(terms) if table >> i & 1), 0) & _WORD


def _compute(name: str, flags: list[str], x: list[int]) -> list[int]:
    """Returns the results. What passes 32 bits goes on to an upper half or a carry."""
    number = int if "U32" in flags else _signed
    match name:
        case "MOV" | "LDC" | "LDL" | "S2R" | "R2R":
            return x
        case "VOTE" | "VOTEU":
            return x[-1:] * 2
        case "P2R":
            return [x[0] & ~x[1] | sum(value << bit for bit, value in enumerate(x[2:]))]
        case "R2P":
            return [x[0] >> bit & 1 for bit in range(7)]
        case "CS2R":
            return [0, 0]
        case "IADD3" | "VIADD":
            total = sum(x)
            return [total, total >> 32 > 0, total >> 33 > 0]
        case "IMAD" if "WIDE" in flags or "HI" in flags:
            total = number(x[0]) * number(x[1]) + (x[3] << 32) + sum(x[2::2])
            return [total, total >> 32, total >> 64 > 0]["HI" in flags :]
        case "IMAD":
            return [x[0] * x[1] + sum(x[2:])]
        case "LEA" if "HI" in flags:
            high, shift, *carry = [-(x[0] >> 31), *x[2:]] if "SX32" in flags else x[2:]
            total = ((high << 32 | x[0]) << shift >> 32 & _WORD) + x[1] + sum(carry)
            return [total, total >> 32]
        case "LEA":
            total = (x[0] << x[2] & _WORD) + x[1]
            return [total, total >> 32]
        case "SHF":
            both = (_signed(x[2]) if flags[1][0] == "S" else x[2]) << 32 | x[0]
            return [(both << x[1] if "L" in flags else both >> x[1]) >> 32 * ("HI" in flags)]
        case "LOP3" | "PLOP3":
            return [_lookup(*x[:4]) if name == "LOP3" else _lookup(*x[:4]) & 1, 0]
        case "ISETP":
            a, b = number(x[0]), number(x[1])
            holds = x[3] if "EX" in flags and a == b else getattr(operator, flags[0].lower())(a, b)
            join = next(_JOINS[flag] for flag in flags if flag in _JOINS)
            return [join(holds, x[2]), join(not holds, x[2])]
        case "SEL":
            return [x[0] if x[2] else x[1]]
        case "VIMNMX" | "VIADDMNMX":
            return [(min if x[-1] else max)(number(sum(x[:-2]) & _WORD), number(x[-2]))]
        case "SGXT":
            return [number(x[0] << 32 - x[1] & _WORD) >> 32 - x[1]]
        case "IABS":
            return [abs(_signed(x[0]))]
        case "PRMT":
            return [
                sum(
                    ((x[2] << 32 | x[0]) >> (x[1] >> 4 * i & 7) * 8 & 255) << 8 * i
                    for i in range(4)
                )
            ]
        case "I2F" | "MUFU" | "F2I":  # an integer division starts from a reciprocal
            value = number(x[0]) if name == "I2F" else struct.unpack("f", struct.pack("I", x[0]))[0]
            value = 1 / value if name == "MUFU" else value
            return [int(value)] if name == "F2I" else [*struct.unpack("I", struct.pack("f", value))]
    raise NotImplementedError(f"the count does not know the instruction {name}")


def _read(state: dict[str, int], operand: str) -> int:
    """Raises KeyError if it is unknown."""
    if operand.lstrip("-").startswith("0x"):
        return int(operand, 16) & _WORD
    if operand[0] in "-~!":  # a negation is a complement plus 1, which may carry
        value = _read(state, operand[1:])
        return 1 - value if operand[0] == "!" else (~value & _WORD) + (operand[0] == "-")
    return state[operand]


def executed(code: list[Instruction], given: dict[str, int], target: int) -> Counter[str]:
    """Returns how often a thread passes each instruction, given its constants and its place."""
    fixed = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1}
    state = given | fixed
    counts = Counter[str]()
    place = 0
    while True:
        guard, name, flags, results, sources, on_data = code[place]
        counts[name] += 1
        place += 1
        runs = None
        values = []
        with suppress(KeyError):
            runs = _read(state, guard)
            if name == "BRA" and runs and len(sources) > 1:
                runs = None
                runs = _read(state, sources[0])
            elif name == "LDG" and "64" in flags:
                values = [target, 0]
            elif runs and results and not on_data:
                values = _compute(name, flags, [_read(state, source) for source in sources])
        if runs == 0:
            continue
        if name == "EXIT":
            return counts
        if name == "BRA" and (runs or int(sources[-1], 16) // 16 >= place):
            place = int(sources[-1], 16) // 16
        if name == "STL":
            results = [sources[0]]
            values = [state[sources[1]]] if sources[1] in state else []
        if name == "LOP3" and len(results) == 2 and values:
            values = [values[0] != 0, values[0]]
        for index, result in enumerate(results):
            if index < len(values) and result not in fixed:
                state[result] = values[index] & _WORD
            elif result not in fixed:
                state.pop(result, None)
