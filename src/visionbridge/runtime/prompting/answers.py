"""The text of an LLM's answer: every token that is content, and none that only ends the turn."""

from collections.abc import Callable, Collection, Sequence


class AnswerReader:
    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Collection[int], ends: Collection[int]) -> None:
        """`stops` end an answer. `ends` are those of them that are special tokens, and so are not part of its text."""
        self._decode, self.stops, self._ends = decode, frozenset(stops), frozenset(ends)

    def is_whole(self, ids: Sequence[int]) -> bool:
        """False if generation was stopped by a limit on its length."""
        return ids[-1] in self.stops

    def text(self, ids: Sequence[int]) -> str:
        return self._decode([id for id in ids if id not in self._ends])

    def stream(self, stop_strings: Sequence[str] = ()) -> "TextStream":
        return TextStream(self.text, stop_strings)


class TextStream:
    """Gives an answer's text as its tokens come. It holds back half of a character, and the start of a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], stop_strings: Sequence[str]) -> None:
        self._decode, self._stop_strings = decode, stop_strings
        # A token's text depends on the one before it, so new tokens are decoded after those that were read last.
        self._read: list[int] = []
        self._unread: list[int] = []
        self._held = ""
        self.has_stopped = False
        """A stop string was found. It is not part of the text."""

    def add(self, token: int, is_last: bool = False) -> str:
        """The text that is now certain."""
        self._unread.append(token)
        before, after = self._decode(self._read), self._decode(self._read + self._unread)
        if is_last or (len(after) > len(before) and not after.endswith("\ufffd")):
            self._held += after[len(before) :]
            self._read, self._unread = self._unread, []
        text = self._held
        if places := [place for stop in self._stop_strings if (place := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(places)]
        starts = range(len(text)) if not is_last else ()
        certain = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stop_strings)), len(text))
        self._held = text[certain:]
        return text[:certain]
