"""Benchmarks and accuracy checks. Run them from the top of the checkout: python -m bench --help."""
