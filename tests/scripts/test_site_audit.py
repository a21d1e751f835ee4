"""An auditor visits the sites of a deployed federation, with its own key and its own copy of the task."""

from support.chain import AUDITORS, STRANGER, WINDOW
from support.deployment import deployment
from support.projects import LINEAR, command, keystores


def test_a_visit_passes_one_site_and_proves_that_another_ran_other_code(tmp_path):
    config = f'nodes = 2\nrounds = 2\naggregation.rule = "mean"\nmoney.challenge_seconds = {WINDOW}'
    with deployment(tmp_path, config, LINEAR) as federation:
        # The second site's own process trains on a doubled loss, under the agreed files.
        cheat = federation.sites[1]._project
        cheat.loss = lambda *arguments, agreed=cheat.loss: 2 * agreed(*arguments)
        federation.train()
        keystores(tmp_path, {"auditor": AUDITORS[0], "stranger": STRANGER})

        def visit(node, key, status):
            options = ["--address", federation.federation.address, "--key", tmp_path / key]
            options += ["--config", tmp_path / "federation.toml", "--site-folder", tmp_path / f"node-{node}"]
            return command("audit", "site", federation.rpc.url, node, *options, status=status)

        assert "is no auditor" in visit(0, "stranger", 2).stderr
        assert "Posted the verdict" in visit(0, "auditor", 0).stdout
        assert "round 1 is not the agreed training" in visit(1, "auditor", 1).stdout
        honest, cheater = federation.ledger.nodes
        assert honest.audits[-1].decision == "passed"
        assert honest.status == "active"
        assert cheater.penalties[-1].stage == "confirmed"
