"""The weights of the bundled miniatures. `benchmarks/miniature/recipe.py` made them."""
