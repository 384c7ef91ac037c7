# Our own model, for a sweep beside a user's.
name: transformer
