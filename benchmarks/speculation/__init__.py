"""What speculation gains, and what it can cost. See docs/performance.md."""
