"""The model, its optimizer and the Lightning module. They know no Hydra and no results folder."""
