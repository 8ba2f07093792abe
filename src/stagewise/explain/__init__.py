"""SHAP values: path-dependent, and interventional."""
