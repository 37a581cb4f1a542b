"""One PTX kernel as a C function that runs a thread until it must wait for others."""

import os
import re
from collections.abc import Iterator

SPECIAL = {
    "%tid.x": "t->tid",
    "%tid.y": "0",
    "%tid.z": "0",
    "%ntid.x": "t->block_size",
    "%laneid": "t->lane",
    "%warpid": "t->warp",
    "%cluster_ctarank": "0",
    "__local_depot0": "0",
    **{f"%{n}.{a}": f"t->block[{i}]" for i, a in enumerate("xyz") for n in ("ctaid", "clusterid")},
    **{f"%{n}.{a}": f"t->grid[{i}]" for i, a in enumerate("xyz") for n in ("nctaid", "nclusterid")},
}
TYPE = re.compile(r"pred|[bus](8|16|32|64)|f(32|64)|b?f16(x2)?|[us]16x2|e4m3x2|e5m2x2")
NO_EFFECT = {"fence", "membar", "createpolicy", "griddepcontrol", "prefetch", "nanosleep"}
ORDERED = {
    "eq": "==",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "lo": "<",
    "ls": "<=",
    "hi": ">",
    "hs": ">=",
}
FLOAT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "rcp": "1 / {0}",
    "sqrt": "sqrt({0})",
    "rsqrt": "1 / sqrt({0})",
    "ex2": "exp2({0})",
    "lg2": "log2({0})",
    "sin": "sin({0})",
    "cos": "cos({0})",
    "tanh": "coarse(tanh({0}))",
    "copysign": "copysign({1}, {0})",
    "max": "largest({0}, {1}, {nan})",
    "min": "smallest({0}, {1}, {nan})",
    "fma": "{fma}({0}, {1}, {2})",
    "mad": "{fma}({0}, {1}, {2})",
}
INTEGER = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "not": "~{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "cnot": "!{0}",
    "div": "{1} ? (__int128){0} / {1} : -1",
    "rem": "{1} ? (__int128){0} % {1} : -1",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "prmt": "permute({0}, {1}, {2})",
    "lop3": "lookup3({0}, {1}, {2}, {3})",
    "brev": "bit_reverse({0}, {bits})",
}


class Unsupported(Exception):
    pass


def bits_of(kind: str) -> int:
    return 32 if kind.endswith("x2") else 8 if kind == "pred" else int(re.sub(r"\D", "", kind))


def field(kind: str) -> str:
    return kind if kind[0] in "us" or kind in ("f32", "f64") else f"u{bits_of(kind)}"


def is_float(kind: str) -> bool:
    return "f" in kind


def items(operand: str) -> list[str]:
    return [item.strip() for item in operand.strip("{} ").split(",")]


