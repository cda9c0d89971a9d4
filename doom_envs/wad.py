"""Reads the palette and the map names of WAD files."""

import struct
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np


def read_palette(wads: tuple[Path, ...]) -> np.ndarray:
    """The `(256, 3)` RGB palette. As in the engine, the last WAD that has one takes precedence."""
    for wad in reversed(wads):
        if (offset := dict(_read_directory(wad)).get("PLAYPAL")) is not None:
            return np.fromfile(wad, np.uint8, 768, offset=offset).reshape(256, 3)
    raise ValueError(f"There is no palette (PLAYPAL) in {wads[0]}")


def list_maps(wads: tuple[Path, ...]) -> list[str]:
    """The sorted, upper-case names of the maps in `wads`."""
    lump_pairs = (pair for wad in wads for pair in pairwise(_read_directory(wad)))
    return sorted({name for (name, _), (next_name, _) in lump_pairs if next_name in ("THINGS", "TEXTMAP")})


def _read_directory(wad: Path) -> list[tuple[str, int]]:
    """The name and offset of each lump."""
    with wad.open("rb") as file:
        header = file.read(12)
        if len(header) < 12 or header[:4] not in (b"IWAD", b"PWAD"):
            raise ValueError(f"{wad} is not a WAD file")
        lump_count, offset = struct.unpack_from("<II", header, 4)
        file.seek(offset)
        if offset + 16 * lump_count > wad.stat().st_size:
            raise ValueError(f"{wad} is truncated: its directory of {lump_count} lumps ends after the file")
        return _parse_directory(file.read(16 * lump_count))


@lru_cache(maxsize=8)
def _parse_directory(entries: bytes) -> list[tuple[str, int]]:
    lumps = struct.iter_unpack("<II8s", entries)
    return [(name.partition(b"\0")[0].decode("latin-1").upper(), offset) for offset, _, name in lumps]
