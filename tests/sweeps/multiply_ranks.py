"""Makes the recordings of a large job from those of a real one with two ranks.

The real rank 1 becomes the odd one out, and every other rank is a copy of the real rank 0. The real
job must have been recorded with a `keep` of at most 4MB, which leaves its blocks room to grow.
"""

import argparse
import importlib
import struct
from collections.abc import Iterator
from pathlib import Path

# See docs/format.md for these.
SLOT = 256 << 10
FILE_HEADER = struct.Struct("<8sIIQ40s")
WRITER = struct.Struct("<QQ16sQ56sii88s")
BLOCK_HEADER = struct.Struct("<4sIQQ24siI")
HEADERS_END = 4096


def checksum(data: bytes) -> int:
    return int(importlib.import_module("xxhash").xxh3_64_intdigest(data))


def blocks_in(recording: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each block's header and records."""
    slot = FILE_HEADER.unpack_from(recording)[2]
    for start in range(HEADERS_END, len(recording), slot):
        at = start
        while at + BLOCK_HEADER.size <= min(start + slot, len(recording)) and recording[at] != 0:
            records = at + BLOCK_HEADER.size
            end = records + BLOCK_HEADER.unpack_from(recording, at)[1]
            yield recording[at:records], recording[records:end]
            at = (end + 7) // 8 * 8


def in_larger_group(records: bytes, ranks: int) -> bytes:
    """Rewrites the symbol that lists the default group's members, whose id has one or two bytes."""
    old, new = b"0:2:1,.", f"0:{ranks}:1,.".encode()
    before, found, after = records.partition(old)
    if not found:
        return records
    id_size = 1 if before[-2] == len(old) + 1 else 2
    length = bytes([id_size + len(new)])
    return before[: -id_size - 1] + length + before[-id_size:] + new + after


def write_as_rank(recording: bytes, path: Path, rank: int, ranks: int) -> None:
    blocks = list(blocks_in(recording))
    magic, version, slot, _, signs = FILE_HEADER.unpack_from(recording)
    if slot == SLOT:
        raise ValueError("record the real job with keep=4MB")
    _, own_id, kin, _, process, _, _, rest = WRITER.unpack_from(recording, FILE_HEADER.size)
    name = checksum(path.name.encode())
    writer = WRITER.pack(0, own_id ^ rank << 8, kin, name, process, rank, ranks, rest)[8:]
    length = HEADERS_END + len(blocks) * SLOT
    with path.open("wb") as file:
        file.write(FILE_HEADER.pack(magic, version, SLOT, length, signs))
        file.write(struct.pack("<Q", checksum(writer)) + writer)
        file.write(recording[file.tell() : HEADERS_END])  # the manifest
        for number, (header, old_records) in enumerate(blocks):
            state, *_, origin, _, details = BLOCK_HEADER.unpack(header)
            records = in_larger_group(old_records, ranks)
            own_sum = checksum(origin + struct.pack("<iI", rank, details))
            sums = checksum(records), own_sum
            file.seek(HEADERS_END + number * SLOT)
            file.write(
                BLOCK_HEADER.pack(state, len(records), *sums, origin, rank, details) + records
            )
        file.truncate(length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "real", type=Path, help="the folder with run.rank0.trace and run.rank1.trace"
    )
    parser.add_argument("target", type=Path)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--odd", type=int, default=617, help="the new number of rank 1")
    arguments = parser.parse_args()
    usual, odd = ((arguments.real / f"run.rank{rank}.trace").read_bytes() for rank in (0, 1))
    arguments.target.mkdir(parents=True)
    for rank in range(arguments.ranks):
        path = arguments.target / f"run.rank{rank}.trace"
        write_as_rank(odd if rank == arguments.odd else usual, path, rank, arguments.ranks)


if __name__ == "__main__":
    main()
