"""The gather's kernels: find the picked rows in their blocks, and copy or unpack them.

They read blocks by address, from a table with a line for each:

    | its rows | its ids | its places | a column | another column | ... |

A decoded column is described as a packed one is, with records of 64 bits and no blocks of
differences. Whatever is read from a column is checked, and a kernel that meets nonsense returns
the numbers of that column and of the pick.
"""

from typing import Any

from daskload.core.arrays import Array
from daskload.core.intrinsics import all_below, copy_bytes, load_byte, load_word, prefetch
from daskload.core.jit import called, inlined, kernel, u64
from daskload.core.packed_matrix import (
    BLOCK,
    BLOCK_ENTRY_BYTES,
    CHUNK_BYTES,
    find_delta,
    load_bits,
    row_start,
    sum_deltas,
    widen_counts,
)

N_ROWS, _IDS, _PLACES, COLUMNS = range(4)
# A column's part of a line: its arrays' addresses, or 0; their sizes; its `Packing`; its width; the
# address of its blocks' entries; and those of its backing's flags and bytes.
_RECORDS, _INDICES, _VALUES, _RECORD_BYTES, _INDEX_BYTES, _VALUE_BYTES = range(6)
_N_ITEMS, _RECORD_BITS, _OFFSET_BITS, _SLOPE, _BASE, _, _COUNT_BITS = range(6, 13)
_N_COLUMNS, _BLOCKS, _IS_CHECKED, _ORIGIN, PER_COLUMN = range(13, 18)

ROW_BITS = 32
_ROW_MASK = 2**ROW_BITS - 1
NO_FAULT = -1
# Rows lie all over memory, so cache lines are asked for this many before they are needed. The
# processor follows a long row by itself, once it has been shown the first few.
_LINE_BYTES, _LINES_AHEAD, _LINES_OF_A_ROW = 64, 48, 8
_CHECKED_AT_A_TIME = 4096  # bytes of indices, which are then still in the fastest cache


@kernel
def pick_all(table: Array, picks: Array) -> None:
    n_picked = 0
    for block in range(len(table)):
        for row in range(table[block, N_ROWS]):
            picks[n_picked] = block << ROW_BITS | row
            n_picked += 1


@kernel
def pick_numbered(table: Array, starts: Array, guesses: Array, shift: int, picks: Array) -> None:
    """`guesses` has the block of every 2**shift-th row, and is nearly always right."""
    for i in range(len(picks)):
        block = guesses[u64(picks[i] >> shift)]
        while starts[u64(block + 1)] <= picks[i]:
            block += 1
        row, places = picks[i] - starts[u64(block)], table[u64(block), _PLACES]
        picks[i] = block << ROW_BITS | (load_word(places + 8 * row) if places else row)


@inlined
def _first_line(table: Array, column: int) -> tuple[Any, Any]:
    """The address of a column's part of the first line, and the bytes from one line to the next."""
    return table.ctypes.data + u64(8 * (COLUMNS + PER_COLUMN * column)), u64(table.strides[0])


@inlined
def _cell(lines: tuple[Any, Any], pick: int, number: int) -> Any:
    """From the line of a pick's block. `locate` has checked that there is such a block."""
    return load_word(lines[0] + u64(pick >> ROW_BITS) * lines[1] + u64(8 * number))


@inlined
def _ahead(picks: Array, i: int, distance: int) -> Any:
    return u64(min(i + distance, len(picks) - 1))


@kernel
def locate(
    table: Array, picks: Array, ids: Array, starts: Array, firsts: Array, offsets: Array
) -> tuple[int, int]:
    n_rows, sources = table[:, N_ROWS], table[:, _IDS]
    for i in range(len(picks)):
        if picks[i] & _ROW_MASK >= n_rows[u64(picks[i] >> ROW_BITS)]:
            raise IndexError("a picked row lies outside its block")
    for i in range(len(ids)):
        coming, pick = picks[_ahead(picks, i, _LINES_AHEAD)], picks[i]
        prefetch(sources[u64(coming >> ROW_BITS)] + 8 * (coming & _ROW_MASK))
        ids[i] = load_word(sources[u64(pick >> ROW_BITS)] + 8 * (pick & _ROW_MASK))
    for column in range(len(starts)):
        lines = _first_line(table, column)
        offsets[column, 0] = 0
        if _cell(lines, 0, _RECORDS):
            fault = _read_records(lines, picks, starts[column], firsts[column], offsets[column][1:])
            if fault != NO_FAULT:
                return column, fault
    return 0, NO_FAULT


