"""Decoding untrusted JSON and pickles into dicts, lists and scalars."""

import json
import pickle
import struct
from typing import Any

# One byte of input can ask for a whole list, so a limit on bytes alone does not bound memory.
MAX_VALUES = 100_000_000
MAX_CONTAINERS = 20_000_000
MAX_DEPTH = 32
# Compression can hide a thousand opcodes in a byte, and each takes this decoder time.
_OPCODES_PER_STORED_BYTE = 64
_OPCODES_PER_CONTAINER = 8
_FREE_OPCODES = 1_000_000

TOO_DEEP = f"too deeply nested (the limit is {MAX_DEPTH} levels)"
TOO_COMPRESSED = "too large for its compressed size; if you trust it, unpack it first"
_TOO_MANY = (
    f"too large (the limits are {MAX_VALUES:,} values and {MAX_CONTAINERS:,} lists and dicts)"
)


class DataError(ValueError):
    """Why some data cannot be used, worded to follow a file's name."""


def is_pickle(head: bytes) -> bool:
    """Whether `head` starts a pickle of protocol 2 to 5."""
    return head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"))


def load_json(data: bytes) -> Any:
    """Decode JSON in any Unicode encoding. Equal stack frames come back as one object."""
    # Detect truncation before parsing what may be gigabytes. UTF-16 and UTF-32 add the NULs.
    if data[-1024:].rstrip(b" \t\r\n\0")[-1:] not in b"}]":
        raise DataError("truncated, or followed by other text: the JSON ends in no closing bracket")
    if data.count(b",") > MAX_VALUES or data.count(b"{") + data.count(b"[") > MAX_CONTAINERS:
        raise DataError(_TOO_MANY)
    frames: dict[tuple[str, int, str], dict[str, Any]] = {}

    # JSON spells out every frame of every event: gigabytes, if each were kept.
    def share_frame(record: dict[str, Any]) -> dict[str, Any]:
        if len(record) == 3 and type(record.get("line")) is int:
            try:
                return frames.setdefault(
                    (record["filename"], record["line"], record["name"]), record
                )
            except (KeyError, TypeError):
                pass
        return record

    try:
        return json.loads(data, object_hook=share_frame)
    except RecursionError:
        raise DataError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise DataError(_describe_json_error(error)) from None
    except UnicodeDecodeError as error:
        if error.end == len(error.object):
            raise DataError("truncated: the JSON ends in the middle of a character") from None
        raise DataError(
            f"not valid {error.encoding.upper()} at byte {error.start:,}; save it as UTF-8"
        ) from None
    except ValueError:
        raise DataError("holds a number with too many digits") from None


def _describe_json_error(error: json.JSONDecodeError) -> str:
    where = f"line {error.lineno}, column {error.colno}"
    if error.msg == "Extra data":
        return f"more text follows the JSON at {where}; a file holds one snapshot"
    if error.pos == len(error.doc) or error.msg.startswith("Unterminated string"):
        return f"truncated: the JSON stops at {where}"
    return f"not valid JSON at {where}: {error.msg.removesuffix(' at')}"


def load_pickle(data: bytes, stored_size: int | None = None) -> Any:
    """Decode a pickle of dicts, lists, tuples, text, numbers and None, and refuse any other.

    Overriding `pickle.Unpickler.find_class` would stop code from running, but no more: five
    bytes make that unpickler clear a 64 GiB memo, and a deep tuple used as a key overflows the C
    stack. So this runs the few opcodes of plain data itself. The result may hold cycles.
    If the data was compressed, the work is bounded by its `stored_size`.
    """
    if not data.endswith(pickle.STOP):
        raise DataError("the pickle is truncated")
    limits = MAX_VALUES, MAX_CONTAINERS, _TOO_MANY
    if stored_size is not None:
        opcodes = _FREE_OPCODES + _OPCODES_PER_STORED_BYTE * stored_size
        if opcodes < MAX_VALUES:
            limits = opcodes, min(MAX_CONTAINERS, opcodes // _OPCODES_PER_CONTAINER), TOO_COMPRESSED
    try:
        return _run_pickle(data, *limits)
    except (IndexError, struct.error, TypeError, AttributeError, UnicodeDecodeError):
        raise DataError("the pickle is damaged or truncated") from None


_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_F64 = struct.Struct(">d").unpack_from
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False}
_TUPLE_LENGTHS = {
    pickle.EMPTY_TUPLE[0]: 0,
    pickle.TUPLE1[0]: 1,
    pickle.TUPLE2[0]: 2,
    pickle.TUPLE3[0]: 3,
}
_CLASS_OPCODES = (
    pickle.GLOBAL + pickle.STACK_GLOBAL + pickle.INST + pickle.EXT1 + pickle.EXT2 + pickle.EXT4
)


