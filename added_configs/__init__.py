"""The options added since the first release. Hydra looks here last, so that a user's file of the same name wins."""