@inlined
def _read_records(lines: Any, picks: Array, starts: Array, firsts: Array, ends: Array) -> int:
    total = 0
    for i in range(len(picks)):
        coming, pick = picks[_ahead(picks, i, _LINES_AHEAD)], picks[i]
        bit = (coming & _ROW_MASK) * _cell(lines, coming, _RECORD_BITS)
        prefetch(_cell(lines, coming, _RECORDS) + (bit >> 3))
        records, n_bytes = _cell(lines, pick, _RECORDS), _cell(lines, pick, _RECORD_BYTES)
        width, low = _cell(lines, pick, _RECORD_BITS), _cell(lines, pick, _OFFSET_BITS)
        slope, base, row = _cell(lines, pick, _SLOPE), _cell(lines, pick, _BASE), pick & _ROW_MASK
        start = row_start(row, slope, base, load_bits(records, n_bytes, row * width, low))
        stop = row_start(row + 1, slope, base, load_bits(records, n_bytes, (row + 1) * width, low))
        if not 0 <= start <= stop <= _cell(lines, pick, _N_ITEMS):
            return i
        total += stop - start
        starts[i], ends[i] = start, total
        firsts[i] = load_bits(records, n_bytes, row * width + low, width - low)
    return NO_FAULT


@kernel
def list_chunks(
    table: Array, picks: Array, starts: Array, offsets: Array, item_types: Array, found: Array
) -> int:
    """Lists the unchecked chunks that the picked rows lie in, each after its block and column.

    Returns how many there are. If `found` is full, there may be more.
    """
    n_found = 0
    for column in range(len(starts)):
        lines = _first_line(table, column)
        for i in range(len(picks)):
            pick = picks[i]
            if not _cell(lines, pick, _IS_CHECKED):
                continue
            start = starts[column, i]
            stop = start + offsets[column, i + 1] - offsets[column, i]
            if stop - start > 1:
                blocks = _cell(lines, pick, _BLOCKS)
                first_bit = find_delta(blocks, start)[0]
                last_bit, width, _, _ = find_delta(blocks, stop - 2)
                bits = first_bit, last_bit + width
                n_found = _list_chunks_of(lines, pick, column, _INDICES, bits, found, n_found)
            width = _cell(lines, pick, _COUNT_BITS) or 8 * item_types[column, 1, 0]
            bits = start * width, stop * width
            n_found = _list_chunks_of(lines, pick, column, _VALUES, bits, found, n_found)
    return n_found


