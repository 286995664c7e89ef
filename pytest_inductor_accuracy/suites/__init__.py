"""The built-in models. Only `catalog` may be imported by pytest; the loaders need torch."""
