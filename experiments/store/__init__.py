"""What is on disk: run names, atomic files, and reading runs back."""
