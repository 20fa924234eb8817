"""Each token's own text and bytes."""

import re
from typing import Any, NamedTuple

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(0x100) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + rank): byte for rank, byte in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


class Token(NamedTuple):
    text: str  # If it is partial, its bytes as escapes.
    data: bytes
    is_partial: bool  # It has a part of a character.


class TokenTable(dict[int, Token]):
    """Maps an id to its token, which is worked out when it is first asked for."""

    def __init__(self, backend_tokenizer: Any) -> None:
        self._backend = backend_tokenizer
        # A leading space may show only after another token.
        self._before = backend_tokenizer.encode("a", add_special_tokens=False).ids[-1:]
        self._text_before = backend_tokenizer.decode(self._before, False)

    def __missing__(self, id: int) -> Token:
        text = self._backend.decode([*self._before, id], False).removeprefix(self._text_before)
        data = self._own_bytes(id, text) if REPLACEMENT in text else text.encode()
        try:
            token = Token(data.decode(), data, False)
        except UnicodeDecodeError:
            token = Token("".join(f"\\x{byte:02x}" for byte in data), data, True)
        self[id] = token
        return token

    def _own_bytes(self, id: int, text: str) -> bytes:
        piece = self._backend.id_to_token(id)
        if fallback := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        if all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()
