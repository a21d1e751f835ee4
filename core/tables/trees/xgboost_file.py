"""Writes a forest in XGBoost's JSON model format."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedledger.tables.target import LabelTarget
from fedledger.tables.trees.binning import FeatureBins
from fedledger.tables.trees.forest import LEAF, Forest
from fedledger.tables.trees.histograms import base_margin

_NO_PARENT = 2**31 - 1
_ABOVE_ALL = float(np.finfo(np.float32).max)


def xgboost_file(forest: Forest, features: Sequence[FeatureBins], target: LabelTarget) -> bytes:
    """Returns the model for `xgboost.Booster(model_file=...)`.

    XGBoost's fields for Hessian sums and gains hold constants. The attributes `classes` and `categories` give, as JSON,
    the texts that the outputs and the category codes stand for.
    """
    trees, outputs = len(forest.roots), target.outputs
    categories = {feature.name: feature.categories for feature in features if feature.categories is not None}
    objective, base_score = _objective(target)
    learner = {
        "attributes": {"classes": json.dumps(target.classes), "categories": json.dumps(categories)},
        "feature_names": [feature.name for feature in features],
        "feature_types": ["float" if feature.categories is None else "c" for feature in features],
        "gradient_booster": {
            "name": "gbtree",
            "model": {
                "cats": _category_names(features),
                "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(trees)},
                "iteration_indptr": list(range(0, trees + 1, outputs)),
                "tree_info": [tree % outputs for tree in range(trees)],
                "trees": [_tree(forest, tree, features) for tree in range(trees)],
            },
        },
        "learner_model_param": {
            "base_score": repr(base_score),
            "boost_from_average": "0",
            "num_class": str(outputs if outputs > 1 else 0),
            "num_feature": str(len(features)),
            "num_target": "1",
        },
        "objective": objective,
    }
    return json.dumps({"learner": learner, "version": [3, 1, 0]}, separators=(",", ":"), ensure_ascii=False).encode()


def _objective(target: LabelTarget) -> tuple[dict[str, Any], float]:
    if target.outputs > 1:
        return {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": str(target.outputs)}}, 0.0
    weighting = {"reg_loss_param": {"scale_pos_weight": "1"}}
    if target.classes:
        return {"name": "binary:logistic"} | weighting, 0.5
    return {"name": "reg:squarederror"} | weighting, base_margin(target)


def _category_names(features: Sequence[FeatureBins]) -> dict[str, Any]:
    """The table by which XGBoost gives a data frame's categories the model's codes."""
    if not any(feature.categories for feature in features):
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    texts = [[category.encode() for category in feature.categories or []] for feature in features]
    return {
        "enc": [
            {
                "offsets": np.cumsum([0, *map(len, own)]).tolist() if own else [],
                "values": np.frombuffer(b"".join(own), np.int8).tolist(),
            }
            for own in texts
        ],
        "feature_segments": np.cumsum([0, *map(len, texts)]).tolist(),
        "sorted_idx": [index for own in texts for index in sorted(range(len(own)), key=own.__getitem__)],
    }


def _tree(forest: Forest, tree: int, features: Sequence[FeatureBins]) -> dict[str, Any]:
    nodes, parents = [int(forest.roots[tree])], [_NO_PARENT]
    lefts, conditions, default_left = [], [], []
    right_categories: dict[int, list[int]] = {}
    for place, node in enumerate(nodes):
        if forest.feature[node] == LEAF:
            lefts.append(-1)
            conditions.append(float(forest.value[node]))
            default_left.append(0)
            continue
        feature = features[forest.feature[node]]
        goes_left = forest.left_bins(node)[: feature.count.size]
        lefts.append(len(nodes))
        default_left.append(int(goes_left[-1]))
        if feature.categories is None:
            conditions.append([*feature.edges, _ABOVE_ALL][np.count_nonzero(goes_left[:-1]) - 1])
        else:
            conditions.append(0.0)
            right_categories[place] = np.flatnonzero(~goes_left[:-1]).tolist() or [len(feature.categories)]
        nodes += [int(forest.left[node]), int(forest.left[node]) + 1]
        parents += [place, place]
    sizes = [len(listed) for listed in right_categories.values()]
    return {
        "id": tree,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(features)),
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
        "parents": parents,
        "left_children": lefts,
        "right_children": [left + 1 if left > 0 else -1 for left in lefts],
        "split_indices": np.maximum(forest.feature[nodes], 0).tolist(),
        "split_conditions": conditions,
        "split_type": [int(place in right_categories) for place in range(len(nodes))],
        "default_left": default_left,
        "categories_nodes": list(right_categories),
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        "categories_sizes": sizes,
        "categories": [code for listed in right_categories.values() for code in listed],
        "base_weights": forest.value[nodes].tolist(),
        "loss_changes": [0.0] * len(nodes),
        "sum_hessian": [1.0] * len(nodes),
    }
