"""Chat and bulk work on one fleet: priorities, groups and affinity. See docs/performance.md."""
