"""A model's CycloneDX ML-BOM."""

from typing import Any

from fedledger.auditor.exports.provenance import Provenance


def bill_of_materials(
    provenance: Provenance, name: str, digest: str, metrics: dict[str, float | None]
) -> dict[str, Any]:
    """Returns the ML-BOM of a model file with this name and SHA-256 digest."""
    chain = provenance.chain
    facts = chain.model_dump(exclude={"agreement", "amendments", "contributors", "contributions"}, exclude_none=True)
    facts |= {"agreement": chain.agreement.agreement, "head": provenance.head, "privacy": provenance.privacy}
    facts |= {f"amendment-{number}": amendment.id for number, amendment in enumerate(chain.amendments, 1)}
    data = [
        {
            "type": "data",
            "bom-ref": f"node-{contributor.node}",
            "name": f"The private data of node {contributor.node}",
            "properties": _properties({"address": contributor.address, "rounds": contributor.rounds}),
        }
        for contributor in chain.contributors
    ]
    measured = [{"type": metric, "value": str(value)} for metric, value in metrics.items() if value is not None]
    model = {
        "type": "machine-learning-model",
        "bom-ref": "model",
        "name": name,
        "version": str(chain.round),
        "hashes": [{"alg": "SHA-256", "content": digest}],
        "modelCard": {
            "modelParameters": {"datasets": [{"ref": dataset["bom-ref"]} for dataset in data]},
            "quantitativeAnalysis": {"performanceMetrics": measured},
        },
        "properties": _properties(facts),
    }
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": model},
        "components": data,
    }


def _properties(facts: dict[str, Any]) -> list[dict[str, str]]:
    return [{"name": f"fedledger:{name}", "value": str(value)} for name, value in facts.items()]
