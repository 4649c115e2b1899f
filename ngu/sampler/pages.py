"""Who holds which page of the KV cache. Only integers: the tensors are the runner's."""

import heapq
from collections.abc import Iterable, Sequence

SCRATCH = 0  # the page that padding rows write to


class Pages:
    """Reference-counted pages, and an index of the prompt prefixes that they hold."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        self.holders: dict[int, int] = {}
        self.prefixes: dict[tuple[int, ...], int] = {}  # (page before, *tokens) -> page
        self._unused = SCRATCH + 1  # pages from here on have never been handed out
        self._freed: list[int] = []  # a heap: low pages first, so the rest is never touched

    @property
    def free(self) -> int:
        return self.count - 1 - len(self.holders)

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        pages = [heapq.heappop(self._freed) for _ in range(min(count, len(self._freed)))]
        fresh = count - len(pages)
        pages += range(self._unused, self._unused + fresh)
        self._unused += fresh
        self.hold(pages)
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                heapq.heappush(self._freed, page)

    def find(self, prompt: Sequence[int]) -> list[int]:
        """The pages that already hold the start of `prompt`."""
        pages = [SCRATCH]
        for start in range(0, len(prompt), self.size):
            page = self.prefixes.get((pages[-1], *prompt[start : start + self.size]))
            if page is None:
                break
            pages.append(page)
        return pages[1:]

    def extend(self, prompt: Sequence[int], found: list[int]) -> list[int]:
        """Hold pages for all of `prompt`: those found, and new ones that later prompts may share.

        Even a part-filled last page is shared, because completions have pages of their own.
        """
        self.hold(found)
        pages = [SCRATCH, *found]
        for start in range(len(found) * self.size, len(prompt), self.size):
            [page] = self.take(1)
            self.prefixes[pages[-1], *prompt[start : start + self.size]] = page
            self.hold([page])  # for the index
            pages.append(page)
        return pages[1:]

    def forget(self) -> None:
        """Empty the index. Running sequences keep their pages."""
        self.release(self.prefixes.values())
        self.prefixes.clear()

    def restore(self, prefixes: dict[tuple[int, ...], int], held: Iterable[int]) -> None:
        self.prefixes, self.holders = prefixes, {}
        self.hold([*prefixes.values(), *held])
        self._unused = max(self.holders, default=SCRATCH) + 1
        self._freed = [
            page for page in range(SCRATCH + 1, self._unused) if page not in self.holders
        ]