class Translator:
    def __init__(self, ptx: str) -> None:
        self.slots: dict[str, int] = {}
        self.waits = 0
        self.where = '"?"'
        self.files = {
            n: os.path.basename(p) for n, p in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx)
        }
        self.arrays = dict(re.findall(r"\.global \.align \d+ \.b8 (\S+?)(\[\d+\] = \{.*?\})", ptx))
        entry = re.search(r"\.entry \S+?\((.*?)\).*?\n\{\n(.*?)\n\$L__func_end0:", ptx, re.DOTALL)
        self.parameters = {name: i for i, name in enumerate(re.findall(r"\w+_param_\d+", entry[1]))}
        self.pointers = [i for i, line in enumerate(entry[1].split(",")) if ".ptr" in line]
        self.body = entry[2]

    def source(self) -> str:
        code = "\n".join(self.statements())
        arrays = "".join(f"static char {name}{data};\n" for name, data in self.arrays.items())
        jumps = "".join(f"case {n}: goto resume_{n};" for n in range(1, self.waits + 1))
        return (
            f'#include "machine.h"\n{arrays}static int step(Thread *t) {{\n'
            "register Reg *R = t->registers;\n"
            f"Reg v[4]; char *p;\nswitch (t->resume) {{ {jumps} }}\n{code}\nreturn DONE;\n}}\n"
            f"Kernel kernel = {{step, {len(self.slots) + 1}}};\n"
        )

    def statements(self) -> Iterator[str]:
        pending = ""
        for line in self.body.split("\n"):
            line = line.partition("//")[0].strip()
            if place := re.match(r"\.loc\s+(\d+) (\d+)", line):
                self.where = f'"{self.files.get(place[1], "?")}:{place[2]}"'
            elif re.fullmatch(r"\S+:", line):
                yield line + ";"
            else:
                *complete, pending = f"{pending} {line}".split(";")
                for text in complete:
                    if (text := text.strip("{} \t") + "}" * text.rstrip().endswith("}")) and text[
                        0
                    ] != ".":
                        yield self.statement(text)

    def statement(self, text: str) -> str:
        guard = re.match(r"@(!?\S+)\s+", text)
        name, rest = [*text[guard.end() if guard else 0 :].split(None, 1), ""][:2]
        op, *flags = name.replace("::cta", "").split(".")
        kinds = [flag for flag in flags if TYPE.fullmatch(flag)]
        operands = [o.strip() for o in re.findall(r"\s*(\{.*?\}|\(.*?\)|\[.*?\]|[^,]+)\s*,?", rest)]
        try:
            handler = getattr(self, f"op_{op}", self.arithmetic)
            code = "" if op in NO_EFFECT else handler(op, flags, kinds, *operands)
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise Unsupported(f"ptxrun cannot run `{text}` at {self.where}") from error
        return f"if ({self.get(guard[1], 'pred')}) {{ {code} }}" if guard else code

    # Operands

    def register(self, name: str) -> str:
        return f"R[{self.slots.setdefault(name, len(self.slots))}]"

    def get(self, operand: str, kind: str) -> str:
        if operand[0] == "!":
            return "!" + self.get(operand[1:], kind)
        if operand in SPECIAL or operand in self.arrays or operand == "global_smem":
            return (
                f"(({field(kind)}){SPECIAL.get(operand, operand if operand in self.arrays else 0)})"
            )
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", operand):
            stored = "f32" if operand[1] in "fF" else "f64"
            value = f"((Reg){{.u64 = 0x{operand[2:]}}})."
            return f"(({kind}){value}{stored})" if kind in ("f32", "f64") else value + field(kind)
        if re.match(r"-?\d", operand):
            return f"({operand} != 0)" if kind == "pred" else f"(({field(kind)}){operand})"
        if operand not in self.slots and not re.fullmatch(
            r"%[a-z]{1,2}\d+|%SPL?|[a-z_]\w*", operand
        ):
            raise KeyError(operand)
        return f"{self.register(operand)}.{field(kind)}"

    def put(self, operand: str, kind: str, value: str) -> str:
        return f"{self.register(operand)}.{field(kind)} = {value};"

    def get_float(self, operand: str, kind: str, ftz: bool, half: int = 0) -> str:
        value = self.get(operand, kind)
        if kind.startswith(("f16", "bf16")):
            return f"from_{kind.removesuffix('x2')}({value} >> {16 * half})"
        return f"(f32)flush({value})" if ftz and kind == "f32" else value

    def put_float(self, operand: str, kind: str, flags: list[str], *values: str) -> str:
        if "sat" in flags:
            values = tuple(f"smallest(largest({value}, 0, 0), 1, 0)" for value in values)
        if kind.startswith(("f16", "bf16")):
            if {"rz", "rm", "rp", "relu", "satfinite"} & set(flags):
                raise KeyError(flags)
            halves = (
                f"(u32)to_{kind.removesuffix('x2')}({v}) << {16 * i}" for i, v in enumerate(values)
            )
            return self.put(operand, kind, " | ".join(halves))
        value = values[0]
        if mode := next((flag[1] for flag in flags if flag in ("rz", "rm", "rp")), None):
            value = f"directed({value}, '{mode}', {bits_of(kind)})"
        return self.put(
            operand, kind, f"flush((f32)({value}))" if "ftz" in flags and kind == "f32" else value
        )

    def address(self, operand: str, flags: list[str], size: int, access: str) -> str:
        base, _, offset = operand.strip("[] ").replace(" ", "").partition("+")
        if "param" in flags:
            start = (
                f"t->parameters[{self.parameters[base]}]"
                if base in self.parameters
                else "&" + self.register(base)
            )
            return f"((char *){start} + {offset or 0})"
        if "shared" in flags:
            place = f"t, (u32)({self.get(base, 'u32')} + {offset or 0}), {size}"
            return f"{'load_' * (access == 'LOAD')}shared({place}, {self.where})"
        if base in self.arrays:
            raise KeyError(base)
        if "local" in flags or base == "%SP":
            return f"(t->local + (u32)({self.get(base, 'u32')} + {offset or 0}))"
        return f"global(t, {self.get(base, 'u64')} + {offset or 0}, {size}, {access}, {self.where})"

    def wait(self, state: str, members: str = "-1", offer: str = "0") -> str:
        self.waits += 1
        return (
            f"t->members = {self.get(members, 'u32')}; t->offer = {offer}; "
            f"t->resume = {self.waits}; "
            f"return {state}; resume_{self.waits}:;"
        )

    # Arithmetic

    def arithmetic(self, op, flags, kinds, d, *sources):
        kind = kinds[-1]
        if (
            len(kinds) > 1
            or "cc" in flags
            or "xorsign" in flags
            or (op == "prmt" and len(flags) > 1)
        ):
            raise KeyError(op)
        if is_float(kind):
            if len(sources) == 3 and op in ("max", "min"):
                formula = FLOAT[op].replace(
                    "{1}", FLOAT[op].replace("{1}", "{2}").replace("{0}", "{1}")
                )
            else:
                formula = FLOAT[op]
            if kind == "f32" and op != "tanh" and {"approx", "full"} & set(flags):
                formula = f"{'rough_log' if op == 'lg2' else 'rough'}({formula})"
            directed = bool({"rz", "rm", "rp"} & set(flags))
            fma = "fmal" if directed else "fmaf" if kind == "f32" else "fma"
            values = [
                formula.format(
                    *(
                        "(long double)" * directed + self.get_float(s, kind, "ftz" in flags, half)
                        for s in sources
                    ),
                    nan=int("NaN" in flags),
                    fma=fma,
                )
                for half in range(1 + kind.endswith("x2"))
            ]
            return self.put_float(d, kind, flags, *values)
        if "sat" in flags or "relu" in flags:
            raise KeyError(op)
        if kind.endswith("x2"):
            halves = (
                INTEGER[op].format(
                    *(f"({kind[:3]})({self.get(s, 'u32')} >> {at})" for s in sources)
                )
                for at in (0, 16)
            )
            return self.put(d, "u32", "(u16)({}) | (u32)({}) << 16".format(*halves))
        formula = "!{0}" if (op, kind) == ("not", "pred") else INTEGER[op]
        return self.put(
            d, kind, formula.format(*(self.get(s, kind) for s in sources), bits=bits_of(kind))
        )

    def op_mul(self, op, flags, kinds, d, a, b, c=None):
        kind, bits = kinds[0], bits_of(kinds[0])
        if is_float(kind):
            return self.arithmetic(op, flags, kinds, d, a, b, *([c] if c else []))
        out = f"{kind[0]}{2 * bits}" if "wide" in flags else kind
        wide = ("unsigned " * (kind[0] == "u") + "__int128") if "hi" in flags else f"{kind[0]}64"
        product = f"(({wide}){self.get(a, kind)} * {self.get(b, kind)} >> {bits * ('hi' in flags)})"
        if op == "madc" or "cc" in flags:  # in the slow path of sin and cos
            carry = self.register("carry") + ".u32"
            carried = carry if op == "madc" else 0
            code = f"v[0].u64 = (u64)(u32){product} + {self.get(c, 'u32')} + {carried};"
            return (
                code
                + f"{carry} = v[0].u64 >> 32;" * ("cc" in flags)
                + self.put(d, "u32", "v[0].u64")
            )
        return self.put(d, out, product + (f" + {self.get(c, out)}" if c else ""))

    op_mad = op_madc = op_mul

    def op_shl(self, op, flags, kinds, d, a, b):
        kind, bits = kinds[0], bits_of(kinds[0])
        value, count = self.get(a, kind), self.get(b, "u32")
        beyond = f"{value} >> {bits - 1}" if op == "shr" and kind[0] == "s" else "0"
        return self.put(
            d,
            kind,
            f"{count} >= {bits} ? {beyond} : {value} {'<<' if op == 'shl' else '>>'} {count}",
        )

    op_shr = op_shl

    def op_shf(self, op, flags, kinds, d, a, b, c):
        count = self.get(c, "u32")
        count = f"({count} & 31)" if "wrap" in flags else f"({count} > 32 ? 32 : {count})"
        pair = f"((u64){self.get(b, 'u32')} << 32 | {self.get(a, 'u32')})"
        return self.put(
            d, "u32", f"{pair} << {count} >> 32" if "l" in flags else f"{pair} >> {count}"
        )

    def op_bfe(self, op, flags, kinds, d, a, start, length):
        kind = kinds[0]
        return self.put(
            d,
            kind,
            f"bit_field({self.get(a, kind)}, {self.get(start, 'u32')}, "
            f"{self.get(length, 'u32')}, {bits_of(kind)}, {int(kind[0] == 's')})",
        )

    def op_bfi(self, op, flags, kinds, d, a, b, start, length):
        kind = kinds[0]
        return self.put(
            d,
            kind,
            f"bit_insert({self.get(a, kind)}, {self.get(b, kind)}, {self.get(start, 'u32')}, "
            f"{self.get(length, 'u32')}, {bits_of(kind)})",
        )

    def op_popc(self, op, flags, kinds, d, a):
        return self.put(d, "u32", f"__builtin_popcountll({self.get(a, kinds[0])})")

    def op_clz(self, op, flags, kinds, d, a):
        value, bits = self.get(a, kinds[0]), bits_of(kinds[0])
        return self.put(d, "u32", f"{value} ? __builtin_clzll({value}) - {64 - bits} : {bits}")

    def op_setp(self, op, flags, kinds, d, a, b, c=None):
        kind, test, results = kinds[0], flags[0], []
        for half in range(1 + kind.endswith("x2")):
            if not is_float(kind):
                results.append(
                    f"{self.get(a, kind)} {'!=' if test == 'ne' else ORDERED[test]} "
                    f"{self.get(b, kind)}"
                )
                continue
            x, y = (self.get_float(s, kind, "ftz" in flags, half) for s in (a, b))
            either = f"isunordered({x}, {y})"
            if test in ("nan", "num"):
                results.append("!" * (test == "num") + either)
            else:
                ordered = (
                    f"islessgreater({x}, {y})"
                    if test[:2] == "ne"
                    else f"{x} {ORDERED[test[:2]]} {y}"
                )
                results.append(ordered + f" || {either}" * test.endswith("u"))
        results = [*results, f"!({results[0]})"][: len(d.split("|"))]
        if c:
            results = [
                INTEGER[flags[1]].format(f"({result})", self.get(c, "pred")) for result in results
            ]
        code = "".join(f"v[{i}].u8 = {result};" for i, result in enumerate(results))
        return code + "".join(
            self.put(name.strip(), "pred", f"v[{i}].u8") for i, name in enumerate(d.split("|"))
        )

    def op_selp(self, op, flags, kinds, d, a, b, c):
        kind = f"u{bits_of(kinds[0])}"
        return self.put(
            d, kind, f"{self.get(c, 'pred')} ? {self.get(a, kind)} : {self.get(b, kind)}"
        )

    def op_mov(self, op, flags, kinds, d, a):
        bits = bits_of(kinds[-1])
        kind, parts = (
            ("pred" if kinds[-1] == "pred" else f"u{bits}"),
            max(items(d), items(a), key=len),
        )
        if len(parts) == 1:
            return self.put(items(d)[0], kind, self.get(items(a)[0], kind))
        size = bits // len(parts)
        if a[0] == "{":
            return self.put(
                d,
                kind,
                " | ".join(
                    f"(u64){self.get(s, f'u{size}')} << {size * i}" for i, s in enumerate(parts)
                ),
            )
        return "".join(
            self.put(s, f"u{size}", f"{self.get(a, kind)} >> {size * i}")
            for i, s in enumerate(parts)
        )

    def op_cvta(self, op, flags, kinds, d, a):
        if "shared" in flags:
            raise KeyError(flags)
        return self.op_mov(op, flags, kinds, d, a)

    def op_cvt(self, op, flags, kinds, d, *sources):
        to, source = kinds
        if source[0] == "e" or (
            to[0] == "e" and (source, *flags[:2]) != ("f32", "rn", "satfinite")
        ):
            raise KeyError(flags)
        if to[0] == "e":
            high, low = (f"to_fp8({self.get(s, source)}, {to[3]})" for s in sources)
            return self.put(d, "u16", f"{high} << 8 | {low}")
        if not is_float(source):
            value = self.get(sources[0], source)
            if is_float(to):
                return self.put_float(d, to, flags, value)
            if "sat" in flags:
                raise KeyError(flags)
            return self.put(d, "u64", f"({to}){value}")
        values = [self.get_float(s, source, "ftz" in flags) for s in reversed(sources)]
        for flag, function in {
            "rni": "rint",
            "rzi": "trunc",
            "rmi": "floor",
            "rpi": "ceil",
        }.items():
            values = [f"{function}({value})" if flag in flags else value for value in values]
        if is_float(to):
            return self.put_float(d, to, flags, *values)
        return self.put(d, "u64", f"saturated({values[0]}, {bits_of(to)}, {int(to[0] == 's')})")

    # Memory

    def op_ld(self, op, flags, kinds, d, source, policy=None):
        bits, names = bits_of(kinds[0]), items(d)
        kind = f"{'s' if kinds[0][0] == 's' else 'u'}{bits}"
        access = (
            "ATOMIC"
            if {"acquire", "relaxed", "volatile"} & set(flags) and "shared" not in flags
            else "LOAD"
        )
        code = f"p = {self.address(source, flags, bits // 8 * len(names), access)};"
        return code + "".join(
            self.put(name, "u64", f"(({kind} *)p)[{i}]") for i, name in enumerate(names)
        )

    def op_st(self, op, flags, kinds, destination, a, policy=None):
        bits, names = bits_of(kinds[0]), items(a)
        access = "ATOMIC" if {"release", "relaxed"} & set(flags) else "STORE"
        size = bits // 8 * len(names)
        writes = "".join(
            f"((u{bits} *)p)[{i}] = {self.get(name, f'u{bits}')};" for i, name in enumerate(names)
        )
        if "shared" in flags:
            base, _, offset = destination.strip("[] ").replace(" ", "").partition("+")
            place = f"(u32)({self.get(base, 'u32')} + {offset or 0})"
            return f"p = (char *)v; {writes} store_shared(t, {place}, {size}, v, {self.where});"
        return f"p = {self.address(destination, flags, size, access)};" + writes

    def op_cp(self, op, flags, kinds, destination=None, source=None, size=None, taken=None):
        if {"commit_group", "wait_group", "wait_all"} & set(flags):
            return ""
        taken, size = self.get(taken or size, "u32"), int(size, 0)
        return (
            f"p = {self.address(destination, ['shared'], size, 'STORE')}; memset(p, 0, {size}); "
            f"if ({taken}) memcpy(p, {self.address(source, [], size, 'LOAD')}, {taken});"
        )

    def op_atom(self, op, flags, kinds, d, place, b, c=None):
        kind = kinds[-1]
        if kind.startswith(("f16", "bf16")):
            raise KeyError(kind)
        action = next(
            f for f in flags if f in ("add", "min", "max", "and", "or", "xor", "exch", "cas")
        )
        code = f"p = {self.address(place, flags, bits_of(kind) // 8 * len(items(b)), 'ATOMIC')};"
        for i, (name, operand) in enumerate(zip(items(d) * 4, items(b), strict=False)):
            cell, value = f"(({field(kind)} *)p)[{i}]", self.get(operand, kind)
            new = (
                value
                if action == "exch"
                else f"{cell} == {value} ? {self.get(c, kind)} : {cell}"
                if action == "cas"
                else INTEGER[action].format(cell, value)
            )
            code += f"v[0].{field(kind)} = {cell}; {cell} = {new};" + self.put(
                name, kind, f"v[0].{field(kind)}"
            )
        return code

    def op_red(self, op, flags, kinds, place, b):
        return self.op_atom(op, flags, kinds, "_", place, b)

    # Threads together

    def op_bar(self, op, flags, kinds, *operands):
        if "sync" not in flags:
            raise KeyError(flags)
        return self.wait("AT_WARP", operands[0]) if "warp" in flags else self.wait("AT_BARRIER")

    op_barrier = op_bar

    def op_shfl(self, op, flags, kinds, d, a, b, c, members):
        source = (
            f"shuffle_source('{flags[1][0]}', t->lane, {self.get(b, 'u32')}, {self.get(c, 'u32')})"
        )
        return self.wait("AT_WARP", members, self.get(a, "u32")) + self.put(
            d, "u32", f"t->offers[{source}]"
        )

    def op_redux(self, op, flags, kinds, d, a, members):
        kind = field(kinds[0])
        lane = f"((Reg){{.u32 = t->offers[i]}}).{kind}"
        joined = (FLOAT if is_float(kind) else INTEGER)[flags[1]].format(
            f"v[0].{kind}", lane, nan=int("NaN" in flags)
        )
        return (
            self.wait("AT_WARP", members, self.get(a, "u32")) + "v[0].u32 = t->offer; "
            "for (u32 i = 0; i < 32; i++) "
            f"if (i != t->lane && t->members >> i & 1) v[0].{kind} = {joined};"
            + self.put(d, "u32", "v[0].u32")
        )

    def op_vote(self, op, flags, kinds, d, a, members):
        result = {"ballot": "v[0].u32", "any": "v[0].u32 != 0", "all": "v[0].u32 == t->members"}[
            flags[1]
        ]
        return (
            self.wait("AT_WARP", members, self.get(a, "pred"))
            + "v[0].u32 = 0; for (u32 i = 0; i < 32; i++) "
            "v[0].u32 |= (t->offers[i] & t->members >> i & 1) << i;" + self.put(d, kinds[0], result)
        )

    def op_elect(self, op, flags, kinds, d, members):
        leader, chosen = d.split("|")
        first = f"__builtin_ctz({self.get(members, 'u32')})"
        return self.put(leader.strip(), "u32", first) + self.put(
            chosen.strip(), "pred", f"t->lane == {first}"
        )

    def op_ldmatrix(self, op, flags, kinds, *operands):
        """Lane `8 * m + r` gives the address of row `r` of matrix `m`."""
        names, place = operands if op == "ldmatrix" else reversed(operands)
        if "m8n8" not in flags:
            raise KeyError(flags)
        base, _, offset = place.strip("[] ").replace(" ", "").partition("+")
        code = self.wait("AT_WARP", "-1", f"{self.get(base, 'u32')} + {offset or 0}")
        for m, name in enumerate(items(names)):
            for half in (0, 1):
                row, column = "(t->lane / 4)", f"(t->lane % 4 * 2 + {half})"
                row, column = (column, row) if "trans" in flags else (row, column)
                cell, mine = (
                    f"t, t->offers[{8 * m} + {row}] + 2 * {column}, 2",
                    f"((u16 *)&{self.register(name)})[{half}]",
                )
                code += (
                    f"{mine} = *(u16 *)load_shared({cell}, {self.where});"
                    if op == "ldmatrix"
                    else f"store_shared({cell}, &{mine}, {self.where});"
                )
        return code + self.wait("AT_WARP")

    op_stmatrix = op_ldmatrix

    # Control

    def op_bra(self, op, flags, kinds, label):
        return f"goto {label};"

    def op_ret(self, op, flags, kinds):
        return "return DONE;"

    op_exit = op_ret

    def op_trap(self, op, flags, kinds):
        return f'fault(t, {self.where}, "trap");'

    def op_call(self, op, flags, kinds, *operands):
        function, arguments = operands[-2:]
        if function == "vprintf":
            text, values = (
                self.get(each.strip(), "u64") for each in arguments.strip("() ").split(",")
            )
            return f"device_print((char *){text}, t->local + {values});"
        if function != "__assertfail":
            raise KeyError(function)
        text = self.get(arguments.strip("() ").split(",")[0], "u64")
        message = '"device-side assert triggered: Assertion `%s` failed"'
        return f"fault(t, {self.where}, {message}, (char *){text});"
