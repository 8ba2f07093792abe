"""Exact path-dependent SHAP values."""