@called
def _list_chunks_of(
    lines: Any, pick: int, column: int, array: int, bits: Any, found: Array, n_found: int
) -> int:
    start, stop = bits[0] >> 3, min(bits[1] + 7 >> 3, _cell(lines, pick, array + _RECORD_BYTES))
    if start >= stop:
        return n_found
    place = _cell(lines, pick, array) - _cell(lines, pick, _ORIGIN)
    flags = _cell(lines, pick, _IS_CHECKED)
    for chunk in range((place + start) // CHUNK_BYTES, (place + stop - 1) // CHUNK_BYTES + 1):
        if n_found < len(found) and not load_byte(flags + chunk):
            found[n_found, 0], found[n_found, 1], found[n_found, 2] = (
                pick >> ROW_BITS,
                column,
                chunk,
            )
            n_found += 1
    return n_found


@kernel
def copy(
    table: Array,
    picks: Array,
    starts: Array,
    firsts: Array,
    offsets: Array,
    cuts: Array,
    targets: Array,
    item_types: Array,
) -> tuple[int, int]:
    for run in range(len(targets)):
        first, stop = cuts[run], cuts[run + 1]
        some = picks[first:stop]
        for column in range(len(starts)):
            lines, (indices, values) = _first_line(table, column), targets[run, column]
            index_bytes, value_bytes = item_types[column, 0, 0], item_types[column, 1, 0]
            if not _cell(lines, 0, _RECORDS):
                if values and value_bytes:
                    _copy_fixed(lines, some, values, value_bytes)
                continue
            own_starts, own_offsets = starts[column][first:stop], offsets[column][first : stop + 1]
            if indices and index_bytes:
                own_firsts = firsts[column][first:stop]
                fault = _copy_indices(
                    lines, some, own_starts, own_firsts, own_offsets, indices, index_bytes
                )
                if fault != NO_FAULT:
                    return column, first + fault
            if values and value_bytes:
                is_float = item_types[column, 1, 1] != 0
                _copy_values(lines, some, own_starts, own_offsets, values, value_bytes, is_float)
    return 0, NO_FAULT


@inlined
def _copy_fixed(lines: Any, picks: Array, target: int, width: int) -> None:
    """One item for each row. A copy whose size is a constant compiles to a single move."""
    for i in range(len(picks)):
        coming = picks[_ahead(picks, i, _LINES_AHEAD)]
        prefetch(_cell(lines, coming, _VALUES) + width * (coming & _ROW_MASK))
        source = _cell(lines, picks[i], _VALUES) + width * (picks[i] & _ROW_MASK)
        if width == 8:
            copy_bytes(target + 8 * i, source, 8)
        elif width == 4:
            copy_bytes(target + 4 * i, source, 4)
        else:
            copy_bytes(target + width * i, source, width)


@inlined
def _reach(offsets: Array, item_bytes: int) -> tuple[int, int]:
    """How many cache lines of a row to ask for, and how many rows ahead."""
    typical = (offsets[-1] - offsets[0]) * item_bytes // max(len(offsets) - 1, 1)
    n_lines = min(typical // _LINE_BYTES + 2, _LINES_OF_A_ROW)
    return n_lines, _LINES_AHEAD // n_lines


@inlined
def _prefetch_row(address: int, bit: int, n_bits: int, n_lines: int) -> None:
    for line in range(n_lines):
        prefetch(address + (bit >> 3) + min(line * _LINE_BYTES, n_bits >> 3))


@called
def _copy_indices(
    lines: Any,
    picks: Array,
    starts: Array,
    firsts: Array,
    offsets: Array,
    target: int,
    item_bytes: int,
) -> int:
    n_lines, distance = _reach(offsets, item_bytes)
    end = target + (offsets[-1] - offsets[0]) * item_bytes
    first_unchecked, unchecked, limit = 0, target, 0
    for i in range(len(picks)):
        ahead = _ahead(picks, i, 2 * distance)  # a row's place is known only from its block's entry
        prefetch(_cell(lines, picks[ahead], _BLOCKS) + starts[ahead] // BLOCK * BLOCK_ENTRY_BYTES)
        ahead = _ahead(picks, i, distance)
        coming, start, n_items = picks[ahead], starts[ahead], offsets[1:][ahead] - offsets[ahead]
        blocks, source = _cell(lines, coming, _BLOCKS), _cell(lines, coming, _INDICES)
        if not blocks:
            _prefetch_row(source, 8 * start * item_bytes, 8 * n_items * item_bytes, n_lines)
        elif n_items > 1:
            bit, width, _, _ = find_delta(blocks, start)
            _prefetch_row(source, bit, n_items * width + 64, n_lines)

        pick, start, n_items = picks[i], starts[i], offsets[u64(i + 1)] - offsets[i]
        blocks, source = _cell(lines, pick, _BLOCKS), _cell(lines, pick, _INDICES)
        if not blocks:
            copy_bytes(target, source + start * item_bytes, n_items * item_bytes)
        elif n_items:
            n_bytes, entries = _cell(lines, pick, _INDEX_BYTES), (start, start + n_items)
            if not sum_deltas(blocks, source, n_bytes, entries, firsts[i], target, end, item_bytes):
                return i
            limit = max(limit, _cell(lines, pick, _N_COLUMNS))
        target += n_items * item_bytes

        if target - unchecked >= _CHECKED_AT_A_TIME or i == len(picks) - 1:
            n_items = (target - unchecked) // item_bytes
            if limit and not all_below(unchecked, n_items, item_bytes, limit):
                own = slice(first_unchecked, i + 2)
                fault = _first_outside(lines, picks[own], offsets[own], unchecked, item_bytes)
                if fault != NO_FAULT:
                    return first_unchecked + fault
            first_unchecked, unchecked, limit = i + 1, target, 0
    return NO_FAULT


@called
def _first_outside(lines: Any, picks: Array, offsets: Array, address: int, item_bytes: int) -> int:
    """The first of these rows, copied to `address`, that has an index beyond its own columns."""
    for i in range(len(offsets) - 1):
        n_items, limit = offsets[i + 1] - offsets[i], _cell(lines, picks[i], _N_COLUMNS)
        if _cell(lines, picks[i], _BLOCKS) and not all_below(address, n_items, item_bytes, limit):
            return i
        address += n_items * item_bytes
    return NO_FAULT


@called
def _copy_values(
    lines: Any,
    picks: Array,
    starts: Array,
    offsets: Array,
    target: int,
    item_bytes: int,
    is_float: bool,
) -> None:
    n_lines, distance = _reach(offsets, item_bytes)
    end = target + (offsets[-1] - offsets[0]) * item_bytes
    for i in range(len(picks)):
        ahead = _ahead(picks, i, distance)
        coming, n_items = picks[ahead], offsets[1:][ahead] - offsets[ahead]
        bits = _cell(lines, coming, _COUNT_BITS) or 8 * item_bytes
        _prefetch_row(_cell(lines, coming, _VALUES), starts[ahead] * bits, n_items * bits, n_lines)

        pick, start, n_items = picks[i], starts[i], offsets[u64(i + 1)] - offsets[i]
        source, width = _cell(lines, pick, _VALUES), _cell(lines, pick, _COUNT_BITS)
        if width:
            n_bytes, entries = _cell(lines, pick, _VALUE_BYTES), (start, start + n_items)
            widen_counts(source, n_bytes, width, entries, target, end, item_bytes, is_float)
        else:
            copy_bytes(target, source + start * item_bytes, n_items * item_bytes)
        target += n_items * item_bytes
