"""The data, the model and the Lightning module. They know no Hydra and no results folder."""
