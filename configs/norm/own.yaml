# With architecture=huggingface, the family keeps its own norm. Any other model takes this for `layer`.
name: own
