"""Suites that measure Steppe alone. An entry's keys are the headings of its table in docs/performance.md."""
