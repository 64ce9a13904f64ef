"""Placement by brute force: lists, searched from end to end."""

from dataclasses import dataclass

UNIT = 512
SMALL_MAX = 1 << 20


def rounded(size):
    return -(-size // UNIT) * UNIT


@dataclass
class Piece:
    segment: int
    offset: int
    size: int
    arena: int
    free: bool = True


class Model:
    def __init__(self):
        self.pieces = []
        self.large = []  # by segment
        self.heirs = {}

    def add_segment(self, size, large, arena):
        self.pieces.append(Piece(len(self.large), 0, size, arena))
        self.large.append(large)

    def take(self, size, arena):
        size = rounded(size)
        fits = [
            piece
            for piece in self.pieces
            if piece.free
            and piece.arena == arena
            and piece.size >= size
            and self.large[piece.segment] == (size > SMALL_MAX)
        ]
        if not fits:
            return None
        best = min(fits, key=lambda piece: (piece.size, piece.segment, piece.offset))
        self._cut(best.segment, best.offset + size)
        best.free = False
        return best

    def free(self, piece):
        piece.free = True
        self._merge()

    def retire(self, arena, heir):
        self.heirs[arena] = heir
        self._merge()

    def best_run(self, size, large):
        """The least stretch of free pieces, whoever they belong to."""
        runs = []
        for piece in self.pieces:
            if piece.free and self.large[piece.segment] == large:
                if runs and runs[-1][1] == piece.segment and sum(runs[-1][::2]) == piece.offset:
                    runs[-1][0] += piece.size
                else:
                    runs.append([piece.size, piece.segment, piece.offset])
        return min((tuple(run) for run in runs if run[0] >= size), default=None)

    def assign(self, segment, offset, size, arena):
        self._cut(segment, offset)
        self._cut(segment, offset + size)
        for piece in self.pieces:
            if piece.segment == segment and offset <= piece.offset < offset + size:
                piece.arena = arena
        self._merge()

    def idle_segments(self):
        busy = {piece.segment for piece in self.pieces if not piece.free}
        return {piece.segment for piece in self.pieces} - busy

    def remove(self, segment):
        self.pieces = [piece for piece in self.pieces if piece.segment != segment]

    def _cut(self, segment, at):
        for index, piece in enumerate(self.pieces):
            if piece.segment == segment and piece.offset < at < piece.offset + piece.size:
                rest = Piece(segment, at, piece.offset + piece.size - at, piece.arena)
                piece.size -= rest.size
                self.pieces.insert(index + 1, rest)
                return

    def _merge(self):
        merged = []
        for piece in self.pieces:
            while piece.free and piece.arena in self.heirs:
                piece.arena = self.heirs[piece.arena]
            last = merged[-1] if merged else None
            alike = last and (last.segment, last.arena) == (piece.segment, piece.arena)
            if alike and last.free and piece.free:
                last.size += piece.size
            else:
                merged.append(piece)
        self.pieces = merged
