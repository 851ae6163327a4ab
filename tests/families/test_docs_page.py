import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_of_models_is_current():
    page = runpy.run_path(str(DOCS / "generate_models.py"))["page"]()
    current = (DOCS / "models.md").read_text(encoding="utf-8")
    assert current == page, "run python docs/generate_models.py"
