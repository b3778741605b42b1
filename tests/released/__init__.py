"""What each release promised, recorded by its own code and checked against today's."""

from pathlib import Path

# A folder for each release, oldest first.
RELEASES = sorted(
    Path(__file__).parent.glob("[0-9]*"), key=lambda path: list(map(int, path.name.split(".")))
)
