"""Generates the tables and the chart of docs/performance.md, and the README's headlines, from bench/results/."""
