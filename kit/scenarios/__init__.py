"""Ordinary training scripts that the notebooks run. They never import kit."""
