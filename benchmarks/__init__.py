"""blockforge beside other libraries. Run `python -m benchmarks --help` in the checkout."""
