"""A sweep's statistics, its plots and its page."""
