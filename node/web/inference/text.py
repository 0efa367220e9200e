"""Turns tokens into text as they come, so that nothing that was shown must be taken back."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MAX_PREFIX = 8


class Detokenizer:
    """A token may hold part of a character, and its leading space depends on the token before."""

    def __init__(self, decode: Decode, before: Sequence[int] = ()) -> None:
        self._decode = decode
        endings = (before[-count:] for count in range(1, _MAX_PREFIX + 1))
        self._start_after(next((each for each in endings if _UNFINISHED not in decode(each)), ()))

    def add(self, token: int) -> str:
        """Return the whole characters that this token completes."""
        self._pending.append(token)
        text = self._decode([*self._prefix, *self._pending])
        piece = text.rstrip(_UNFINISHED)[self._shown :]
        self._shown += len(piece)
        if piece and self._shown == len(text):
            self._start_after(self._pending)
        return piece

    def rest(self) -> str:
        return self._decode([*self._prefix, *self._pending])[self._shown :]

    def _start_after(self, prefix: Sequence[int]) -> None:
        self._prefix = prefix
        self._pending: list[int] = []
        self._shown = len(self._decode(prefix))


class StopStrings:
    """Cuts text before the first stop string, and holds back whatever may begin one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = [each for each in strings if each]
        self._held = ""
        self.is_met = False

    def add(self, piece: str) -> str:
        if self.is_met:
            return ""
        text, self._held = self._held + piece, ""
        if found := [text.index(each) for each in self._strings if each in text]:
            self.is_met = True
            return text[: min(found)]
        end = next((n for n in range(len(text)) if self._may_begin(text[n:])), len(text))
        self._held = text[end:]
        return text[:end]

    def rest(self) -> str:
        return self._held

    def _may_begin(self, ending: str) -> bool:
        return any(each.startswith(ending) for each in self._strings)
