"""What an object file asks of Linux or macOS, where a Python process would ask Python."""

from llvmlite import ir

from layline.errors import LaylineError
from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.types import I32, I64, PTR, VOID, Value
from layline.targets.cpu.machine import Machine

# These are the same on both systems.
_O_RDONLY, _SEEK_END, _PROT_READ, _MAP_PRIVATE = I32(0), I32(2), I32(1), I32(2)
_SC_NPROCESSORS_ONLN = {"linux": 84, "apple": 58}
_CPU_SET_WORDS = 16


def system_of(machine: Machine) -> str:
    for name in _SC_NPROCESSORS_ONLN:
        if name in machine.triple.split("-"):
            return name
    raise LaylineError(f"the runtime needs Linux or macOS, but the machine is {machine.triple}")


def define_variable(module: ir.Module, name: str, value: Value, alignment: int) -> Value:
    variable: Value = ir.GlobalVariable(module, value.type, name)
    variable.linkage, variable.initializer = "internal", value
    variable.align, variable.type = alignment, PTR
    return variable


def vector_bytes(b: Builder) -> Value:
    """How wide the running RISC-V core's vector registers are."""
    width = b.mul(b.intrinsic("vscale", [], I64), 8)
    # Hidden from LLVM, which takes the machine's word for the least that it can be.
    return b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [width], side_effect=False)


def available_cores(b: Builder) -> Value:
    """Those that are online, or on Linux those that the calling thread may run on."""
    system = system_of(b.machine)
    online = b.max(b.call_named("sysconf", I64, [I32(_SC_NPROCESSORS_ONLN[system])]), 1)
    if system != "linux":
        return online
    allowed = b.scratch(I64, _CPU_SET_WORDS)

    def count() -> list[Value]:
        with b.loop(0, _CPU_SET_WORDS, carried=[0]) as word:
            bits = b.intrinsic("ctpop", [b.read(allowed, word.index, I64)])
            word.carried = [b.add(word.carried[0], bits)]
        return word.carried

    error = b.call_named("sched_getaffinity", I32, [I32(0), 8 * _CPU_SET_WORDS, allowed])
    return b.choose(b.compare("==", error, 0), count, lambda: [online])[0]


def map_file(b: Builder, path: Value, size: int) -> list[Value]:
    """The file's size or -1; and its contents, or null unless it has `size` bytes and maps."""
    file = b.call_named("open", I32, [path, _O_RDONLY])

    def map_it() -> list[Value]:
        data = b.call_named("mmap", PTR, [PTR(None), size, _PROT_READ, _MAP_PRIVATE, file, 0])
        return [b.where(b.compare("==", b.ptrtoint(data, I64), -1), PTR(None), data)]

    def read() -> list[Value]:
        found = b.call_named("lseek", I64, [file, 0, _SEEK_END])
        [data] = b.choose(b.compare("==", found, size), map_it, lambda: [PTR(None)])
        b.call_named("close", I32, [file])
        return [found, data]

    return b.choose(b.compare(">=", file, 0), read, lambda: [I64(-1), PTR(None)])


def call_in_forked_children(b: Builder, name: str) -> None:
    """Registers a function the first time that this code runs."""
    done = define_variable(b.module, f"{name}.registered", I64(0), 8)
    b.declare(name, VOID, [])
    with b.when(b.extract_value(b.cmpxchg(done, I64(0), I64(1), "monotonic"), 1)):
        b.call_named("pthread_atfork", I32, [PTR(None), PTR(None), b.function_pointer(name)])
