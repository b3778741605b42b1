"""What a release promised, recorded by its own code and checked against today's."""

from pathlib import Path

RELEASE = Path(__file__).parent / "0.1.0"
