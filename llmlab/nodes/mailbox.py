"""Where a node's neighbour leaves what it hands on. The two ends run on different threads."""

import threading

from llmlab.nodes.parcels import Parcel


class Mailbox:
    """Letters are numbered in the order in which they are taken. `None` calls an errand off."""

    def __init__(self) -> None:
        self.waiting = False
        self._letters: dict[int, Parcel | None] = {}
        self._taken = 0
        self._changed = threading.Condition()

    def put(self, number: int, letter: Parcel | None) -> None:
        with self._changed:
            if number > self._taken:
                self._letters.setdefault(number, letter)
                self._changed.notify()

    def take(self, number: int) -> Parcel | None:
        with self._changed:
            self.waiting = True
            self._changed.wait_for(lambda: number in self._letters)
            self.waiting, self._taken = False, number
            letter = self._letters[number]
            self._letters = {n: each for n, each in self._letters.items() if n > number}
            return letter
