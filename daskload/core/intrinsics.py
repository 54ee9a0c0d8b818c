"""Machine instructions that Numba has no words for. Only kernels can call these."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from daskload.core.jit import inlined, u32

_I8, _I32, _I64, _I128 = (ir.IntType(bits) for bits in (8, 32, 64, 128))

RANK_LANES = 16
WIDEST_IN_A_LANE = 28  # of numbers that are unpacked eight at a time, so that a load holds two


def _instruction(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *arguments)` into a function that kernels call with `signature`."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if result is None else result

        typers: dict[int, Any] = {
            0: lambda _context: (signature, generate),
            1: lambda _context, a: (signature, generate),
            2: lambda _context, a, b: (signature, generate),
            3: lambda _context, a, b, c: (signature, generate),
            4: lambda _context, a, b, c, d: (signature, generate),
            7: lambda _context, a, b, c, d, e, f, g: (signature, generate),
        }
        typer = typers[len(signature.args)]
        typer.__name__ = emit.__name__
        return intrinsic(typer)  # type: ignore[no-any-return]

    return define


def _pointer(builder: Any, address: Any, element: Any = _I8) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def _load_vector(builder: Any, address: Any, element: Any, length: int) -> Any:
    return builder.load(_pointer(builder, address, ir.VectorType(element, length)), align=1)


def _repeated(builder: Any, value: Any, length: int) -> Any:
    vector = ir.VectorType(value.type, length)
    first = builder.insert_element(vector(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, length)(None))


@_instruction(types.int64(types.uint64))
def trailing_zeros(builder: Any, word: Any) -> Any:
    return builder.cttz(word, cgutils.false_bit)


@_instruction(types.int64(types.uint64))
def count_ones(builder: Any, word: Any) -> Any:
    return builder.ctpop(word)


@_instruction(types.int64(types.uint64))
def leading_zeros(builder: Any, word: Any) -> Any:
    return builder.ctlz(word, cgutils.false_bit)


@_instruction(types.uint64(types.uint64, types.uint64))
def multiply_high(builder: Any, left: Any, right: Any) -> Any:
    """The upper half of a 128-bit product."""
    product = builder.mul(builder.zext(left, _I128), builder.zext(right, _I128))
    return builder.trunc(builder.lshr(product, _I128(64)), _I64)


@_instruction(types.int64(types.float64))
def float_to_bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, _I64)


@_instruction(types.float64(types.int64))
def bits_to_float(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.DoubleType())


@_instruction(types.CPointer(types.uint8)(types.int64))
def stack_bytes(builder: Any, n_bytes: Any) -> Any:
    """Scratch space that lasts until the calling function returns. Indexing it is unchecked."""
    return builder.alloca(_I8, n_bytes)


@_instruction(types.none())
def rarely_called(builder: Any) -> None:
    """Keep the calling function out of line, so that it does not crowd its callers' hot loops."""
    builder.function.attributes.add("cold")
    builder.function.attributes.add("noinline")


def address_of_symbol(name: str) -> Callable[[], Any]:
    """A function for a symbol's address. Unlike a constant, that holds in cached code too."""

    def address(builder: Any) -> Any:
        known = builder.module.globals.get(name)
        return builder.ptrtoint(known or ir.GlobalVariable(builder.module, _I8, name), _I64)

    return _instruction(types.int64())(address)


# The rest take raw addresses and check nothing: their callers answer for the bounds.


@_instruction(types.uint8(types.int64))
def load_byte(builder: Any, address: Any) -> Any:
    return builder.load(_pointer(builder, address))


@_instruction(types.uint32(types.int64))
def load_uint32(builder: Any, address: Any) -> Any:
    return builder.load(_pointer(builder, address, _I32), align=1)


@_instruction(types.int64(types.int64))
def load_int32(builder: Any, address: Any) -> Any:
    return builder.sext(builder.load(_pointer(builder, address, _I32), align=1), _I64)


@_instruction(types.int64(types.int64))
def load_word(builder: Any, address: Any) -> Any:
    """Eight bytes from any address, aligned or not."""
    return builder.load(_pointer(builder, address, _I64), align=1)


@_instruction(types.uint64(types.int64, types.uint8, types.uint8))
def bytes_outside(builder: Any, address: Any, lowest: Any, n_values: Any) -> Any:
    """A bit for each of 32 bytes, set unless it is one of `n_values` from `lowest` on."""
    shifted = builder.sub(_load_vector(builder, address, _I8, 32), _repeated(builder, lowest, 32))
    is_outside = builder.icmp_unsigned(">=", shifted, _repeated(builder, n_values, 32))
    return builder.zext(builder.bitcast(is_outside, _I32), _I64)


@_instruction(types.boolean(types.int64, types.int64, types.int64))
def fits_ranges(builder: Any, address: Any, lowest: Any, leeway: Any) -> Any:
    """Whether each of 32 bytes exceeds its own `lowest` by no more than its own `leeway`."""
    found, lowest, leeway = (_load_vector(builder, a, _I8, 32) for a in (address, lowest, leeway))
    is_outside = builder.icmp_unsigned(">", builder.sub(found, lowest), leeway)
    return builder.icmp_unsigned("==", builder.bitcast(is_outside, _I32), _I32(0))


