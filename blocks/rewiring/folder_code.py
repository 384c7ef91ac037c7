"""This model was rewired with addnorm. With trust_remote_code=True, transformers runs this file to load it."""

try:
    from blocks.rewiring.auto import __getattr__  # noqa: F401 (it gives each Auto class's stand-in)
except ImportError as error:
    raise ImportError("This model was rewired with addnorm, so loading it needs addnorm 0.4 or later.") from error