def _run_pickle(data: bytes, max_opcodes: int, max_containers: int, too_many: str) -> Any:
    stack: list[Any] = []
    suspended: list[list[Any]] = []  # The stacks below each open MARK.
    memo: list[Any] = []
    long_texts: dict[str, str] = {}  # Equal texts become one, and so compare at once.
    containers = 0
    at = 2
    # Literal opcodes, commonest first: this loop runs some twenty times for each event.
    for _ in range(max_opcodes):
        opcode = data[at]
        at += 1
        if opcode == 0x68:  # BINGET
            stack.append(memo[data[at]])
            at += 1
        elif opcode == 0x6A:  # LONG_BINGET
            stack.append(memo[_U32(data, at)[0]])
            at += 4
        elif opcode == 0x94:  # MEMOIZE
            memo.append(stack[-1])
        elif opcode == 0x4B:  # BININT1
            stack.append(data[at])
            at += 1
        elif opcode == 0x8A:  # LONG1
            start, at = at + 1, at + 1 + data[at]
            stack.append(int.from_bytes(data[start:at], "little", signed=True))
        elif opcode == 0x28:  # MARK
            suspended.append(stack)
            stack = []
            if len(suspended) > MAX_DEPTH:
                raise DataError(TOO_DEEP)
        elif opcode == 0x7D or opcode == 0x5D:  # EMPTY_DICT, EMPTY_LIST
            stack.append({} if opcode == 0x7D else [])
            containers += 1
            if containers > max_containers:
                break
        elif opcode == 0x75:  # SETITEMS
            items, stack = stack, suspended.pop()
            _set_items(stack[-1], items)
        elif opcode == 0x4A:  # BININT
            stack.append(_I32(data, at)[0])
            at += 4
        elif opcode == 0x4D:  # BININT2
            stack.append(data[at] | data[at + 1] << 8)
            at += 2
        elif opcode == 0x65:  # APPENDS
            items, stack = stack, suspended.pop()
            stack[-1].extend(items)
        elif opcode == 0x8C:  # SHORT_BINUNICODE
            start, at = at + 1, at + 1 + data[at]
            stack.append(data[start:at].decode("utf-8", "surrogatepass"))
        elif opcode == 0x58:  # BINUNICODE
            start, at = at + 4, at + 4 + _U32(data, at)[0]
            text = data[start:at].decode("utf-8", "surrogatepass")
            stack.append(long_texts.setdefault(text, text))
        elif opcode == 0x71 or opcode == 0x72:  # BINPUT, LONG_BINPUT
            start, at = at, at + (1 if opcode == 0x71 else 4)
            if int.from_bytes(data[start:at], "little") != len(memo):
                raise IndexError("picklers fill the memo in order")
            memo.append(stack[-1])
        elif opcode in _TUPLE_LENGTHS or opcode == 0x74:  # TUPLE
            if opcode == 0x74:
                items, stack = stack, suspended.pop()
            else:
                items = [stack.pop() for _ in range(_TUPLE_LENGTHS[opcode])][::-1]
            stack.append(tuple(items))
            containers += 1
            if containers > max_containers:
                break
        elif opcode in _CONSTANTS:
            stack.append(_CONSTANTS[opcode])
        elif opcode == 0x61:  # APPEND
            item = stack.pop()
            stack[-1].append(item)
        elif opcode == 0x73:  # SETITEM
            value, key = stack.pop(), stack.pop()
            _set_items(stack[-1], [key, value])
        elif opcode == 0x47:  # BINFLOAT
            stack.append(_F64(data, at)[0])
            at += 8
        elif opcode == 0x95:  # FRAME, a hint for buffering
            at += 8
        elif opcode == 0x2E:  # STOP
            if at < len(data):
                raise DataError("more data follows the pickle; a file holds one snapshot")
            return stack.pop()
        elif opcode in _CLASS_OPCODES:
            raise DataError("the pickle refers to a class or function; a snapshot is plain data")
        else:
            raise DataError(f"the pickle is damaged, or not plain data, at byte {at - 1:,}")
    raise DataError(too_many)


def _set_items(record: dict[str, Any], items: list[Any]) -> None:
    for index in range(0, len(items), 2):
        key = items[index]
        if type(key) is not str:
            # Keys become text, as in JSON: any other hash can be made slow, or to collide.
            if isinstance(key, dict | list | tuple):
                raise DataError("not a memory snapshot: a dict key is neither text nor a number")
            key = str(key)
        record[key] = items[index + 1]
