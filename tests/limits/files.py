"""Pickles and the files around them, spelled out so that they can be what no writer makes."""

import io
import struct
import zipfile
from pathlib import Path

from limits.capped import put

REMEMBER, RECALL = b"q\x00", b"h\x00"


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value.encode()


def number(value):
    return b"\x8a\x08" + struct.pack("<q", value)


def sizes(values):
    return b"(" + b"".join(map(number, values)) + b"t"


def instance(**fields):
    entries = b"".join(text(name) + value for name, value in fields.items())
    return b"cm\nC\n)R}(" + entries + b"ub"


def tensor(shape, strides, *, key="0", num_stored=1, more=b""):
    storage = b"(" + text("storage") + b"ctorch\nByteStorage\n" + text(key) + text("cpu")
    view = number(num_stored) + b"tQK\x00" + sizes(shape) + sizes(strides)
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + b"\x89}" + more + b"tR"


def zipped(value, storages=(b"\0",), compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        archive.writestr("a/data.pkl", value + b".")
        for key, content in enumerate(storages):
            archive.writestr(f"a/data/{key}", content)
    return buffer.getvalue()


def torch_file(value, **options):
    return put("a.pt", zipped(value, **options))


def dcp_folder(data, names, *, shape=None, is_zstd=False, extra=b""):
    """Entries that are all stored as `data`: values, or tensors of `shape` that are not tied."""
    described, places = b"", b""
    for count, name in enumerate(names):
        offset, entry = b"N", instance()
        if shape is not None:
            offset = sizes([0] * len(shape))
            chunks = b"](" + instance(offsets=offset, sizes=sizes(shape)) + b"e"
            dtype = instance(dtype=b"ctorch\nuint8\n")
            entry = instance(size=sizes(shape), chunks=chunks, properties=dtype)
        # A zip may be followed by a few more bytes, which makes each chunk's place its own.
        length = number(len(data) + (count if shape and not is_zstd else 0))
        place = {"relative_path": text("data"), "offset": number(0), "length": length}
        place["transform_descriptors"] = b"](" + text("stream.zstd/1") * is_zstd + b"e"
        described += text(name) + entry
        places += instance(fqn=text(name), offset=offset) + instance(**place)
    tables = {"state_dict_metadata": described, "storage_data": places + extra}
    index = instance(**{name: b"}(" + entries + b"u" for name, entries in tables.items()})
    put("dcp/.metadata", index + b".")
    put("dcp/data", data + bytes(len(names) if shape else 0))
    return "dcp"


def pack(ids=b"](K\x05K\x06e", more=b""):
    lists = {"input_ids": ids, "loss_mask": b"](\x88\x88e", "seq_start_id": b"](K\x00e"}
    return b"}(" + b"".join(text(key) + value for key, value in lists.items()) + more + b"u"


def npy_file(packs, *, size=None):
    header = f"{{'descr': '|O', 'fortran_order': False, 'shape': ({len(packs)},), }}\n".encode()
    start = b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header
    return put("a.npy", start + b"](" + b"".join(packs) + b"e.", size=size)


def token_file(lengths, *, prefix="a", per_document=2):
    """Zeros of type `uint16`, which take no room."""
    offsets = [2 * sum(lengths[:at]) for at in range(len(lengths))]
    starts = [*range(0, len(lengths), per_document), len(lengths)]
    layout = f"<QBQQ{len(lengths)}i{len(lengths)}q{len(starts)}q"
    numbers = [1, 8, len(lengths), len(starts), *lengths, *offsets, *starts]
    Path(f"{prefix}.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack(layout, *numbers))
    put(f"{prefix}.bin", b"", size=2 * sum(lengths))
    return prefix
