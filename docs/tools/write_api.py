"""Writes docs/api.md from the docstrings. `make docs` runs it, and a test fails when the page is out of date."""

from pathlib import Path

import griffe
import griffe2md

ROOT = Path(__file__).resolve().parents[2]
INTRODUCTION = """<!-- `make docs` writes this page from the docstrings, so edit those. -->

# API reference

This page lists all that is public. Everything else, `torch.ops.addnorm` included, is private and may change.
The examples assume `import blocks, torch` and `from torch import nn`.
"""
# A name is followed by those of its methods and attributes that are public too.
SECTIONS = {
    "Norm modules": ["LayerNorm", "RMSNorm", "PostNormResidual", "DyT"],
    "Functions": ["layer_norm", "layer_norm_forward", "rms_norm", "post_norm_residual", "add_norm"],
    "Building a model": [
        "SublayerWrapper forward read write each_stream scale_init_",
        "final_norm",
        "residual_parameters",
        "parallelize",
        "Stack forward scale_init_",
        "TransformerBlock",
        "TransformerStack forward new_cache",
    ],
    "Orderings and designs": [
        "Ordering",
        "Position index steps",
        "HyperConnections",
        "ManifoldHyperConnections",
        "IdentityHyperConnections",
        "AttentionResiduals",
        "GatedStreams",
        "Design terms carries is_first read write end summary each_stream",
        "Site norm parameter",
    ],
    "Changing an existing model": ["convert", "revert", "rewire", "from_pretrained"],
    "Diagnostics and trained models": [
        "experiments.diagnostics.BlockMonitor start stop",
        "experiments.diagnostics.loss_rises",
        "experiments.diagnostics.output_change",
        "experiments.trained.load_model",
    ],
}
STYLE: griffe2md.ConfigDict = {
    "heading_level": 3,
    "inherited_members": False,
    "line_length": 110,
    "members_order": "source",
    "show_bases": False,
    "show_object_full_path": False,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "summary": False,
}


def page() -> str:
    # `experiments/` lies beside `blocks/` in the repository, and installs inside it.
    loader = griffe.GriffeLoader(
        search_paths=[ROOT], docstring_parser="google", docstring_options={"warnings": False}, allow_inspection=False
    )
    blocks, experiments = loader.load("blocks"), loader.load("experiments")
    blocks.members["experiments"] = experiments
    contents, parts = [], []
    for title, entries in SECTIONS.items():
        parts.append(f"## {title}")
        if title == "Functions":
            parts.append(blocks["functional"].docstring.value)
        links = []
        for path, *members in map(str.split, entries):
            documented = blocks[path].final_target if blocks[path].is_alias else blocks[path]
            links.append(f"[`{documented.name}`](#{documented.name.lower()})")
            for part in documented, *(documented[member] for member in members):
                _drop_private_details(part)
            style = STYLE | {"members": members or False}
            parts.append(griffe2md.render_object_docs(documented, style, format_md=True).strip())
        contents.append(f"- {title}: {', '.join(links)}")
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(contents), *parts]) + "\n"


def _drop_private_details(documented: griffe.Object) -> None:
    """Many annotations are private aliases, so the descriptions say in words what an argument takes."""
    for section in documented.docstring.parsed:
        if section.kind == "parameters":
            for parameter in section.value:
                parameter.annotation = None
    if constructor := documented.members.get("__init__"):
        public = [parameter for parameter in constructor.parameters if not parameter.name.startswith("_")]
        constructor.parameters = griffe.Parameters(*public)


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(page(), encoding="utf-8")