@_instruction(types.UniTuple(types.int64, 6)(types.int64, types.int64, types.int64))
def digit_runs(builder: Any, address: Any, starts: Any, masks: Any) -> Any:
    """The numbers in six words of text. Each has a start, from `address`, and a mask of digits."""
    words = ir.VectorType(_I64, 6)(None)
    for i in range(6):
        start = builder.load(_pointer(builder, builder.add(starts, _I64(8 * i)), _I64))
        word = builder.load(_pointer(builder, builder.add(address, start), _I64), align=1)
        words = builder.insert_element(words, word, _I32(i))
    words = builder.and_(words, _load_vector(builder, masks, _I64, 6))
    # Join neighbouring digits into pairs, the pairs into fours, and the fours into one.
    for bits, scale in (8, 10), (16, 100), (32, 10_000):
        lanes = ir.VectorType(ir.IntType(2 * bits), 6 * 32 // bits)
        words = builder.bitcast(words, lanes)
        first = builder.mul(builder.and_(words, lanes(2**bits - 1)), lanes(scale))
        words = builder.add(first, builder.lshr(words, lanes(bits)))
    return cgutils.pack_array(builder, [builder.extract_element(words, _I32(i)) for i in range(6)])


def _eight_numbers(builder: Any, address: Any, bit: Any, width: Any) -> Any:
    """Bit-packed, from a bit of the first byte on. It reads under 8 bytes past them."""
    lanes = ir.VectorType(_I64, 4)
    pairs = lanes(None)
    for i in range(4):
        first_bit = builder.add(bit, builder.mul(width, _I64(2 * i)))
        start = builder.add(address, builder.lshr(first_bit, _I64(3)))
        word = builder.load(_pointer(builder, start, _I64), align=1)
        pairs = builder.insert_element(pairs, word, _I32(i))
    widths = _repeated(builder, width, 4)
    first_bits = builder.add(_repeated(builder, bit, 4), builder.mul(widths, lanes([0, 2, 4, 6])))
    pairs = builder.lshr(pairs, builder.and_(first_bits, lanes(7)))
    masks = builder.sub(builder.shl(lanes(1), widths), lanes(1))
    seconds = builder.shl(pairs, builder.sub(lanes(32), widths))
    seconds = builder.and_(seconds, builder.shl(masks, lanes(32)))
    return builder.bitcast(builder.or_(builder.and_(pairs, masks), seconds), ir.VectorType(_I32, 8))


def _for_item_type(builder: Any, item_bytes: Any, is_float: Any, emit: Any) -> None:
    """Branches to `emit(element, convert)` for floats or integers of 4 or 8 bytes."""
    for n_bytes, real, whole in (4, ir.FloatType(), _I32), (8, ir.DoubleType(), _I64):
        with (
            builder.if_then(builder.icmp_signed("==", item_bytes, _I64(n_bytes))),
            builder.if_else(is_float) as (if_float, if_integer),
        ):
            with if_float:
                emit(real, builder.sitofp)
            with if_integer:
                emit(whole, builder.zext)


@_instruction(types.none(types.int64, types.int32, types.int64, types.boolean))
def store_count(builder: Any, target: Any, count: Any, item_bytes: Any, is_float: Any) -> None:
    def store(element: Any, convert: Any) -> None:
        builder.store(convert(count, element), _pointer(builder, target, element), align=1)

    _for_item_type(builder, item_bytes, is_float, store)


@_instruction(types.none(*[types.int64] * 6, types.boolean))
def unpack_counts(
    builder: Any,
    address: Any,
    bit: Any,
    width: Any,
    n_eights: Any,
    target: Any,
    item_bytes: Any,
    is_float: Any,
) -> None:
    """Store bit-packed numbers as floats or integers, eight at a time."""

    def unpack(element: Any, convert: Any) -> None:
        lanes = ir.VectorType(element, 8)
        targets = _pointer(builder, target, lanes)
        with cgutils.for_range(builder, n_eights) as loop:
            source = builder.add(address, builder.mul(loop.index, width))
            numbers = convert(_eight_numbers(builder, source, bit, width), lanes)
            builder.store(numbers, builder.gep(targets, [loop.index]), align=1)

    _for_item_type(builder, item_bytes, is_float, unpack)


@_instruction(types.none(*[types.int64] * 4, types.int32, types.int32, types.int64))
def sum_eights(
    builder: Any,
    address: Any,
    bit: Any,
    width: Any,
    n_eights: Any,
    least: Any,
    total: Any,
    target: Any,
) -> None:
    """Add `least` to bit-packed numbers, and store their running sums from `total` as int32."""
    lanes = ir.VectorType(_I32, 8)
    targets, leasts = _pointer(builder, target, lanes), _repeated(builder, least, 8)
    totals = cgutils.alloca_once_value(builder, _repeated(builder, total, 8))
    with cgutils.for_range(builder, n_eights) as loop:
        source = builder.add(address, builder.mul(loop.index, width))
        sums = builder.add(_eight_numbers(builder, source, bit, width), leasts)
        # Each lane takes in an earlier one, or lane 8, a zero. Only the last step crosses from one
        # half to the other, which is slow.
        for earlier in [8, 0, 1, 2, 8, 4, 5, 6], [8, 8, 0, 1, 8, 8, 4, 5], [8, 8, 8, 8, 3, 3, 3, 3]:
            sums = builder.add(sums, builder.shuffle_vector(sums, lanes(None), lanes(earlier)))
        before = builder.load(totals)
        builder.store(builder.add(sums, before), builder.gep(targets, [loop.index]), align=1)
        builder.store(builder.add(before, builder.shuffle_vector(sums, sums, lanes(7))), totals)


@_instruction(types.none(types.int64, types.int64, types.int64))
def store_ranks(builder: Any, keys: Any, n_keys: Any, ranks: Any) -> None:
    """Count for each of some int32 keys how many are smaller.

    Both arrays need room for `RANK_LANES` more, as that many keys are compared at once.
    """
    lanes = ir.VectorType(_I32, RANK_LANES)
    counts = cgutils.alloca_once(builder, lanes)
    with cgutils.for_range_slice(builder, _I64(0), n_keys, _I64(RANK_LANES)) as (first, _):
        start = builder.mul(first, _I64(4))
        some = _load_vector(builder, builder.add(keys, start), _I32, RANK_LANES)
        builder.store(lanes(None), counts)
        with cgutils.for_range(builder, n_keys) as loop:
            key = builder.load(builder.gep(_pointer(builder, keys, _I32), [loop.index]))
            is_less = builder.icmp_signed("<", _repeated(builder, key, RANK_LANES), some)
            builder.store(builder.sub(builder.load(counts), builder.sext(is_less, lanes)), counts)
        target = _pointer(builder, builder.add(ranks, start), lanes)
        builder.store(builder.load(counts), target, align=1)


@_instruction(types.none(types.int64, types.int64))
def store_word(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, address, _I64), align=1)


