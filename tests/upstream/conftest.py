from sources.conftest import hub  # noqa: F401
