"""`fedledger lab run`: attacks by defences by splits by seeds, each cell a real federation."""