@_instruction(types.none(types.int64, types.int64))
def store_int32(builder: Any, address: Any, value: Any) -> None:
    builder.store(builder.trunc(value, _I32), _pointer(builder, address, _I32), align=1)


@_instruction(types.none(types.int64, types.int64, types.int64))
def copy_bytes(builder: Any, target: Any, source: Any, n_bytes: Any) -> None:
    cgutils.raw_memcpy(builder, _pointer(builder, target), _pointer(builder, source), n_bytes, 1)


@_instruction(types.boolean(types.int64, types.int64, types.int64, types.int64))
def all_below(builder: Any, address: Any, n_items: Any, item_bytes: Any, limit: Any) -> Any:
    """Whether integers of 4 or 8 bytes all lie from 0 up to `limit`. LLVM makes vector code."""
    result = cgutils.alloca_once_value(builder, cgutils.true_bit)
    for element in _I32, _I64:
        with builder.if_then(builder.icmp_signed("==", item_bytes, _I64(element.width // 8))):
            items = _pointer(builder, address, element)
            largest = cgutils.alloca_once_value(builder, element(0))
            with cgutils.for_range(builder, n_items) as loop:
                item = builder.load(builder.gep(items, [loop.index]), align=1)
                so_far = builder.load(largest)
                is_larger = builder.icmp_unsigned(">", item, so_far)
                builder.store(builder.select(is_larger, item, so_far), largest)
            is_below = builder.icmp_unsigned("<", builder.zext(builder.load(largest), _I64), limit)
            builder.store(is_below, result)
    return builder.or_(builder.load(result), builder.icmp_signed("==", n_items, _I64(0)))


@_instruction(types.none(types.int64))
def prefetch(builder: Any, address: Any) -> None:
    """Start loading a cache line. Any address is safe."""
    signature = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [_pointer(builder, address), _I32(0), _I32(3), _I32(1)])


# The last two are the steps of MurmurHash3_x86_32. Stored datasets and users' servers rely on it.


@inlined
def _rotated(word: Any, bits: int) -> Any:
    return u32(word << u32(bits) | word >> u32(32 - bits))


@inlined
def _scrambled(word: Any) -> Any:
    return u32(_rotated(u32(u32(word) * u32(0xCC9E2D51)), 15) * u32(0x1B873593))


@inlined
def absorbed(state: Any, word: Any) -> Any:
    """The state, which starts as the seed, after four more bytes."""
    return u32(_rotated(u32(state ^ _scrambled(word)), 13) * u32(5) + u32(0xE6546B64))


@inlined
def finished(state: Any, tail: Any, n_bytes: int) -> Any:
    """The hash of `n_bytes`, of which `tail` holds the last 0 to 3."""
    state = u32(state ^ _scrambled(tail) ^ u32(n_bytes))
    state = u32((state ^ state >> u32(16)) * u32(0x85EBCA6B))
    state = u32((state ^ state >> u32(13)) * u32(0xC2B2AE35))
    return u32(state ^ state >> u32(16))
