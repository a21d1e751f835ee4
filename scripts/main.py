"""`fedledger`: every command group under one name."""

from fedledger.scripts import amendments, audit, keys, kits, lab, local, member, owner, predict, services, sites, status
from fedledger.scripts.console import commands

app = commands("Federated learning that nobody has to take on trust.")
for group in (local, kits, status, services, owner, amendments, member, predict, sites):
    app.add_typer(group.app)
app.add_typer(keys.app, name="keys")
app.add_typer(audit.app, name="audit")
app.add_typer(lab.app, name="lab")

if __name__ == "__main__":
    app()
