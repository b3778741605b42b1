"""What guessing costs on this worker. The unit is the time of the model's step of one row."""

from dataclasses import dataclass

# About this many rows fit in the time that it takes to read the weights. More are slower.
FEW_ROWS = 6


@dataclass(frozen=True)
class Costs:
    early_row: float  # of each of the model's rows up to FEW_ROWS, after the first
    late_row: float  # of each one beyond those
    guess: float = 0.0  # of a drafter's pass over one token
    read: float = 0.0  # of each further token in that pass

    def of_step(self, rows: int) -> float:
        late = max(rows - FEW_ROWS, 0)
        return 1 + self.early_row * (rows - late - 1) + self.late_row * late

    def of_next_row(self, rows: int) -> float:
        return self.early_row if rows < FEW_ROWS else self.late_row

    def of_guesses(self, count: int) -> float:
        """Of one pass, which guesses a token for each of `count` sequences."""
        return self.guess + self.read * (count - 1)
