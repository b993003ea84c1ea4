"""What a kernel prints, kept to a readable size."""

from ..errors import plural

LIMIT = 16_000
LATER_CALLS = b"\0later calls\0"
"""The worker prints this after a kernel's first call."""


class Log:
    """Keeps the start and the end. Lines that later calls only repeat are counted, not kept."""

    def __init__(self) -> None:
        self._head, self._tail, self._partial = bytearray(), bytearray(), b""
        self._seen: set[bytes] = set()
        self._later = False
        self._repeats = self._dropped = 0

    def add(self, data: bytes) -> None:
        first, marker, rest = data.partition(LATER_CALLS)
        *lines, self._partial = (self._partial + first).split(b"\n")
        if self._partial and (marker or len(self._partial) > LIMIT):
            lines.append(self._partial)
            self._partial = b""
        for line in lines:
            if self._later and line in self._seen:
                self._repeats += 1
            elif not self._tail and len(self._head) < LIMIT // 2:
                self._seen.add(line)
                room = LIMIT // 2 - len(self._head)
                self._head += (line + b"\n")[:room]
                self._tail += (line + b"\n")[room:]
            else:
                self._tail += line + b"\n"
        excess = max(len(self._tail) - LIMIT // 2, 0)
        self._dropped += excess
        del self._tail[:excess]
        if marker:
            self._later = True
            self.add(rest)

    def text(self) -> str:
        if self._partial:
            self.add(b"\n")
        gap = f"\n[{plural(self._dropped, 'byte')} left out]\n".encode() if self._dropped else b""
        repeats = f"[later calls repeated {plural(self._repeats, 'line')}]" if self._repeats else ""
        return ((self._head + gap + self._tail).decode(errors="replace") + repeats).rstrip()
