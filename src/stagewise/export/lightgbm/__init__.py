"""A model as a LightGBM text model, which reads the matrix of `features.read_features`."""

import json
import re
from collections.abc import Iterator

from stagewise.export.lightgbm.features import Feature, list_features
from stagewise.export.lightgbm.trees import write_trees
from stagewise.export.plan import Plan
from stagewise.losses.links import LogitLink, LogLink
from stagewise.names import one_line

_IDENTITY_OBJECTIVES = {
    "absolute_error": "regression_l1",
    "huber": "huber",
    "quantile": "quantile",
    "ndcg": "lambdarank",
}
_UNSAFE_IN_NAME = re.compile(r'[\s",:=\[\]{}\\]')
"""Spaces part the names, and LightGBM copies them into JSON without escaping anything."""


def write_lightgbm(plan: Plan) -> Iterator[str]:
    """Yield the parts of the file."""
    forest, features, objective = plan.model.forest, list_features(plan.model), _objective(plan)
    trees = enumerate(write_trees(forest, plan.n_rounds, features))
    sections = [f"Tree={index}\n{section}" for index, section in trees]
    header = {
        "version": "v4",
        "num_class": forest.n_outputs,
        "num_tree_per_iteration": forest.n_outputs,
        "label_index": 0,
        "max_feature_idx": len(features) - 1,
        **({"objective": objective} if objective else {}),
        "feature_names": " ".join(_name_features(features)),
        "feature_infos": " ".join(map(_describe_range, features)),
        "tree_sizes": " ".join(str(len(section)) for section in sections),
    }
    yield "tree\n" + "".join(f"{key}={value}\n" for key, value in header.items()) + "\n"
    yield from sections
    # shap takes the link from the parameters.
    yield "end of trees\n\nparameters:\n[boosting: gbdt]\n"
    yield f"[objective: {(objective or 'custom').split()[0]}]\n[num_class: {forest.n_outputs}]\n"
    levels = [feature.categories.levels for feature in features if feature.categories]
    yield f"\nend of parameters\n\npandas_categorical:{json.dumps(levels)}\n"


def _objective(plan: Plan) -> str | None:
    """Return the objective whose link gives our predictions, or else one that applies none."""
    link, n_outputs, loss = plan.link, plan.model.forest.n_outputs, plan.model.settings["loss"]
    if isinstance(link, LogitLink):
        if n_outputs == 1:
            return f"binary sigmoid:{link.scale:.17g}"
        if plan.outputs.kind != "class":
            return f"multiclassova num_class:{n_outputs} sigmoid:{link.scale:.17g}"
        if link.is_multinomial and link.scale == 1:
            return f"multiclass num_class:{n_outputs}"
    if n_outputs > 1:  # LightGBM would apply any other link to the first output alone.
        return None
    if isinstance(link, LogLink) and not plan.shift:
        return loss if loss in ("gamma", "tweedie") else "poisson"
    return _IDENTITY_OBJECTIVES.get(loss, "regression")


def _name_features(features: list[Feature]) -> list[str]:
    names: dict[str, None] = {}
    for at, feature in enumerate(features):
        # The name of a sum has a times sign, which JPMML would garble.
        name = _UNSAFE_IN_NAME.sub("_", one_line(feature.name)).replace("_×_", "_*_") or "_"
        while name in names:
            name += f"_{at}"
        names[name] = None
    return list(names)


def _describe_range(feature: Feature) -> str:
    if feature.categories is None:
        return "[-inf:inf]"
    return ":".join(map(str, range(-1, len(feature.categories.levels))))
