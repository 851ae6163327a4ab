from checkpoint.conftest import without_compilers  # noqa: F401
