from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES, PROGRAMS = ROOT / "tests/fixtures", ROOT / "tests/programs"
