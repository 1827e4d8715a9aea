"""Suites that check answers and record no figures."""
