"""Texts and token files, their batches, and the tables of counts that a model has to beat."""
